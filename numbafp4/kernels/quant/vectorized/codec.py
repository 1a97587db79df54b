"""Runs of values to codes and back, by the fastest means that an architecture has.

Codes travel as *quads*: words of four codes, lowest first, `spacing` bits apart. Tests hold every path
equal to `numbafp4.arithmetic`, except `cvt.rs`, which draws on its random bits in its own way.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.elements import RANDOM_BITS, decoder, encoder, magnitude_rounder
from numbafp4.arithmetic.packing import respaced
from numbafp4.arithmetic.philox import COUNTER_BITS, Philox, field_of
from numbafp4.arithmetic.primitives import Float, Int, bits_of, float_of, i32, minimum, multiply, select
from numbafp4.device.ptx import convert
from numbafp4.device.ptx.memory import load_integer
from numbafp4.device.ptx.words import (
    add_halves,
    append_top_bits,
    clamped,
    clamped_magnitude,
    permute_bytes,
    saturated_line,
    wide_product,
)
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.formats import E2M1, ElementFormat
from numbafp4.kernels.quant.vectorized.tiles import RUN
from numbafp4.rounding import SKIP_SHIFT, Rounding
from numbafp4.runtime.kernel import Address

_NO_BITS = (np.int32(0),) * 4
_LINES = tuple(
    (np.float32(slope / 256), np.float32(1 + (start - 7) / 256))
    for slope, start in ((2, 0), (1, 2), (0.5, 4))
)
_CODE_ZERO_BYTE = int(bits_of(_LINES[0][1])) >> 16 & 0xFF


class _Philox(Philox):
    multiply = staticmethod(wide_product)


_PHILOX = _Philox()


class Draws(NamedTuple):
    """The fields of a `Rounding` that say where its random bits start."""

    seed: int64
    offset: int64
    skip: Address

    @classmethod
    def of(cls, rounding: Rounding) -> "Draws":
        return cls(rounding.seed, rounding.offset, rounding.skip)


@dataclass(frozen=True)
class RunEncoder:
    """Encodes in software. Its subclasses use converts."""

    element: ElementFormat
    spacing: int
    mode: str
    saturate: bool = True
    meets_nan: bool = False

    @property
    def largest(self) -> Float:
        return np.float32(self.element.max)

    @device
    def first_position(self, draws: Draws) -> Int:
        if RANDOM_BITS[self.mode] and draws.skip:
            return draws.offset + (load_integer("int64")(draws.skip) << SKIP_SHIFT)
        return draws.offset

    @device
    def encode(self, values: tuple, position: Int, seed: Int) -> tuple:
        """Return a run's four quads. Its `position` in the seed's stream is a multiple of 16."""
        width = RANDOM_BITS[self.mode]
        words = max(width // 8, 1)  # of random bits, for each quad
        if width:
            counter = position >> (COUNTER_BITS // width).bit_length() - 1
            drawn = tuple(_PHILOX.words(counter + i, seed) for i in unrolled(words))
            random = tuple(drawn[i // 4][i % 4] for i in unrolled(4 * words))
        else:
            random = _NO_BITS
        return tuple(
            self.quad(values[4 * i : 4 * i + 4], (random[i * words], random[(i + 1) * words - 1]))
            for i in unrolled(RUN // 4)
        )

    @device
    def quad(self, values: tuple, random: tuple) -> Int:
        word = i32(0)
        for i in unrolled(3, -1, -1):
            word = self.append(word, values[i], field_of(random, i, RANDOM_BITS[self.mode]))
        return word

    @device
    def append(self, word: Int, x: Float, random: Int) -> Int:
        """Shift the word up, and put the code of `x` below it."""
        element = self.element
        if not element.is_symmetric or (element.has_nan and not self.saturate):
            return i32(word << self.spacing | encoder(element, self.mode, self.saturate)(x, random))
        magnitude = magnitude_rounder(element, self.mode)(bits_of(clamped_magnitude(self.largest, x)), random)
        if self.meets_nan:
            magnitude = i32(select(x != x, (1 << element.bits - 1) - 1, magnitude))
            x = select(x != x, self.largest, x)
        return i32(
            (append_top_bits(i32(word << self.spacing - element.bits), x, 1) << element.bits - 1) + magnitude
        )

    @device
    def spaced(self, converted: Int) -> Int:
        return respaced(converted, self.element.bits, convert.spacing(self.element), self.spacing)


class StochasticE2m1(RunEncoder):
    """Does most of its work in floating point, since integer instructions run at half the rate.

    As a real number, a magnitude's code is the least of three lines: 2x, x + 2 and x / 2 + 4. They are scaled
    and moved to end at 1 for the largest code, so a float's last 16 bits are the fraction, and it saturates.
    """

    @device
    def quad(self, values: tuple, random: tuple) -> Int:
        sums = tuple(
            add_halves(_fixed_point_code(values[i]), random[i // 2], 1 << i % 2 * 8) for i in unrolled(4)
        )
        even, odd = permute_bytes(sums[0], sums[2], 0xBB62), permute_bytes(sums[1], sums[3], 0xBB62)
        signs = i32(0)
        for i in unrolled(3, -1, -1):
            signs = append_top_bits(signs, values[i], 4)
        return i32(even + 16 * odd - 17 * 0x0101 * _CODE_ZERO_BYTE | signs & 0x8888)


@inline
def _fixed_point_code(x: Float) -> Int:
    lines = tuple(bits_of(saturated_line(x, _LINES[i][0], _LINES[i][1])) for i in unrolled(3))
    return minimum(minimum(lines[0], lines[1]), lines[2])


class NearestConvert(RunEncoder):
    @device
    def quad(self, values: tuple, random: tuple) -> Int:
        return self.spaced(convert.encode_nearest(self.element)(values))


class StochasticConvert(RunEncoder):
    @device
    def quad(self, values: tuple, random: tuple) -> Int:
        return self.spaced(convert.encode_stochastic(self.element)(values, random[0]))


class PatchedConvert(RunEncoder):
    """What the hardware makes of overflow and NaN in its hidden formats is unknown, so it never sees them."""

    @device
    def quad(self, values: tuple, random: tuple) -> Int:
        word = convert.encode_nearest(self.element)(
            tuple(clamped(self.largest, values[i]) for i in unrolled(4))
        )
        if self.element.has_nan:
            for i in unrolled(4):  # NaN's code is one above the largest
                word = i32(word | i32(values[i] != values[i]) << 8 * i)
        return self.spaced(word)


def run_encoder(
    element: ElementFormat, spacing: int, mode: str, architecture: str, **options: Any
) -> RunEncoder:
    """Choose the fastest encoder that the architecture's converts allow."""
    software = RunEncoder(element, spacing, mode, **options)
    if mode == "stochastic_fast" and convert.has_stochastic_convert(element, architecture):
        return StochasticConvert(element, spacing, mode)
    if (element, spacing, mode, software.meets_nan) == (E2M1, 4, "stochastic", False):
        return StochasticE2m1(element, spacing, mode)
    saturates = software.saturate or not element.has_nan
    if mode == "nearest" and saturates and convert.can_encode(element, architecture):
        return (PatchedConvert if element in convert.STAND_INS else NearestConvert)(element, spacing, mode)
    return software


