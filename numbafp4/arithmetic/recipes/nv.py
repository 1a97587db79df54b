"""The recipes for scales that are floats, as NVFP4's are, under a global scale or none."""

import math
from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import decoder, encoder, magnitude_rounder
from numbafp4.arithmetic.floats import INFINITY, LARGEST, MAGNITUDE, NAN, SIGN, magnitude_bits
from numbafp4.arithmetic.primitives import (
    Bool,
    Float,
    Int,
    bits_of,
    divide,
    float_of,
    i32,
    maximum,
    minimum,
    multiply,
    select,
    subtract,
)
from numbafp4.arithmetic.recipes.base import ONE, Choice, Matrix, Recipe, divide_value, one_if_zero
from numbafp4.device.specialise import device, inline, unrolled

_ONE_AND_A_HALF = np.float32(1.5)
# The values that an estimate takes.
_ESTIMATED = 16
# Twice what the roundings in two estimates can add up to, by their size and by the block's.
_ERROR_MARGIN, _VALUE_MARGIN = np.float32(2.0**-15), np.float32(2.0**-17)


@inline
def _one_unless_finite(x: Float, witness: Float) -> Float:
    return select(magnitude_bits(witness) < INFINITY, x, ONE)


@inline
def _at_least(x: Float, lowest: float) -> Float:
    return float_of(maximum(bits_of(x), bits_of(lowest)))


@inline
def _at_most_largest(x: Float) -> Float:
    return float_of(minimum(bits_of(x), LARGEST))


@inline
def _is_moderate(x: Float) -> Bool:
    return (bits_of(x) >= 127 - 40 << 23) & (bits_of(x) <= 127 + 40 << 23)


class NvRecipe(Recipe):
    """Each follows its library's order of operations, on which about one code in a thousand depends."""

    @property
    def largest_scale(self) -> Any:
        """The global scale takes a matrix's largest block to this."""
        return self.scale.max

    @property
    def roomy_scale(self) -> float:
        """The largest power of two that can grow by half: 256 in E4M3."""
        return 2.0 ** math.floor(math.log2(self.scale.max / 1.5))

    @property
    def full_range(self) -> Float:
        return np.float32(self.top * self.largest_scale)

    @property
    def largest_bits(self) -> int:
        return int(bits_of(self.scale.max))

    @device
    def matrix(self, amax_bits: Int) -> Matrix:
        """A negative or non-finite amax gives a NaN global scale."""
        if not self.format.has_global_scale:
            return Matrix(self.full_range, ONE, ONE, ONE)
        if self.takes_global_scale:
            is_usable = 0 < amax_bits < INFINITY
            down = select(is_usable, float_of(amax_bits), ONE)
            amax, up = multiply(down, self.full_range), _at_most_largest(divide(ONE, down))
        else:
            is_usable = amax_bits == SIGN or 0 <= amax_bits < INFINITY
            amax = float_of(select(is_usable, amax_bits & MAGNITUDE, 0))
            up, down = self.global_rule(amax)
        return Matrix(amax, up, down, select(is_usable, down, float_of(NAN)))

    @device
    def global_rule(self, amax: Float) -> tuple[Float, Float]:
        down = divide(amax, self.full_range)
        down = _one_unless_finite(down, divide(ONE, down))
        return divide(ONE, down), down

    @device
    def nearest(self, x: Float) -> Int:
        """Encode a magnitude as a scale, saturating."""
        code = magnitude_rounder(self.scale, "nearest")(minimum(magnitude_bits(x), self.largest_bits), 0)
        return i32(code & self.scale.top_code)

    @device
    def factor(self, scale: Int, matrix: Matrix) -> Float:
        return _at_most_largest(divide(ONE, multiply(self.value_of(scale), matrix.down)))


class ModelOpt(NvRecipe):
    apply = staticmethod(divide_value)

    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Int:
        exact = one_if_zero(divide(float_of(amax_bits), multiply(self.top, matrix.down)))
        return self.nearest(_at_least(exact, self.scale.min))

    @device
    def factor(self, scale: Int, matrix: Matrix) -> Float:
        return multiply(self.value_of(scale), matrix.down)


class TorchAo(NvRecipe):
    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Int:
        exact = divide(divide(float_of(amax_bits), self.top), matrix.down)
        return self.nearest(_at_least(exact, 2.0 ** (1 - self.scale.bias)))

    @device
    def factor(self, scale: Int, matrix: Matrix) -> Float:
        return _at_most_largest(divide(matrix.up, self.value_of(scale)))


