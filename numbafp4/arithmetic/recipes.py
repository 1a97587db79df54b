"""The recipes that choose a block's scale. docs/formats.md states each as a formula.

Every backend takes the same steps, and knows no recipe by name:

1. `matrix = recipe.matrix(amax_bits)`, once for a matrix.
2. For each of the recipe's `candidates`, if it has any, add up `recipe.error` over the block in C order.
3. `scale, factor = recipe.choose(amax_bits, matrix, errors)`, once for a block.
4. Encode `recipe.apply(x, factor)`. The *factor* takes a block's values to the range of its codes.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import decoder, encoder, magnitude_rounder
from numbafp4.arithmetic.floats import INFINITY, LARGEST, MAGNITUDE, MANTISSA, NAN, SIGN, magnitude_bits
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
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.formats import E4M3, E8M0, BlockFormat

# A scale, as a code or float32 bits, and its factor.
Choice = tuple[Int, Float]

_ONE, _ONE_AND_A_HALF = np.float32(1), np.float32(1.5)
# Twice what the roundings in two estimates can add up to, by their size and by the block's.
_ERROR_MARGIN, _VALUE_MARGIN = np.float32(2.0**-15), np.float32(2.0**-17)
_decode_e4m3, _truncated_e4m3 = decoder(E4M3), encoder(E4M3, "toward_zero")
_round_to_e4m3, _LARGEST_E4M3 = magnitude_rounder(E4M3, "nearest"), int(bits_of(E4M3.max))


class Matrix(NamedTuple):
    """The blocks of a matrix share these. Values go `up` to the range of the scales, and back `down`."""

    amax: Float
    up: Float
    down: Float
    global_scale: Float  # `down`, or NaN


@inline
def _divide_value(x: Float, divisor: Float) -> Float:
    """Divide by a positive number. Zeros go round the division, since a GPU takes a slow path for them."""
    is_zero = magnitude_bits(x) == 0
    return select(is_zero, x, divide(select(is_zero, _ONE, x), divisor))


@inline
def _one_if_zero(x: Float) -> Float:
    return select(bits_of(x) == 0, _ONE, x)


@inline
def _one_unless_finite(x: Float, witness: Float) -> Float:
    return select(magnitude_bits(witness) < INFINITY, x, _ONE)


@inline
def _at_least(x: Float, lowest: float) -> Float:
    return float_of(maximum(bits_of(x), bits_of(lowest)))


@inline
def _at_most_largest(x: Float) -> Float:
    return float_of(minimum(bits_of(x), LARGEST))


@inline
def _is_moderate(x: Float) -> Bool:
    return (bits_of(x) >= 127 - 40 << 23) & (bits_of(x) <= 127 + 40 << 23)


@inline
def _nearest_scale(x: Float) -> Int:
    """Encode a magnitude as E4M3, saturating."""
    return i32(_round_to_e4m3(minimum(magnitude_bits(x), _LARGEST_E4M3), 0) & 0x7F)


@inline
def _with_factor(scale: Int, matrix: Matrix) -> Choice:
    return scale, _at_most_largest(divide(_ONE, multiply(_decode_e4m3(scale), matrix.down)))


@dataclass(frozen=True)
class Recipe:
    """A subclass gives a finite block's scale by a `rule`, or as the `best` of its `candidates`."""

    format: BlockFormat
    nan_scale: ClassVar[int]
    candidates: ClassVar[int] = 0
    apply: ClassVar[Any] = staticmethod(multiply)
    rule: ClassVar[Any]  # (amax_bits, matrix) -> Choice
    candidate: ClassVar[Any]  # (index, amax_bits, matrix) -> Choice
    error: ClassVar[Any]  # (x, choice, matrix) -> Float
    best: ClassVar[Any]  # (amax_bits, matrix, errors) -> Choice
    # (values, amax_bits, matrix) -> cheaper errors, and whether they are sure to give the same `best`
    estimate: ClassVar[Any] = None

    @property
    def top(self) -> Float:
        return np.float32(self.format.element.max)

    @device
    def matrix(self, amax_bits: Int) -> Matrix:
        return Matrix(_ONE, _ONE, _ONE, _ONE)

    @device
    def choose(self, amax_bits: Int, matrix: Matrix, errors: tuple) -> Choice:
        """Return the block's scale and factor, which are both NaN if it holds NaN or infinity."""
        is_finite = amax_bits < INFINITY
        choice = self.best(amax_bits, matrix, errors) if self.candidates else self.rule(amax_bits, matrix)
        return i32(select(is_finite, choice[0], self.nan_scale)), select(is_finite, choice[1], float_of(NAN))


class Float32Scale(Recipe):
    nan_scale, apply = NAN, staticmethod(_divide_value)

    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Choice:
        scale = _one_if_zero(divide(float_of(amax_bits), self.top))
        return bits_of(scale), scale


class MxFloor(Recipe):
    """Every MX recipe adds its `carry` to the largest magnitude's bits, and takes the sum's exponent."""

    nan_scale = 0xFF
    carry: Any = 0

    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Choice:
        # With emax at least 2 a finite block's scale is at most 253, so the factor is a normal float.
        scale = maximum((i32(amax_bits + self.carry) >> 23) - self.format.element.emax, 0)
        return scale, float_of((254 - scale) << 23)


class MxCeil(MxFloor):
    carry = MANTISSA


class MxRceil(MxFloor):
    @property
    def carry(self) -> int:
        return MANTISSA - (int(bits_of(self.top)) & MANTISSA)


class MxEven(MxFloor):
    @property
    def carry(self) -> int:
        element = self.format.element
        top_mantissa_bits = element.mantissa_bits - (element.bits == element.mantissa_bits + 1)
        return 1 << 22 - top_mantissa_bits


