"""Encoding and decoding one element, generated from its format record."""

import functools
from collections.abc import Callable

import numpy as np

from numbafp4.arithmetic.floats import INFINITY, MANTISSA, NAN, magnitude_bits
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
    subtract,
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
# Floats from here on are integers.
_WHOLE = np.float32(2**23)


@functools.cache
def decoder(element: ElementFormat) -> Decoder:
    """Make `decode(code)`, which gives the exact float32 value. Bits above the format's are ignored."""
    if element.is_exponent:
        return _exponent_decoder(element)
    mantissa_bits, sign_shift, max_code = element.mantissa_bits, 32 - element.bits, element.max_code
    top, sign = element.top_code, element.signed << element.bits - 1
    rebias = 127 - element.bias << 23
    subnormal_step = np.float32(element.min)
    first_special = INFINITY if element.has_infinity else NAN
    has_unsigned_zero = element.unsigned_zero

    @inline
    def decode(code: Int) -> Float:
        magnitude = i32(code) & top
        normal = i32((magnitude << (23 - mantissa_bits)) + rebias)
        subnormal = bits_of(multiply(to_float(magnitude), subnormal_step))
        bits = i32(select(magnitude < 1 << mantissa_bits, subnormal, normal))
        if max_code < top:
            special = select(magnitude == max_code + 1, first_special, NAN)
            bits = i32(select(magnitude > max_code, special, bits))
        if has_unsigned_zero:
            bits = i32(select(i32(code) & (sign | top) == sign, NAN, bits))
        return float_of(bits | ((i32(code) & sign) << sign_shift))

    @inline
    def decode_integer(code: Int) -> Float:
        return multiply(to_float((i32(code) & top) - (i32(code) & sign)), subnormal_step)

    return decode_integer if element.twos_complement else decode


def _exponent_decoder(element: ElementFormat) -> Decoder:
    top, max_code, rebias = element.top_code, element.max_code, 127 - element.bias

    @inline
    def decode(code: Int) -> Float:
        own = i32(code) & top
        return select(own > max_code, float_of(NAN), power_of_two(i32(own + rebias)))

    return decode


@inline
def power_of_two(exponent: Int) -> Float:
    """The `exponent` has float32's bias, and may be 0."""
    return float_of(maximum(exponent << 23, _TWO_TO_MINUS_127))


@functools.cache
def encoder(element: ElementFormat, rounding: str = "nearest", saturate: bool = True) -> Encoder:
    """Make `encode(x, random)`, which gives the code of a float32.

    Only the stochastic modes read `random`.
    """
    if element.is_exponent:
        return _exponent_encoder(element, saturate)
    round_magnitude, with_sign = magnitude_rounder(element, rounding), _signer(element)
    limit_of, max_code, nan_code = limiter(element), element.max_code, element.nan_code
    overflows = element.has_nan and not saturate
    only_infinity_overflows = rounding == "toward_zero"

    @inline
    def encode(x: Float, random: Int) -> Int:
        magnitude, largest = magnitude_bits(x), limit_of(x)
        code = round_magnitude(minimum(magnitude, largest), random)
        if overflows:
            if only_infinity_overflows:
                code = i32(select(magnitude == INFINITY, max_code + 1, code))
            else:
                code = minimum(round_magnitude(minimum(magnitude, largest + (1 << 23)), 0), max_code + 1)
        return i32(select(magnitude > INFINITY, nan_code, with_sign(code, x)))

    return encode


@functools.cache
def limiter(element: ElementFormat) -> Callable[[Float], Int]:
    """Make `limit(x)`, which gives the bits of the largest magnitude that has the sign of `x`."""
    above, below = (int(bits_of(element.max + element.min * i)) for i in (0, element.twos_complement))

    @inline
    def limit(x: Float) -> Int:
        return above if above == below else i32(select(bits_of(x) < 0, below, above))

    return limit


