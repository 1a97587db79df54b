"""The warp-wide matrix multiply, and the load that feeds it. Lane `4g + t` is thread `t` of group `g`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import BFLOAT16
from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx.architectures import ARCHITECTURES, DESKTOP_BLACKWELL, FROM_ADA
from numbafp4.device.ptx.assembly import B32, F32, Spelling, instruction, register_list
from numbafp4.device.ptx.machine import current_thread
from numbafp4.formats import ELEMENT_FORMATS

_PLAIN = {"bf16": BFLOAT16, "s8": np.int8, "u8": np.uint8}


class Multiply(NamedTuple):
    """Each type is `"bf16"`, `"s8"`, `"u8"` or an element's name. Each `block` of K may have a scale."""

    a: str
    b: str
    scale: str | None = None
    block: int = 0

    @property
    def is_integer(self) -> bool:
        return self.a in ("s8", "u8")

    @property
    def is_packed(self) -> bool:
        """Say whether a byte holds two codes. Otherwise a narrow code has a byte to itself."""
        return self.scale is not None and {self.a, self.b} <= {"e2m1", "e0m3"}

    @property
    def depth(self) -> int:
        """One multiply's 32 bytes hold this much of K."""
        return 16 if self.a == "bf16" else 64 if self.is_packed else 32

    @property
    def architectures(self) -> tuple[str, ...]:
        if self.a in _PLAIN:
            return ARCHITECTURES
        return FROM_ADA if not self.scale and {self.a, self.b} <= {"e4m3", "e5m2"} else DESKTOP_BLACKWELL

    def __str__(self) -> str:
        scales = f" with an {self.scale} scale for every {self.block}" if self.scale else ""
        return f"{self.a} x {self.b}{scales}"


BF16 = Multiply("bf16", "bf16")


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
def multiply(types: Multiply) -> Callable[[tuple, tuple, tuple, Int, Int], tuple]:
    """Make `sums = multiply(sums, a, b, a_scales, b_scales)`, for 16 x 8 sums over 32 bytes of K.

    A register holds word `t` of a half of K. Those of `a` are rows `g` and `g + 8` in the first half, then in
    the second; those of `b` are column `g` in each half. The sums are columns `2t` and `2t + 1` of each row.

    A word of scales has a byte for each block, lowest first. Threads 0 and 1 give those of rows `g` and
    `g + 8`, and thread 0 those of column `g`. Without scales those words are ignored.
    """
    (opcode, spellings), kind = _spelled(types), B32 if types.is_integer else F32
    operands = [register_list(*run) for run in ((0, 4), (4, 4), (8, 2), (0, 4))]
    operands += ["$10, {0, 0}, $11, {0, 0}"] if types.scale else []
    text, takes = f"{opcode} {', '.join(operands)};", (B32 * 4, B32 * 2, B32, B32)

    @instruction(text, updates=kind * 4, takes=takes, on=types.architectures, spellings=spellings)
    def mma(sums: tuple, *registers: Any) -> tuple:
        thread = current_thread.get()
        g, t = divmod(thread.lane, 4)
        own = thread.combine(registers, functools.partial(_product, types))[g::8, 2 * t : 2 * t + 2]
        totals = own.reshape(4) + sums
        return tuple(i32(totals.astype(np.int64)) if types.is_integer else totals.astype(np.float32))

    return mma


def _spelled(types: Multiply) -> tuple[str, tuple[Spelling, ...]]:
    """Return the instruction's name, with stand-ins for what PTX cannot say."""
    start, sums = f"mma.sync.aligned.m16n8k{types.depth}.row.col", "s32" if types.is_integer else "f32"
    if types.a in _PLAIN:
        return f"{start}.{sums}.{types.a}.{types.b}.{sums}", ()
    a, b = ({"e3m4": "e2m3", "e0m3": "e2m1"}.get(name, name) for name in types[:2])
    opcode = "OMMA.SF" if types.is_packed else "QMMA.SF" if types.scale else "QMMA"
    spellings = [Spelling(opcode, "a", a, types.a), Spelling(opcode, "b", b, types.b)]
    if types.is_packed:  # e8m0 scales for blocks of 16 need PTX 9.1, so they are patched in too
        name, vector, scale = ("mxf4", "2X", "e8m0") if types.block == 32 else ("mxf4nvf4", "4X", "e4m3")
        kind, suffix = f".kind::{name}.block_scale.scale_vec::{vector}", f".u{scale}"
        spellings.append(Spelling(opcode, "scales", scale, str(types.scale)))
    elif types.scale:
        kind, suffix = ".kind::mxf8f6f4.block_scale.scale_vec::1X", ".ue8m0"
    else:
        kind, suffix = "" if types.architectures == FROM_ADA else ".kind::f8f6f4", ""
    return f"{start}{kind}.f32.{a}.{b}.f32{suffix}", tuple(spellings)


def _product(types: Multiply, lanes: list[Any]) -> np.ndarray:
    a_words, b_words, *scales = zip(*lanes, strict=True)
    a, b = operand_matrix(types, types.a, a_words), operand_matrix(types, types.b, b_words)
    if types.scale:
        a, b = a * _scales(types, scales[0], 2), b * _scales(types, scales[1], 1)
    return np.einsum("mk,nk->mn", a, b)


def operand_matrix(types: Multiply, name: str, registers: Any) -> np.ndarray:
    """Return the values in every lane's registers of one operand, by row or column and then by K."""
    words = np.array(registers, np.int64).astype(np.int32).reshape(8, 4, 2, -1)  # g, t, half, eight rows
    return operand_values(types, name, np.ascontiguousarray(words.transpose(3, 0, 2, 1)).reshape(-1, 8))


def operand_values(types: Multiply, name: str, rows: np.ndarray) -> np.ndarray:
    """Return the values that rows of bytes stand for."""
    if name in _PLAIN:
        return rows.view(_PLAIN[name]).astype(np.float64)
    element, held = ELEMENT_FORMATS[name], rows.view(np.uint8).astype(np.int64)
    if types.is_packed:
        return decoder(element)(np.dstack([held & 15, held >> 4]).reshape(-1, 64)).astype(np.float64)
    # Four bits lie in the middle of their byte, and six at the bottom. The model wants the rest clear.
    shift = 2 if element.bits == 4 else 0
    codes = held >> shift & (1 << element.bits) - 1
    return np.where(codes << shift == held, decoder(element)(codes), np.nan).astype(np.float64)


def _scales(types: Multiply, words: Any, threads: int) -> np.ndarray:
    given = np.array(words, np.int64).reshape(8, 4)[:, :threads].T.reshape(-1, 1)
    values = decoder(ELEMENT_FORMATS[str(types.scale)])(
        given >> 8 * np.arange(types.depth // types.block) & 0xFF
    )
    return np.where(np.signbit(values), np.nan, values).repeat(types.block, axis=1)
