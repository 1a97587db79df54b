"""The kernel that joins the parts, and its launch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.compat import import_cuda, inline
from numbafp4.kernels import convert
from numbafp4.kernels.grid import quotient
from numbafp4.kernels.hopper import epilogue
from numbafp4.kernels.hopper.epilogue import BIAS_DTYPES, OUT_DTYPES, Output
from numbafp4.kernels.hopper.mainloop import Role, idle_loop, mainloop
from numbafp4.kernels.hopper.pipeline import Sources, first_position, ring_for
from numbafp4.kernels.hopper.schedule import Groups, item_code, scheduler
from numbafp4.kernels.hopper.teams import gather_sums
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.product import Product
from numbafp4.kernels.slabs import slabs_of, strips_of
from numbafp4.ptx import asynchronous
from numbafp4.ptx.memory import load_words
from numbafp4.ptx.warp import from_lane, sync_warp
from numbafp4.runtime.kernel import ADDRESS, INT32, Kernel, TensorMap
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_load_header = load_words("global", 1)
_WORKING_REGISTERS = 56  # of a producer, and of a consumer beside its sums
_TMA_ALIGNMENT = 16


@inline
def _keep_registers() -> None:
    pass


def _register_handover(tile: HopperTile) -> tuple[Callable[[], None], Callable[[], None]]:
    """For the producer and for the consumers, where sums outgrow an even share of the registers."""
    even_share = (1 << 16) // tile.threads // 8 * 8
    if tile.tokens // 2 + _WORKING_REGISTERS <= even_share:
        return _keep_registers, _keep_registers
    for_consumers = (even_share * (tile.consumers + 1) - _WORKING_REGISTERS) // tile.consumers // 8 * 8
    return asynchronous.set_registers("dec", _WORKING_REGISTERS), asynchronous.set_registers(
        "inc", for_consumers
    )


@functools.cache
def gemm_kernel(tile: HopperTile, out_dtype: np.dtype, paired: bool) -> Kernel:
    consumers, most_strips, has_teams = tile.consumers, tile.strips, tile.teams > 1
    initialise, produce, finish, next_work = ring_for(tile)[5:]
    survey, locate = scheduler(tile.tokens, tile.step, most_strips)
    sum_small, sum_any, idle = mainloop(tile, False), mainloop(tile, True), idle_loop(tile)
    gather = gather_sums(tile)
    target_of, store = epilogue.aim(out_dtype), epilogue.store_sums(tile.tokens, out_dtype, paired)

    shed_registers, take_registers = _register_handover(tile)

    @inline
    def producer(sources: Any, groups: Any, lane: Int) -> None:
        plan = survey(groups, sources.strips, cuda.gridDim.x, lane)
        index, position = i32(cuda.blockIdx.x), first_position()
        while True:
            work = locate(groups, sources.strips, plan, index)
            if work.rows <= 0:
                break
            position = produce(work, sources, position)
            index = i32(index + cuda.gridDim.x)
        finish(position)

    @inline
    def consumer(weights: Int, output: Any, slabs: Int, role: Any) -> None:
        has_large_scales = _load_header(weights)[0]
        position = first_position()
        while True:
            work = next_work(position)
            # Read from one lane, so that the compiler knows that the warp agrees on each branch.
            rows, strips = from_lane(work.rows, 0), from_lane(work.strips, 0)
            if rows == 0:
                break
            if role.strip >= strips:
                position = idle(role, slabs, position)
                continue
            target = target_of(output, work, rows, role)
            if from_lane(has_large_scales, 0):
                sums, position = sum_any(role, rows, slabs, position)
            else:
                sums, position = sum_small(role, rows, slabs, position)
            sums = gather(sums, role)
            if role.team == 0:
                store(sums, target)
            sync_warp()  # proves convergence after guarded stores, which keeps the ring in uniform registers

    def hopper_gemm(
        weights: Int,
        groups: Int,
        bias: Int,
        out: Int,
        group_item: Int,
        has_counts: Int,
        bias_dtype: Int,
        bias_pitch: Int,
        rows: Int,
        experts: Int,
        n: Int,
        strips: Int,
        slabs: Int,
        box: Int,
    ) -> None:
        thread = cuda.threadIdx.x
        warpgroup = from_lane(thread >> 7, 0)
        initialise(thread)
        if thread == 128 * consumers:
            asynchronous.prefetch_tensor_map(asynchronous.tensor_map_address())
        cuda.syncthreads()
        asynchronous.wait_for_earlier_kernels()
        asynchronous.admit_next_kernel()
        if warpgroup == consumers:
            shed_registers()
            if from_lane(thread >> 5, 0) == 4 * consumers:
                sources = Sources(weights, strips, slabs, box)
                producer(sources, Groups(groups, group_item, has_counts, experts, rows), i32(thread & 31))
        else:
            take_registers()
            team = quotient(warpgroup, most_strips) if has_teams else i32(0)
            role = Role(i32(warpgroup - team * most_strips), team, i32(thread & 127))
            consumer(weights, Output(out, n, bias, bias_dtype, bias_pitch), slabs, role)

    return Kernel(
        f"hopper gemm {tile} {out_dtype} {paired=}",
        hopper_gemm,
        (*[ADDRESS] * 4, *[INT32] * 10),
        tile.threads,
        tile.shared_bytes,
        takes_tensor_map=True,
        overlaps=True,
    )


def multiply_grouped(queue: Queue, product: Product, tile: HopperTile) -> None:
    x, weights, groups, bias, out, rows, experts, n, k, _ = product
    x, pitch = _aligned_rows(queue, x, rows, k)
    if bias is not None and bias.dtype not in BIAS_DTYPES:
        bias = convert.contiguous(queue, bias, FLOAT32)
    sums = out if out.dtype in OUT_DTYPES else queue.temporary(out.shape, FLOAT32)
    if sums is not out:
        convert.copy(queue, out, sums)  # rows that no expert has must come back unchanged
    paired = sums.dtype.itemsize == 4 or (n % 2 == 0 and sums.pointer % 4 == 0)
    box = min(tile.box, rows)  # the copy engine is slow to fill rows past the end with zeros
    queue.launch(
        gemm_kernel(tile, sums.dtype, paired),
        queue.gpu.multiprocessors,
        TensorMap(x, rows, k, pitch, box),
        weights,
        groups,
        bias,
        sums,
        groups and item_code(groups.dtype),
        product.has_counts,
        bias and BIAS_DTYPES.index(bias.dtype),
        product.bias_pitch,
        rows,
        experts,
        n,
        strips_of(n),
        slabs_of(k),
        box,
    )
    if sums is not out:
        convert.copy(queue, sums, out)


def _aligned_rows(queue: Queue, x: DeviceArray, rows: int, k: int) -> tuple[DeviceArray, int]:
    """`x` as the copy engine can read it, and the bytes from one row to the next."""
    if x.dtype == BFLOAT16:
        pitch, step = (2 * k, 2) if x.strides is None else x.strides if x.ndim == 2 else (0, 0)
        if step == 2 and pitch >= 2 * k and not (x.pointer | pitch) % _TMA_ALIGNMENT:
            return x, pitch
    padded = queue.temporary((rows, k + -k % (_TMA_ALIGNMENT // 2)), BFLOAT16)
    convert.copy(queue, x, padded)
    return padded, 2 * padded.shape[1]
