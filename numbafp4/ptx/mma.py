"""The warp-wide matrix multiply, and the load that feeds it. Lane `4g + t` is thread `t` of group `g`."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.ptx.architectures import ARCHITECTURES, FROM_ADA
from numbafp4.ptx.assembly import B32, F32, instruction, register_list
from numbafp4.ptx.machine import current_thread

_DTYPES = {"bf16": ml_dtypes.bfloat16, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


@instruction(
    f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {register_list(0, 4)}, [$4];", takes=(B32,), gives=B32 * 4
)
def load_matrices(row: Int) -> tuple:
    """Lane `8m + r` gives the address of row `r` of matrix `m`. Register `m` gets word `t` of its row `g`."""
    thread = current_thread.get()
    if row % 16:
        raise ValueError(f"misaligned matrix row at {row:#x}")
    rows = thread.exchange(thread.memory("shared", int(row), 16).view(np.int32).copy())
    return tuple(i32(rows[8 * matrix + thread.lane // 4][thread.lane % 4]) for matrix in range(4))


@functools.cache
def multiply(a_type: str, b_type: str) -> Callable[[tuple, tuple, tuple], tuple]:
    """`sums = multiply(sums, a, b)`, for 16 x 8 sums over 32 bytes of K.

    A register holds word `t` of a half of K. Those of `a` are rows `g` and `g + 8` in the first half, then in
    the second; those of `b` are column `g` in each half. The sums are columns `2t` and `2t + 1` of each row.
    """
    is_fp8 = a_type != "bf16"
    operands = ", ".join(register_list(*run) for run in ((0, 4), (4, 4), (8, 2), (0, 4)))
    text = f"mma.sync.aligned.m16n8k{32 if is_fp8 else 16}.row.col.f32.{a_type}.{b_type}.f32 {operands};"

    def matrix(registers: list[Any], type: str, blocks: int) -> np.ndarray:
        words = np.array(registers, np.int64).astype(np.int32).reshape(8, 4, 2, blocks)  # g, t, half, block
        rows = np.ascontiguousarray(words.transpose(3, 0, 2, 1)).reshape(8 * blocks, 8)
        return rows.view(_DTYPES[type]).astype(np.float64)

    def product(lanes: list[Any]) -> np.ndarray:
        a, b = zip(*lanes, strict=True)
        return np.einsum("mk,nk->mn", matrix(list(a), a_type, 2), matrix(list(b), b_type, 1))

    @instruction(text, updates=F32 * 4, takes=(B32 * 4, B32 * 2), on=FROM_ADA if is_fp8 else ARCHITECTURES)
    def mma(sums: tuple, a: tuple, b: tuple) -> tuple:
        thread = current_thread.get()
        g, t = divmod(thread.lane, 4)
        own = thread.combine((a, b), product)[g::8, 2 * t : 2 * t + 2]
        return tuple((own.reshape(4) + sums).astype(np.float32))

    return mma
