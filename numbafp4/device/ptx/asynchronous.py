"""Hopper's transaction barriers, bulk copies (TMA), register handover and dependent launch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx.architectures import FROM_HOPPER, HOPPER
from numbafp4.device.ptx.assembly import B32, B64, instruction
from numbafp4.device.ptx.copies import commit_copies, wait_for_copies
from numbafp4.device.ptx.machine import Barrier, Block, ModelFault, Phase, current_thread

_COMPLETES_ON_BARRIER = "shared::cluster.global.mbarrier::complete_tx::bytes"


@instruction("mbarrier.init.shared::cta.b64 [$0], $1;", takes=(B32, B32), on=FROM_HOPPER)
def barrier_init(barrier: Int, arrivals: Int) -> None:
    current_thread.get().block.barriers[int(barrier)] = Barrier(int(arrivals))


@instruction("fence.proxy.async.shared::cta;", on=FROM_HOPPER)
def fence_async_proxy() -> None:
    """Make this thread's writes to shared memory visible to the copy engine."""


@instruction("mbarrier.arrive.shared::cta.b64 _, [$0];", takes=(B32,), on=FROM_HOPPER)
def barrier_arrive(barrier: Int) -> None:
    _arrive(int(barrier), 0)


@instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", takes=(B32, B32), on=FROM_HOPPER)
def barrier_expect(barrier: Int, size: Int) -> None:
    """Arrive, and hold the phase open until copies have delivered `size` bytes."""
    _arrive(int(barrier), int(size))


@instruction(
    "{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra W; }",
    takes=(B32, B32),
    on=FROM_HOPPER,
)
def barrier_wait(barrier: Int, parity: Int) -> None:
    """Wait until the last phase to complete has this parity. Before the first, that is 1."""
    thread = current_thread.get()
    state = thread.block.barrier(int(barrier))
    thread.wait_until(lambda: state.completed % 2 != parity, f"the mbarrier at {barrier:#x}")
    thread.seen[int(barrier)], thread.acquired = state.completed, Phase(int(barrier), state.completed)


@instruction(
    "{ .reg .pred p; .reg .b64 first, normal; setp.ne.s32 p, $1, 0; "
    "createpolicy.fractional.L2::evict_first.b64 first; createpolicy.fractional.L2::evict_normal.b64 normal; "
    "selp.b64 $0, first, normal, p; }",
    takes=(B32,),
    gives=B64,
    on=FROM_HOPPER,
    pure=True,
)
def cache_policy(read_once: Int) -> Int:
    """Make a policy for `copy_bytes`. What is read once leaves L2 first, which makes room for the rest."""
    return read_once


@instruction(
    f"cp.async.bulk.{_COMPLETES_ON_BARRIER}.L2::cache_hint [$0], [$1], $2, [$3], $4;",
    takes=(B32, B64, B32, B32, B64),
    on=FROM_HOPPER,
)
def copy_bytes(target: Int, source: Int, size: Int, barrier: Int, policy: Int) -> None:
    thread = current_thread.get()
    if (target | source | size) % 16:
        raise ModelFault(f"misaligned copy of {size} bytes from {source:#x} to {target:#x}")
    land(thread.block, target, thread.memory("global", int(source), int(size)), barrier)


@instruction(
    f"cp.async.bulk.tensor.2d.{_COMPLETES_ON_BARRIER} [$0], [$1, {{$2, $3}}], [$4];",
    takes=(B32, B64, B32, B32, B32),
    on=FROM_HOPPER,
)
def copy_box(target: Int, tensor_map: Int, column: Int, row: Int, barrier: Int) -> None:
    """Copy one box of a matrix; what lies outside the matrix arrives as zeros."""
    land(current_thread.get().block, target, _box(tensor_map, column, row, target), barrier)


@instruction(
    f"{{ .reg .b16 blocks; mov.b16 blocks, 3; cp.async.bulk.tensor.2d.{_COMPLETES_ON_BARRIER}"
    ".multicast::cluster [$0], [$1, {$2, $3}], [$4], blocks; }",
    takes=(B32, B64, B32, B32, B32),
    on=HOPPER,
)
def copy_box_to_pair(target: Int, tensor_map: Int, column: Int, row: Int, barrier: Int) -> None:
    """Copy it to that place and that barrier in both blocks of a cluster, for one reading of L2."""
    for partner in current_thread.get().block.cluster:
        land(partner, target, _box(tensor_map, column, row, target), barrier)


@instruction(
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$0, {$1, $2}], [$3]; cp.async.bulk.commit_group;",
    takes=(B64, B32, B32, B32),
    on=FROM_HOPPER,
)
def store_box(matrix: Any, column: Int, row: Int, source: Int) -> None:
    """Start storing one box of a matrix; what lies outside the matrix is dropped."""
    thread, size = current_thread.get(), matrix.box_bytes

    def finish() -> None:
        box = swizzle(
            thread.block.view(int(source), size * matrix.box_rows).reshape(-1, 128), int(source), size
        ).reshape(-1, size)
        for i, place in enumerate(_rows_of_box(matrix, column, row)):
            place[:] = box[i, : place.size]

    thread.bulk_stores.append(finish)


