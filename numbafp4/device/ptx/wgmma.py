"""Hopper's warpgroup matrix multiply. Accumulators are tuples, so they live in registers."""

import functools
from collections.abc import Callable

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx.architectures import HOPPER
from numbafp4.device.ptx.assembly import B32, F32, Operand, instruction, no_model, register_list
from numbafp4.device.ptx.mma import BF16, Multiply
from numbafp4.device.specialise import inline

# A descriptor's high word: the 128-byte swizzle, and 1024 bytes from one group of eight rows to the next.
_SWIZZLED_ROWS = 1 << 30 | 1024 >> 4


@inline
def describe_rows(address: Int) -> Int:
    """The low word of the descriptor for rows of 128 bytes. Adding 1 to it moves 16 bytes along them."""
    return i32(1 << 16 | (address & 0x3FFFF) >> 4)


@instruction("wgmma.wait_group.sync.aligned 0;", on=HOPPER)
def wait() -> None:
    """Until every multiply that the warp started has finished."""
    no_model()


@functools.cache
def multiply(widths: range, types: Multiply, fresh: bool) -> Callable[[tuple, tuple, Int, Int], tuple]:
    """`sums = multiply(sums, a, b, choice)` starts one committed group of four multiplies.

    Each takes 64 rows by 32 bytes of K from four registers of `a`, and the next 32 bytes of the
    `widths[choice]` rows that `b` describes. If `fresh`, the sums start from zero. A narrower width leaves
    the last sums alone. Jumping to the width here, instead of having a loop for each, keeps a kernel small
    and quick to compile.
    """
    steps, size, kind = 4, widths[-1] // 2, B32 if types.is_integer else F32
    suffix = f"k{types.depth}.{'s32' if types.is_integer else 'f32'}.{types.a}.{types.b}"
    signs_and_transposition = "" if types.is_integer else ", 1, 1, 0" if types == BF16 else ", 1, 1"
    descriptor, choice = f"${size + 4 * steps}", f"${size + 4 * steps + 1}"
    lines = [f".reg .b32 low; .reg .b64 b<{steps}>;"]
    for step in range(steps):
        lines.append(f"add.s32 low, {descriptor}, {2 * step}; mov.b64 b{step}, {{low, {_SWIZZLED_ROWS}}};")
    if fresh:  # false, but opaque: given a constant, ptxas puts a wait after every multiply
        lines.append(".reg .pred never; setp.lt.s32 never, low, 0;")
    if len(widths) > 1:
        lines.append(f"T: .branchtargets {', '.join(f'N{n}' for n in widths)}; brx.idx.uni {choice}, T;")
    for n in widths:
        lines.append(f"N{n}: wgmma.fence.sync.aligned;")
        for step in range(steps):
            operands = f"{register_list(0, n // 2)}, {register_list(size + 4 * step, 4)}, b{step}"
            options = ("never" if fresh and step == 0 else "1") + signs_and_transposition
            lines.append(f"wgmma.mma_async.sync.aligned.m64n{n}{suffix} {operands}, {options};")
        lines.append("wgmma.commit_group.sync.aligned; bra.uni DONE;")
    text = "\n".join(["{", *lines, "DONE: }"])

    @instruction(text, updates=kind * size, takes=(B32 * (4 * steps), B32, B32), on=HOPPER)
    def wgmma(sums: tuple, a: tuple, b: Int, choice: Int) -> tuple:
        no_model()

    return wgmma


@functools.cache
def pin(registers: Operand) -> Callable[[tuple], tuple]:
    """`values = pin(values)` emits nothing, but no use of the values can move across it."""

    @instruction("", updates=registers)
    def pinned(values: tuple) -> tuple:
        return values

    return pinned
