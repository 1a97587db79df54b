"""Arithmetic on words that hold two 16-bit floats."""

import functools
from collections.abc import Callable

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16
from numbafp4.arithmetic.primitives import Float, Int, float_of, i32
from numbafp4.device.ptx.architectures import FROM_HOPPER
from numbafp4.device.ptx.assembly import B32, F32, instruction
from numbafp4.device.specialise import inline


def halves(word: Int, dtype: np.dtype) -> np.ndarray:
    """Return the low and the high float of a word, widened."""
    with np.errstate(invalid="ignore"):
        return np.array([i32(word)], np.int32).view(dtype).astype(np.float64)


def word_of(values: np.ndarray, dtype: np.dtype) -> Int:
    """Round two floats into a word, with the hardware's NaN."""
    with np.errstate(all="ignore"):
        bits = np.where(np.isnan(values), np.uint16(0x7FFF), values.astype(dtype).view(np.uint16))
    return i32(bits.view(np.int32)[0])


@functools.cache
def multiply_by_half(half: int) -> Callable[[Int, Int], Int]:
    """Make `multiply(a, b)`, which gives both bfloat16 of `a` times the low (0) or high (1) one of `b`."""
    text = (
        f"{{ .reg .b16 h<2>; .reg .b32 both; mov.b32 {{h0, h1}}, $2; mov.b32 both, {{h{half}, h{half}}}; "
        ".reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, both, zero; }"  # sm_80 has no mul
    )

    @instruction(text, takes=(B32, B32), gives=B32, pure=True)
    def multiply_bf16x2(a: Int, b: Int) -> Int:
        with np.errstate(invalid="ignore"):
            return word_of(halves(a, BFLOAT16) * halves(b, BFLOAT16)[half], BFLOAT16)

    return multiply_bf16x2


@instruction(
    "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }",
    takes=(B32, B32),
    gives=B32,
    pure=True,
)
def multiply_each_half(a: Int, b: Int) -> Int:
    with np.errstate(invalid="ignore"):
        return word_of(halves(a, BFLOAT16) * halves(b, BFLOAT16), BFLOAT16)


@instruction("add.rn.bf16x2 $0, $1, $2;", takes=(B32, B32), gives=B32, on=FROM_HOPPER, pure=True)
def add_bf16x2(a: Int, b: Int) -> Int:
    return word_of(halves(a, BFLOAT16) + halves(b, BFLOAT16), BFLOAT16)


@inline
def unpack_bf16x2(word: Int) -> tuple[Float, Float]:
    return float_of(word << 16), float_of(word & -0x10000)


@instruction(
    "{ .reg .b16 h<2>; mov.b32 {h0, h1}, $2; cvt.f32.f16 $0, h0; cvt.f32.f16 $1, h1; }",
    takes=(B32,),
    gives=F32 * 2,
    pure=True,
)
def unpack_f16x2(word: Int) -> tuple[Float, Float]:
    low, high = halves(word, FLOAT16).astype(np.float32)
    return low, high


@instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", takes=(F32, F32), gives=B32, pure=True)
def pack_bf16x2(low: Float, high: Float) -> Int:
    return word_of(np.array([low, high], np.float32), BFLOAT16)


@instruction("cvt.rn.f16x2.f32 $0, $2, $1;", takes=(F32, F32), gives=B32, pure=True)
def pack_f16x2(low: Float, high: Float) -> Int:
    return word_of(np.array([low, high], np.float32), FLOAT16)