class TransformerEngine(NvRecipe):
    @device
    def global_rule(self, amax: Float) -> tuple[Float, Float]:
        up = select(bits_of(amax) == 0, ONE, _at_most_largest(divide(self.full_range, amax)))
        return up, divide(ONE, up)

    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Int:
        return self.nearest(multiply(float_of(amax_bits), multiply(matrix.up, ONE / self.top)))


class NvRceil(TransformerEngine):
    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Int:
        exact = multiply(float_of(amax_bits), multiply(matrix.up, ONE / self.top))
        below = encoder(self.scale, "toward_zero")(exact, 0)
        above = select(bits_of(self.value_of(below)) < bits_of(exact), below + 1, below)
        return minimum(above, self.scale.max_code)


class CompressedTensors(NvRecipe):
    apply = staticmethod(divide_value)

    @property
    def one_eighth(self) -> int:
        return max(int(self.nearest(np.float32(0.125))), 1)

    @device
    def global_rule(self, amax: Float) -> tuple[Float, Float]:
        up = multiply(self.full_range, divide(ONE, amax))
        up = _one_unless_finite(up, up)
        return up, divide(ONE, up)

    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Int:
        scale = self.nearest(multiply(matrix.up, divide(float_of(amax_bits), self.top)))
        return i32(select(scale == 0, self.one_eighth, scale))

    @device
    def factor(self, scale: Int, matrix: Matrix) -> Float:
        return divide(self.value_of(scale), matrix.up)


class FourOverSix(NvRecipe):
    """Takes a block's largest magnitude to 4 in place of 6, if that gives a smaller squared error."""

    largest_scale, candidates = NvRecipe.roomy_scale, 2

    @device
    def global_rule(self, amax: Float) -> tuple[Float, Float]:
        up = divide(self.full_range, amax)
        up = _one_unless_finite(up, up)
        return up, divide(ONE, up)

    @device
    def candidate(self, index: int, amax_bits: Int, matrix: Matrix) -> Choice:
        to_six = multiply(divide(float_of(amax_bits), self.top), matrix.up)
        return self.with_factor(self.nearest(multiply(to_six, _ONE_AND_A_HALF) if index else to_six), matrix)

    @device
    def error(self, x: Float, choice: Choice, matrix: Matrix) -> Float:
        scale, factor = choice
        rounded = decoder(self.format.element)(encoder(self.format.element)(multiply(x, factor), 0))
        restored = multiply(multiply(rounded, self.value_of(scale)), matrix.amax)
        difference = subtract(divide_value(restored, self.full_range), x)
        return multiply(difference, difference)

    @device
    def estimate(self, values: tuple, amax_bits: Int, matrix: Matrix) -> tuple[tuple, Bool]:
        """These differ from the true errors by rounding alone, unless a scale is zero or far from 1."""
        six, four = self.candidate(0, amax_bits, matrix), self.candidate(1, amax_bits, matrix)
        errors, largest = (
            (self.rough_error(values, six, matrix), self.rough_error(values, four, matrix)),
            float_of(amax_bits),
        )
        margin = (errors[0] + errors[1]) * _ERROR_MARGIN + largest * largest * _VALUE_MARGIN
        is_usual = _is_moderate(largest) & _is_moderate(matrix.amax) & (largest * six[1] <= np.float32(7))
        return errors, (six[0] == four[0]) | is_usual & (abs(errors[0] - errors[1]) > margin)

    @device
    def rough_error(self, values: tuple, choice: Choice, matrix: Matrix) -> Float:
        """Return the error in E2M1 of values that scale to at most 7."""
        total = np.float32(0)
        for i in unrolled(_ESTIMATED):
            scaled = abs(values[i]) * choice[1]
            # Meeting a float whose last place is one step rounds to such steps.
            anchor = float_of(maximum(bits_of(scaled), bits_of(_ONE_AND_A_HALF))) * np.float32(2**22)
            difference = scaled - anchor + anchor - scaled
            total += difference * difference
        unit = self.value_of(choice[0]) * matrix.down
        return total * unit * unit

    @device
    def best(self, amax_bits: Int, matrix: Matrix, errors: tuple) -> Choice:
        six, four = self.candidate(0, amax_bits, matrix), self.candidate(1, amax_bits, matrix)
        takes_four = bits_of(errors[1]) < bits_of(errors[0])
        return i32(select(takes_four, four[0], six[0])), select(takes_four, four[1], six[1])
