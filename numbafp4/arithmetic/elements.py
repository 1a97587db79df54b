"""Encoding and decoding one element, generated from its format record."""

import functools
from collections.abc import Callable

import numpy as np

from numbafp4.arithmetic.floats import INFINITY, MANTISSA, NAN, magnitude_bits
from numbafp4.arithmetic.primitives import (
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
    to_float,
    truncate,
)
from numbafp4.device.specialise import inline
from numbafp4.formats import ElementFormat

Decoder = Callable[[Int], Float]
Encoder = Callable[[Float, Int], Int]

# Random bits that each rounding mode takes per element.
RANDOM_BITS = {"nearest": 0, "toward_zero": 0, "stochastic": 16, "stochastic_fast": 8}

_TWO_TO_MINUS_127 = 0x00400000


@functools.cache
def decoder(element: ElementFormat) -> Decoder:
    """Make `decode(code)`, which gives the exact float32 value."""
    if not element.signed:
        return _decode_exponent
    mantissa_bits, sign_shift, max_code = element.mantissa_bits, 32 - element.bits, element.max_code
    sign = 1 << element.bits - 1
    rebias = 127 - element.bias << 23
    subnormal_step = np.float32(2.0 ** (1 - element.bias - mantissa_bits))
    first_special = INFINITY if element.has_infinity else NAN
    has_nan = element.has_nan

    @inline
    def decode(code: Int) -> Float:
        magnitude = i32(code) & (sign - 1)
        normal = i32((magnitude << (23 - mantissa_bits)) + rebias)
        subnormal = bits_of(multiply(to_float(magnitude), subnormal_step))
        bits = i32(select(magnitude < 1 << mantissa_bits, subnormal, normal))
        if has_nan:
            special = select(magnitude == max_code + 1, first_special, NAN)
            bits = i32(select(magnitude > max_code, special, bits))
        return float_of(bits | ((i32(code) & sign) << sign_shift))

    return decode


@inline
def _decode_exponent(code: Int) -> Float:
    return float_of(select(i32(code) == 0xFF, NAN, maximum(i32(code) << 23, _TWO_TO_MINUS_127)))


@functools.cache
def encoder(element: ElementFormat, rounding: str = "nearest", saturate: bool = True) -> Encoder:
    """Make `encode(x, random)`, which gives the code of a float32.

    Only the stochastic modes read `random`.
    """
    if not element.signed:
        return _exponent_encoder(saturate)
    round_magnitude = magnitude_rounder(element, rounding)
    sign, sign_shift, max_code = 1 << element.bits - 1, 32 - element.bits, element.max_code
    largest = int(bits_of(element.max))
    nan_code = sign - 1
    overflows = element.has_nan and not saturate
    only_infinity_overflows = rounding == "toward_zero"

    @inline
    def encode(x: Float, random: Int) -> Int:
        magnitude = magnitude_bits(x)
        code = round_magnitude(minimum(magnitude, largest), random)
        if overflows:
            if only_infinity_overflows:
                code = i32(select(magnitude == INFINITY, max_code + 1, code))
            else:
                code = minimum(round_magnitude(minimum(magnitude, largest + (1 << 23)), 0), max_code + 1)
        return i32(select(magnitude > INFINITY, nan_code, code | ((bits_of(x) >> sign_shift) & sign)))

    return encode


@functools.cache
def magnitude_rounder(element: ElementFormat, rounding: str) -> Callable[[Int, Int], Int]:
    """Make `round(bits, random)`, which encodes a finite magnitude's float32 bits and does not clamp."""
    mantissa_bits = element.mantissa_bits
    lowest_exponent = 128 - element.bias  # in float32's bias; subnormals have this one's step
    fraction_bits = RANDOM_BITS[rounding]
    kept_bits, truncates = mantissa_bits + fraction_bits, rounding in ("toward_zero", "stochastic_fast")
    anchor_step, anchor_start = (
        (1 << 23) + (1 << kept_bits),
        (23 - kept_bits << 23) - (lowest_exponent << kept_bits),
    )

    @inline
    def round_magnitude(bits: Int, random: Int) -> Int:
        exponent = maximum(bits >> 23, lowest_exponent)
        # `exact` is the code as a fixed-point number with `fraction_bits`.
        if truncates:
            steps = truncate(multiply(float_of(bits), float_of((254 + kept_bits - exponent) << 23)))
            exact = i32(steps + ((exponent - lowest_exponent) << kept_bits))
        else:
            # Adding a float whose last place is one unit rounds to such units, ties to even. This one's
            # mantissa starts at the codes of the binades below, so the sum's mantissa is the result.
            anchor = float_of(exponent * anchor_step + anchor_start)
            exact = i32(bits_of(add(float_of(bits), anchor)) & MANTISSA)
        return i32(i32(exact + random) >> fraction_bits) if fraction_bits else exact

    return round_magnitude


def _exponent_encoder(saturate: bool) -> Encoder:
    overflow_code = 0xFE if saturate else 0xFF

    @inline
    def encode(x: Float, random: Int) -> Int:
        magnitude = magnitude_bits(x)
        nearest = minimum((minimum(magnitude, INFINITY) + (1 << 22)) >> 23, overflow_code)
        # Code 0 is a float32 subnormal, so the tie between it and code 1 lies at 1.5 * 2**-127.
        code = select(magnitude < 3 << 21, 0, nearest)
        return i32(select((magnitude > INFINITY) | ((bits_of(x) < 0) & (magnitude != 0)), 0xFF, code))

    return encode
