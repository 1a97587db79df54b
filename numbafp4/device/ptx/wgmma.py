"""Hopper's warpgroup matrix multiply. Its model sums exactly, where FP8 hardware keeps about 14 bits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx.architectures import HOPPER
from numbafp4.device.ptx.assembly import B32, F32, Operand, instruction, register_list
from numbafp4.device.ptx.asynchronous import swizzle
from numbafp4.device.ptx.machine import current_thread
from numbafp4.device.ptx.mma import BF16, Multiply, operand_matrix, operand_values
from numbafp4.device.specialise import inline

# A descriptor's high word: the 128-byte swizzle, and 1024 bytes from one group of eight rows to the next.
_SWIZZLED_ROWS = 1 << 30 | 1024 >> 4
_CORE_MATRICES = 512 >> 4


@inline
def describe_rows(address: Int) -> Int:
    """Return the low word of the descriptor for rows of 128 bytes.

    Adding 1 to it moves 16 bytes along them.
    """
    return i32(1 << 16 | (address & 0x3FFFF) >> 4)


@inline
def describe_core_matrices(address: Int) -> Int:
    """Return the low word of the descriptor for core matrices: eight rows of 16 bytes, with no swizzle.

    Four follow each other along K, and then come the next eight rows.
    """
    return i32(128 >> 4 << 16 | (address & 0x3FFFF) >> 4)


@instruction("wgmma.wait_group.sync.aligned 0;", on=HOPPER)
def wait() -> None:
    """Wait until every multiply that the warp started has finished."""
    multiplies = current_thread.get().multiplies
    while multiplies:
        multiplies.pop(0)()


@instruction("wgmma.wait_group.sync.aligned 1;", on=HOPPER)
def wait_for_earlier() -> None:
    """Wait until only the last group that the warp started may still be running."""
    multiplies = current_thread.get().multiplies
    while len(multiplies) > 1:
        multiplies.pop(0)()


@functools.cache
def multiply(
    widths: range, types: Multiply, may_restart: bool
) -> Callable[[Any, tuple, Int, Int, Int], None]:
    """`multiply(acc, a, b, choice, restarts)` starts one committed group of four multiplies.

    Each takes 64 rows by 32 bytes of K from four registers of `a`, and the next 32 bytes of the
    `widths[choice]` rows that `b` describes. If it `restarts`, the sums start from zero. A narrower width
    leaves the last sums alone. Jumping to the width here, instead of having a loop for each, keeps a kernel
    small and quick to compile.
    """
    steps, size = 4, widths[-1] // 2
    suffix = f"k{types.depth}.{'s32' if types.is_integer else 'f32'}.{types.a}.{types.b}"
    signs_and_transposition = "" if types.is_integer else ", 1, 1, 0" if types == BF16 else ", 1, 1"
    descriptor, choice = f"${size + 4 * steps}", f"${size + 4 * steps + 1}"
    lines = [f".reg .b32 low; .reg .b64 b<{steps}>;"]
    for step in range(steps):
        lines.append(f"add.s32 low, {descriptor}, {2 * step}; mov.b64 b{step}, {{low, {_SWIZZLED_ROWS}}};")
    if may_restart:  # `low` makes it opaque: given a constant, ptxas puts a wait after every multiply
        lines.append(
            f".reg .pred keeps; mul.lo.s32 low, low, ${size + 4 * steps + 2}; setp.le.s32 keeps, low, 0;"
        )
    if len(widths) > 1:
        lines.append(f"T: .branchtargets {', '.join(f'N{n}' for n in widths)}; brx.idx.uni {choice}, T;")
    for n in widths:
        lines.append(f"N{n}: wgmma.fence.sync.aligned;")
        for step in range(steps):
            operands = f"{register_list(0, n // 2)}, {register_list(size + 4 * step, 4)}, b{step}"
            options = ("keeps" if may_restart and step == 0 else "1") + signs_and_transposition
            lines.append(f"wgmma.mma_async.sync.aligned.m64n{n}{suffix} {operands}, {options};")
        lines.append("wgmma.commit_group.sync.aligned; bra.uni DONE;")
    text = "\n".join(["{", *lines, "DONE: }"])

    @instruction(
        text, updates=_accumulators(size, types.is_integer), takes=(B32 * 16, B32, B32, B32), on=HOPPER
    )
    def wgmma(acc: Any, a: tuple, b: Int, choice: Int, restarts: Int) -> None:
        width = widths[choice if len(widths) > 1 else 0]  # with no jump, nothing reads the choice
        # The model spoils the sums at once and reads `b` as late as it may, so a missing wait shows.
        thread, address, own = current_thread.get(), (int(b) & 0x3FFF) << 4, acc[: width // 2]
        if not thread.multiplies:
            thread.sums = own.copy()
        own[:] = -1 if types.is_integer else np.nan
        thread.memory("shared", address, 128)

        def finish() -> None:
            thread.memory("shared", address, 128)
            before = 0 if may_restart and restarts else thread.sums
            totals = before + _own_sums(a, functools.partial(_product, types, address, width))
            thread.sums = (i32(totals.astype(np.int64)) if types.is_integer else totals).astype(own.dtype)
            if not thread.multiplies:
                own[:] = thread.sums

        thread.multiplies.append(finish)

    return wgmma


@functools.cache
def multiply_from_shared(width: int, types: Multiply) -> Callable[[Any, Int, tuple], None]:
    """`multiply(acc, a, b)` starts one committed group of four multiplies, whose sums start from zero.

    `a` describes 64 rows of 128 bytes. `b` describes `width` rows as core matrices, for each half of K.
    """
    size, lines = width // 2, [".reg .b32 low; .reg .b64 a, b; .reg .pred never;"]
    lines.append(f"setp.lt.s32 never, ${size}, 0; wgmma.fence.sync.aligned;")
    for step in range(4):
        lines.append(f"add.s32 low, ${size}, {2 * step}; mov.b64 a, {{low, {_SWIZZLED_ROWS}}};")
        lines.append(
            f"add.s32 low, ${size + 1 + step // 2}, {step % 2 * 16}; mov.b64 b, {{low, {_CORE_MATRICES}}};"
        )
        operands = f"{register_list(0, size)}, a, b, {1 if step else 'never'}, 1, 1"
        lines.append(f"wgmma.mma_async.sync.aligned.m64n{width}k32.f32.{types.a}.{types.b} {operands};")
    text = "\n".join(["{", *lines, "wgmma.commit_group.sync.aligned; }"])

    @instruction(text, updates=_accumulators(size, False), takes=(B32, B32 * 2), on=HOPPER)
    def wgmma(acc: Any, a: Int, b: tuple) -> None:
        thread, (first_row, *halves) = current_thread.get(), [(int(word) & 0x3FFF) << 4 for word in (a, *b)]
        acc[:size] = np.nan

        def product(_: Any) -> np.ndarray:
            own_rows = _rows(first_row + thread.index // 32 % 4 * 16 * 128, 16)
            cores = [thread.memory("shared", half, 64 * width).reshape(-1, 4, 8, 16) for half in halves]
            columns = np.hstack(cores).transpose(0, 2, 1, 3).reshape(width, 128)
            return operand_values(types, types.a, own_rows) @ operand_values(types, types.b, columns).T

        def finish() -> None:
            acc[:size] = _own_sums(None, product)

        thread.multiplies.append(finish)

    return wgmma


def _own_sums(registers: Any, product: Callable[[list], np.ndarray]) -> np.ndarray:
    """Return this thread's share of the 16 rows that `product` makes of every lane's registers."""
    thread = current_thread.get()
    g, t = divmod(thread.lane, 4)
    return (
        thread.combine(registers, product)[g::8].reshape(2, -1, 4, 2)[:, :, t].transpose(1, 0, 2).reshape(-1)
    )


def _product(types: Multiply, address: int, width: int, lanes: list[tuple]) -> np.ndarray:
    steps = [operand_matrix(types, types.a, [a[i : i + 4] for a in lanes]) for i in range(0, 16, 4)]
    return np.einsum("mk,nk->mn", np.hstack(steps), operand_values(types, types.b, _rows(address, width)))


def _rows(address: int, count: int) -> np.ndarray:
    """A tile may be wider than the rows that were copied, so a row that is not ready only spoils its sums."""
    thread = current_thread.get()
    rows = swizzle(thread.block.view(address, 128 * count).reshape(count, 128), address)
    rows[[bool(thread.fault_in_reading(address + 128 * row)) for row in range(count)]] = 0xFF
    return rows


def _accumulators(count: int, are_integers: bool) -> Operand:
    return dataclasses.replace(B32 if are_integers else F32, count=count, is_array=True)


@functools.cache
def pin(count: int, are_integers: bool) -> Callable[[Any], None]:
    """`pin(acc)` emits nothing, but no use of the accumulators can move across it."""

    @instruction("", updates=_accumulators(count, are_integers))
    def pinned(acc: Any) -> None:
        """Only the compiler needs this."""

    return pinned