@dataclass(frozen=True)
class RunDecoder:
    """Gives exact float32 values. Bits that belong to no code are ignored."""

    element: ElementFormat
    spacing: int
    length: int
    has_convert: bool

    @device
    def decode(self, quads: tuple) -> tuple:
        fours = tuple(self.quad(quads[i]) for i in unrolled(self.length // 4))
        return tuple(fours[i // 4][i % 4] for i in unrolled(self.length))

    @device
    def quad(self, word: Int) -> tuple:
        element = self.element
        if self.has_convert:
            spaced = respaced(word, element.bits, self.spacing, convert.spacing(element))
            return convert.decode_exactly(element)(spaced)
        if element.has_nan or not element.is_symmetric:
            return tuple(decoder(element)(word >> i * self.spacing & 0xFF) for i in unrolled(4))
        return tuple(self.finite_value(word, i * self.spacing) for i in unrolled(4))

    @device
    def finite_value(self, word: Int, shift: int) -> Float:
        """With its fields in a float32's, a code is its value times a power of two, subnormals included."""
        bits, mantissa_bits, bias = self.element.bits, self.element.mantissa_bits, self.element.bias
        fields = -(1 << 31) | (1 << bits - 1) - 1 << 23 - mantissa_bits
        placed = float_of(i32(word << 32 - bits - shift) >> 9 - bits + mantissa_bits & fields)
        if bias >= 0:
            return multiply(placed, np.float32(2.0 ** (127 - bias)))
        return multiply(multiply(placed, np.float32(2.0**64)), np.float32(2.0 ** (63 - bias)))
