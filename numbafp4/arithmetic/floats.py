"""Float32's bit fields, and conversions between it and the types that users' arrays hold."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from numbafp4.arithmetic.primitives import (
    Bool,
    Float,
    Int,
    add,
    bits_of,
    float_of,
    i32,
    maximum,
    minimum,
    multiply,
    select,
)
from numbafp4.device.specialise import inline

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT_DTYPES = (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)

SIGN = -(1 << 31)
MAGNITUDE = 0x7FFFFFFF
MANTISSA = 0x007FFFFF
LARGEST = 0x7F7FFFFF
INFINITY = 0x7F800000
NAN = 0x7FC00000


@inline
def magnitude_bits(x: Float) -> Int:
    """Return bits that order as |x| does, with NaN above infinity."""
    return i32(bits_of(x) & MAGNITUDE)


@inline
def is_nan(x: Float) -> Bool:
    return magnitude_bits(x) > INFINITY


@inline
def saturated(result: Float, a: Float, b: Float) -> Float:
    """Return the `result` of an operation on `a` and `b`, or the largest float if finite ones overflowed."""
    overflowed = (magnitude_bits(result) == INFINITY) & (
        maximum(magnitude_bits(a), magnitude_bits(b)) < INFINITY
    )
    return float_of(select(overflowed, bits_of(result) - 1, bits_of(result)))


@inline
def split_scale(scale: Float) -> tuple[Float, Float]:
    """Return a power of two from 2**-100 to 2**100, by which any code multiplies exactly, and the rest.

    With the power in its weights and the rest applied to its sums, a product rounds as if the whole scale
    came last, but overflows and underflows only where a product of the true weights would.
    """
    power = minimum(maximum(bits_of(scale) & INFINITY, 127 - 100 << 23), 127 + 100 << 23)
    return float_of(power), multiply(scale, float_of((2 * 127 << 23) - power))


@inline
def from_bfloat16(bits: Int) -> Float:
    return float_of(i32(bits) << 16)


@inline
def to_bfloat16(x: Float) -> Int:
    bits = bits_of(x)
    rounded = i32(bits + 0x7FFF + ((bits >> 16) & 1))
    return i32(select(magnitude_bits(x) > INFINITY, NAN >> 16, (rounded >> 16) & 0xFFFF))


@inline
def from_float16(bits: Int) -> Float:
    shifted = (i32(bits) & 0x7FFF) << 13
    normal = i32(shifted + (112 << 23))
    # Lend a subnormal the implicit bit and subtract it again, so that no float32 subnormal arises.
    subnormal = bits_of(add(float_of(normal + (1 << 23)), float_of(SIGN | (113 << 23))))
    magnitude = select(shifted >= 31 << 23, shifted | INFINITY, select(shifted < 1 << 23, subnormal, normal))
    return float_of(magnitude | ((i32(bits) & 0x8000) << 16))


@inline
def to_float16(x: Float) -> Int:
    magnitude = minimum(magnitude_bits(x), 143 << 23)  # 2**16, which encodes as infinity
    exponent = maximum(magnitude >> 23, 113)
    # Adding a float whose last place is one float16 step rounds to such steps, and counts them.
    anchor = i32((exponent + 13) << 23)
    code = bits_of(add(float_of(magnitude), float_of(anchor))) - anchor + ((exponent - 113) << 10)
    return i32(select(magnitude_bits(x) > INFINITY, 0x7E00, code | ((bits_of(x) >> 16) & 0x8000)))


@inline
def _to_float32(x: Any) -> Float:
    return np.float32(x)


@inline
def _round_to_odd(x: Any) -> Float:
    """Truncate a float64, and set the last bit if that lost anything: a second rounding is then harmless."""
    nearest = np.float32(x)
    error = abs(np.float64(nearest)) - abs(x)
    bits = bits_of(nearest)
    return float_of((bits - 1) | 1 if error > 0 else bits | 1 if error < 0 else bits)


@inline
def _integer_to_odd(x: Any) -> Float:
    # Past 2**53 a float64 would round, so the low bits are first folded into one that it holds.
    wide = np.float64(x)
    if abs(wide) >= 2.0**53:
        low = np.int64(np.uint64(x) & np.uint64(4095)) if x > 0 else np.int64(x) & 4095
        high = np.float64(np.uint64(x) - np.uint64(low)) if x > 0 else np.float64(np.int64(x) - low)
        wide = high + 2048.0 if low else high
    return _round_to_odd(wide)


@inline
def unchanged(x: Any) -> Any:
    return x


def stored_as(dtype: np.dtype) -> np.dtype:
    """Numba has no 16-bit floats on the CPU, so every target handles their bits."""
    return np.dtype(np.uint16) if dtype in (BFLOAT16, FLOAT16) else dtype


@functools.cache
def reader(dtype: np.dtype) -> Callable[[Any], Float]:
    """Return the function from a stored item of any float or integer `dtype` to the nearest float32."""
    return {BFLOAT16: from_bfloat16, FLOAT16: from_float16, FLOAT32: unchanged}.get(dtype, _to_float32)


@functools.cache
def exact_reader(dtype: np.dtype) -> Callable[[Any], Float]:
    """Return a `reader` whose float32 every narrow format rounds as it would the item itself."""
    if dtype == FLOAT64:
        return _round_to_odd
    return _integer_to_odd if dtype.kind in "iu" else reader(dtype)


@functools.cache
def writer(dtype: np.dtype) -> Callable[[Float], Any]:
    """Return the function from a float32 to the item that stores it in a float `dtype`."""
    return {BFLOAT16: to_bfloat16, FLOAT16: to_float16}.get(dtype, unchanged)