class NvRecipe(Recipe):
    """Each follows its library's order of operations, on which about one code in a thousand depends."""

    nan_scale = 0x7F
    largest_scale = E4M3.max

    @property
    def full_range(self) -> Float:
        return np.float32(self.top * self.largest_scale)

    @device
    def matrix(self, amax_bits: Int) -> Matrix:
        """A negative or non-finite amax gives a NaN global scale."""
        is_usable = amax_bits == SIGN or 0 <= amax_bits < INFINITY
        amax = float_of(select(is_usable, amax_bits & MAGNITUDE, 0))
        up, down = self.global_rule(amax)
        return Matrix(amax, up, down, select(is_usable, down, float_of(NAN)))

    @device
    def global_rule(self, amax: Float) -> tuple[Float, Float]:
        down = divide(amax, self.full_range)
        down = _one_unless_finite(down, divide(_ONE, down))
        return divide(_ONE, down), down


class ModelOpt(NvRecipe):
    apply = staticmethod(_divide_value)

    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Choice:
        exact = _one_if_zero(divide(float_of(amax_bits), multiply(self.top, matrix.down)))
        scale = _nearest_scale(_at_least(exact, 2.0**-9))
        return scale, multiply(_decode_e4m3(scale), matrix.down)


class TorchAo(NvRecipe):
    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Choice:
        scale = _nearest_scale(_at_least(divide(divide(float_of(amax_bits), self.top), matrix.down), 2.0**-6))
        return scale, _at_most_largest(divide(matrix.up, _decode_e4m3(scale)))


class TransformerEngine(NvRecipe):
    @device
    def global_rule(self, amax: Float) -> tuple[Float, Float]:
        up = select(bits_of(amax) == 0, _ONE, _at_most_largest(divide(self.full_range, amax)))
        return up, divide(_ONE, up)

    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Choice:
        exact = multiply(float_of(amax_bits), multiply(matrix.up, _ONE / self.top))
        return _with_factor(_nearest_scale(exact), matrix)


class NvRceil(TransformerEngine):
    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Choice:
        exact = multiply(float_of(amax_bits), multiply(matrix.up, _ONE / self.top))
        below = _truncated_e4m3(exact, 0)
        above = select(bits_of(_decode_e4m3(below)) < bits_of(exact), below + 1, below)
        return _with_factor(minimum(above, E4M3.max_code), matrix)


class CompressedTensors(NvRecipe):
    apply = staticmethod(_divide_value)
    one_eighth = int(_nearest_scale(np.float32(0.125)))

    @device
    def global_rule(self, amax: Float) -> tuple[Float, Float]:
        up = multiply(self.full_range, divide(_ONE, amax))
        up = _one_unless_finite(up, up)
        return up, divide(_ONE, up)

    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Choice:
        scale = _nearest_scale(multiply(matrix.up, divide(float_of(amax_bits), self.top)))
        scale = i32(select(scale == 0, self.one_eighth, scale))
        return scale, divide(_decode_e4m3(scale), matrix.up)


class FourOverSix(NvRecipe):
    """Takes a block's largest magnitude to 4 in place of 6, if that gives a smaller squared error."""

    largest_scale, candidates = 256, 2

    @device
    def global_rule(self, amax: Float) -> tuple[Float, Float]:
        up = divide(self.full_range, amax)
        up = _one_unless_finite(up, up)
        return up, divide(_ONE, up)

    @device
    def candidate(self, index: int, amax_bits: Int, matrix: Matrix) -> Choice:
        to_six = multiply(divide(float_of(amax_bits), self.top), matrix.up)
        return _with_factor(_nearest_scale(multiply(to_six, _ONE_AND_A_HALF) if index else to_six), matrix)

    @device
    def error(self, x: Float, choice: Choice, matrix: Matrix) -> Float:
        scale, factor = choice
        rounded = decoder(self.format.element)(encoder(self.format.element)(multiply(x, factor), 0))
        restored = multiply(multiply(rounded, _decode_e4m3(scale)), matrix.amax)
        difference = subtract(_divide_value(restored, self.full_range), x)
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
        for i in unrolled(self.format.block):  # type: ignore[arg-type]
            scaled = abs(values[i]) * choice[1]
            # Meeting a float whose last place is one step rounds to such steps.
            anchor = float_of(maximum(bits_of(scaled), bits_of(_ONE_AND_A_HALF))) * np.float32(2**22)
            difference = scaled - anchor + anchor - scaled
            total += difference * difference
        unit = _decode_e4m3(choice[0]) * matrix.down
        return total * unit * unit

    @device
    def best(self, amax_bits: Int, matrix: Matrix, errors: tuple) -> Choice:
        six, four = self.candidate(0, amax_bits, matrix), self.candidate(1, amax_bits, matrix)
        takes_four = bits_of(errors[1]) < bits_of(errors[0])
        return i32(select(takes_four, four[0], six[0])), select(takes_four, four[1], six[1])


# By the format of the scales, and then by the name that users give.
_RECIPES: dict[Any, dict[str, type[Recipe]]] = {
    None: {"amax": Float32Scale},
    E8M0: {"floor": MxFloor, "rceil": MxRceil, "even": MxEven, "ceil": MxCeil},
    E4M3: {
        "te": TransformerEngine,
        "rceil": NvRceil,
        "modelopt": ModelOpt,
        "torchao": TorchAo,
        "compressed-tensors": CompressedTensors,
        "four-over-six": FourOverSix,
    },
}


@functools.cache
def recipe_for(format: BlockFormat, name: str) -> Recipe:
    return _RECIPES[format.scale][name](format)