@instruction("cp.async.bulk.wait_group.read 0;", on=FROM_HOPPER)
def wait_for_stores() -> None:
    """Wait until this thread's stores have read their boxes. The model reads them no sooner."""
    stores = current_thread.get().bulk_stores
    while stores:
        stores.pop(0)()


@instruction("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", takes=(B32,), on=FROM_HOPPER)
def arrive_after_copies(barrier: Int) -> None:
    """Arrive once this thread's `cp.async` copies have landed, without waiting for them."""
    commit_copies()
    wait_for_copies(0)()
    _arrive(int(barrier), 0)


@instruction("cp.async.bulk.prefetch.L2.global [$0], $1;", takes=(B64, B32), on=FROM_HOPPER)
def prefetch_bytes(source: Int, size: Int) -> None:
    """Bring them into L2. That is safe even while an earlier kernel may still write them."""
    current_thread.get().memory("global", int(source), int(size))


@instruction("prefetch.tensormap [$0];", takes=(B64,), on=FROM_HOPPER)
def prefetch_tensor_map(tensor_map: Int) -> None:
    """Start fetching the map, so that the first copy need not wait for it."""


@instruction("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }", gives=B32, on=FROM_HOPPER)
def elected() -> Int:
    """1 in a single lane of the warp, in a way that tells ptxas so."""
    thread = current_thread.get()
    thread.exchange(None)
    return i32(thread.lane == 0)


@instruction("griddepcontrol.wait;", on=FROM_HOPPER)
def wait_for_earlier_kernels() -> None:
    """A kernel launched to overlap its predecessor may touch global memory only after this."""


@instruction("griddepcontrol.launch_dependents;", on=FROM_HOPPER)
def admit_next_kernel() -> None:
    """Models run one kernel at a time, so neither of these has anything to do there."""


@functools.cache
def set_registers(before: int, count: int) -> Callable[[], None]:
    """Raise or lower the registers of each thread in the warpgroup, from `before` to `count`."""

    @instruction(f"setmaxnreg.{'inc' if count > before else 'dec'}.sync.aligned.u32 {count};", on=HOPPER)
    def setmaxnreg() -> None:
        thread = current_thread.get()
        block, gain = thread.block, count - before
        thread.wait_until(lambda: block.spare_registers >= gain, "registers")
        block.spare_registers -= gain

    return setmaxnreg


def _arrive(barrier: int, bytes_due: int) -> None:
    """Model an arrival, which announces what the thread has stored, and releases what it has read."""
    thread = current_thread.get()
    while thread.stores:
        thread.block.mark_filled(*thread.stores.pop(), barrier, thread.acquired)
    state = thread.block.barrier(barrier)
    thread.arrived_in[barrier] = state.completed
    state.update(1, bytes_due)


def land(block: Block, target: Int, content: np.ndarray, barrier: Int) -> None:
    """Model a copy, which lands at once, since readers are checked by what they have waited for."""
    block.view(int(target), content.size)[:] = content
    block.mark_filled(int(target), content.size, int(barrier), current_thread.get().acquired)
    block.barrier(int(barrier)).update(0, -content.size)


def _box(matrix: Any, column: Int, row: Int, target: Int) -> np.ndarray:
    """Return a box's bytes, swizzled for their place in shared memory."""
    if target % 128:
        raise ModelFault(f"misaligned box at {target:#x}")
    box = np.zeros((matrix.box_rows, 128), np.uint8)
    for i, source in enumerate(_rows_of_box(matrix, column, row)):
        box[i, : source.size] = source
    return swizzle(box, int(target)).reshape(-1)


def _rows_of_box(matrix: Any, column: Int, row: Int) -> Iterator[np.ndarray]:
    """Yield the global memory of a box's rows, as far as they lie inside the matrix."""
    size = min(2 * int(matrix.columns - column), matrix.box_bytes)
    for i in range(min(matrix.box_rows, matrix.rows - row) if size > 0 else 0):
        start = matrix.array.pointer + int(row + i) * matrix.pitch + 2 * int(column)
        yield current_thread.get().memory("global", start, size)


def swizzle(rows: np.ndarray, address: int, span: int = 128) -> np.ndarray:
    """Apply or undo the swizzle of rows of 128 bytes, which XORs address bits from 7 into those from 4."""
    order = np.arange(8) ^ (address // 128 + np.arange(len(rows)))[:, None] % (span // 16)
    return np.take_along_axis(rows.reshape(-1, 8, 16), order[..., None], axis=1).reshape(-1, 128)
