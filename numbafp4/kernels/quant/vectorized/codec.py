"""Runs of values to codes and back, by the fastest means that an architecture has.

Codes travel as *quads*: words of four codes, lowest first, `spacing` bits apart. Tests hold every path
equal to `numbafp4.arithmetic`, except `cvt.rs`, which draws on its random bits in its own way.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import RANDOM_BITS, decoder, encoder, magnitude_rounder
from numbafp4.arithmetic.packing import respaced
from numbafp4.arithmetic.philox import COUNTER_BITS, Philox
from numbafp4.arithmetic.primitives import Float, Int, bits_of, float_of, i32, multiply, select
from numbafp4.device.ptx import convert
from numbafp4.device.ptx.words import append_sign, clamped, clamped_magnitude, wide_product
from numbafp4.device.specialise import compiled, inline
from numbafp4.formats import ElementFormat
from numbafp4.kernels.quant.vectorized.tiles import RUN
from numbafp4.unroll import collect, fold, map_groups, map_values


class _Philox(Philox):
    multiply = staticmethod(wide_product)


_random_words = compiled(_Philox().words)


def respacer(bits: int, before: int, after: int) -> Callable[[Int], Int]:
    return inline(lambda word: respaced(word, bits, before, after))


class Encoding(NamedTuple):
    element: ElementFormat
    spacing: int
    mode: str
    architecture: str  # whose converts may be used
    saturate: bool = True
    meets_nan: bool = False


@functools.cache
def run_encoder(encoding: Encoding) -> Callable[[tuple, Int, Int], tuple]:
    """`encode(values, position, seed)`: four quads. `position` is a multiple of 16."""
    width = RANDOM_BITS[encoding.mode]
    encode_quad, counter_shift = _quad_encoder(encoding), (COUNTER_BITS // (width or 8)).bit_length() - 1
    # Each quad takes its own four fields: one word of random bits, or two.
    words_per_quad = max(width // 8, 1)
    draw = collect(inline(lambda i, start: _random_words(start[0] + i, start[1])), words_per_quad)

    @inline
    def quad(i: Int, values: tuple, random: tuple) -> tuple[Int]:
        return (encode_quad(values, (random[i * words_per_quad], random[(i + 1) * words_per_quad - 1])),)

    quads, no_bits = map_groups(quad, 4, RUN // 4), (np.int32(0),) * 4
    if width:
        return inline(lambda values, position, seed: quads(values, draw((position >> counter_shift, seed))))
    return inline(lambda values, position, seed: quads(values, no_bits))


def _quad_encoder(encoding: Encoding) -> Callable[[tuple, tuple], Int]:
    element, spacing, mode, architecture, saturate, _ = encoding
    respace = respacer(element.bits, convert.spacing(element), spacing)
    if mode == "nearest" and (saturate or not element.has_nan) and convert.can_encode(element, architecture):
        nearest = (
            _hidden_encoder(element) if element in convert.STAND_INS else convert.encode_nearest(element)
        )
        return inline(lambda values, random: respace(nearest(values)))
    if mode == "stochastic_fast" and convert.has_stochastic_convert(element, architecture):
        stochastic = convert.encode_stochastic(element)
        return inline(lambda values, random: respace(stochastic(values, random[0])))
    append, width = _code_appender(encoding), RANDOM_BITS[mode]

    @inline
    def append_next(turn: Int, word: Int, quad: Any) -> Int:
        values, random = quad
        start = (3 - turn) * width
        return append(word, values[3 - turn], i32((random[start >> 5] >> (start & 31)) & ((1 << width) - 1)))

    append_all = fold(append_next, 4)
    return inline(lambda values, random: append_all(i32(0), (values, random)))


def _hidden_encoder(element: ElementFormat) -> Callable[[tuple], Int]:
    """What the hardware makes of overflow and NaN in these formats is unknown, so it never sees them."""
    nearest, largest, has_nan = convert.encode_nearest(element), np.float32(element.max), element.has_nan
    clamp_all = map_values(inline(lambda x, _: clamped(largest, x)), 4)
    # NaN's code is one above the largest.
    mark_all = fold(inline(lambda i, word, values: i32(word | i32(values[i] != values[i]) << 8 * i)), 4)

    @inline
    def encode(values: tuple) -> Int:
        word = nearest(clamp_all(values, 0))
        return mark_all(word, values) if has_nan else word

    return encode


def _code_appender(encoding: Encoding) -> Callable[[Int, Float, Int], Int]:
    """`append(word, x, random)` shifts the word up, and puts the code of `x` below it."""
    element, spacing, mode, _, saturate, meets_nan = encoding
    if not element.signed or (element.has_nan and not saturate):
        encode = encoder(element, mode, saturate)
        return inline(lambda word, x, random: i32(word << spacing | encode(x, random)))
    round_magnitude, largest = magnitude_rounder(element, mode), np.float32(element.max)
    padding, magnitude_bits = spacing - element.bits, element.bits - 1

    @inline
    def append(word: Int, x: Float, random: Int) -> Int:
        magnitude = round_magnitude(bits_of(clamped_magnitude(largest, x)), random)
        if meets_nan:
            magnitude, x = (
                i32(select(x != x, (1 << magnitude_bits) - 1, magnitude)),
                select(x != x, largest, x),
            )
        return i32((append_sign(i32(word << padding), x) << magnitude_bits) + magnitude)

    return append


@functools.cache
def run_decoder(
    element: ElementFormat, spacing: int, run: int, architecture: str
) -> Callable[[tuple], tuple]:
    """`decode(quads)`: exact float32 values. Bits that belong to no code are ignored."""
    if convert.can_decode(element, architecture):
        hardware = convert.decode_exactly(element)
        respace = respacer(element.bits, spacing, convert.spacing(element))
        decode_quad = inline(lambda word: hardware(respace(word)))
    else:
        decode_one = _code_decoder(element)
        decode_quad = collect(inline(lambda i, word: (decode_one(word, i * spacing),)), 4)
    decode_all = map_groups(inline(lambda i, quad, _: decode_quad(quad[0])), 1, run // 4)
    return inline(lambda quads: decode_all(quads, 0))


def _code_decoder(element: ElementFormat) -> Callable[[Int, Int], Float]:
    """`decode(word, shift)`, of the code that starts at that bit."""
    bits = element.bits
    if element.has_nan:
        decode = decoder(element)
        return inline(lambda word, shift: decode((word >> shift) & 0xFF))
    # With its fields in a float32's, a code is its value times a power of two, subnormals included.
    gap = 8 - (bits - 1 - element.mantissa_bits)
    fields = int(i32(1 << 31 | (1 << bits - 1) - 1 << 23 - element.mantissa_bits))
    half_way, rest = np.float32(2.0**64), np.float32(2.0 ** (63 - element.bias))
    fits, whole = element.bias >= 0, np.float32(2.0 ** min(127 - element.bias, 127))

    @inline
    def decode_finite(word: Int, shift: Int) -> Float:
        placed = float_of((i32(word << 32 - bits - shift) >> gap) & fields)
        return multiply(placed, whole) if fits else multiply(multiply(placed, half_way), rest)

    return decode_finite