def _signer(element: ElementFormat) -> Callable[[Int, Float], Int]:
    """Make `with_sign(magnitude, x)`, which completes a code."""
    sign, sign_shift = 1 << element.bits - 1, 32 - element.bits
    negative_code = element.nan_code if element.has_nan else 0

    @inline
    def with_sign_bit(magnitude: Int, x: Float) -> Int:
        return magnitude | ((bits_of(x) >> sign_shift) & sign)

    @inline
    def unless_zero(magnitude: Int, x: Float) -> Int:
        return select(magnitude == 0, 0, with_sign_bit(magnitude, x))

    @inline
    def complemented(magnitude: Int, x: Float) -> Int:
        return select(bits_of(x) < 0, (0 - magnitude) & (2 * sign - 1), magnitude)

    @inline
    def unless_negative(magnitude: Int, x: Float) -> Int:
        return select(_is_negative(x), negative_code, magnitude)

    if not element.signed:
        return unless_negative
    return (
        complemented if element.twos_complement else unless_zero if element.unsigned_zero else with_sign_bit
    )


@inline
def _is_negative(x: Float) -> Bool:
    return (bits_of(x) < 0) & (magnitude_bits(x) != 0)


@functools.cache
def rounder(element: ElementFormat) -> Callable[[Float], Float]:
    """Make `nearest(x)`, which gives the magnitude that encoding and decoding would, in fewer steps.

    With no mantissa, a tie may go to the other neighbour.
    """
    limit_of, lowest, last_place = (
        limiter(element),
        128 - element.bias << 23,
        23 - element.mantissa_bits << 23,
    )

    @inline
    def nearest(x: Float) -> Float:
        bits = minimum(magnitude_bits(x), limit_of(x))
        anchor = float_of(maximum(bits & INFINITY, lowest) + last_place)
        return subtract(add(float_of(bits), anchor), anchor)

    return nearest


@functools.cache
def magnitude_rounder(element: ElementFormat, rounding: str) -> Callable[[Int, Int], Int]:
    """Make `round(bits, random)`, which encodes a finite magnitude's float32 bits and does not clamp."""
    mantissa_bits = element.mantissa_bits
    lowest_exponent = 128 - element.bias  # in float32's bias; subnormals have this one's step
    fraction_bits = RANDOM_BITS[rounding]
    kept_bits, truncates = mantissa_bits + fraction_bits, rounding in ("toward_zero", "stochastic_fast")
    is_too_long = element.max_code + element.twos_complement << fraction_bits > MANTISSA
    anchor_step, anchor_start = (
        (1 << 23) + (1 << kept_bits),
        (23 - kept_bits << 23) - (lowest_exponent << kept_bits),
    )

    @inline
    def round_magnitude(bits: Int, random: Int) -> Int:
        exponent = maximum(bits >> 23, lowest_exponent)
        # `exact` is the code as a fixed-point number with `fraction_bits`.
        if truncates or is_too_long:
            steps = multiply(float_of(bits), float_of((254 + kept_bits - exponent) << 23))
            if not truncates:
                steps = select(bits_of(steps) < 150 << 23, subtract(add(steps, _WHOLE), _WHOLE), steps)
            exact = i32(truncate(steps) + ((exponent - lowest_exponent) << kept_bits))
        else:
            # Adding a float whose last place is one unit rounds to such units, ties to even. This one's
            # mantissa starts at the codes of the binades below, so the sum's mantissa is the result.
            anchor = float_of(exponent * anchor_step + anchor_start)
            exact = i32(bits_of(add(float_of(bits), anchor)) & MANTISSA)
        return i32(i32(exact + random) >> fraction_bits) if fraction_bits else exact

    return round_magnitude


def _exponent_encoder(element: ElementFormat, saturate: bool) -> Encoder:
    rebias, nan_code = 127 - element.bias, element.nan_code
    overflow_code = element.max_code if saturate else min(element.max_code + 1, element.top_code)
    negative_code = nan_code if element.has_nan else 0

    @inline
    def encode(x: Float, random: Int) -> Int:
        magnitude = magnitude_bits(x)
        # 2**-127 is a float32 subnormal, so the tie between it and the next power lies at 1.5 * 2**-127.
        nearest = select(magnitude < 3 << 21, 0, (minimum(magnitude, INFINITY) + (1 << 22)) >> 23)
        code = select(_is_negative(x), negative_code, minimum(maximum(nearest - rebias, 0), overflow_code))
        return i32(select(magnitude > INFINITY, nan_code, code))

    return encode
