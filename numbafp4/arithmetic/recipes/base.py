"""What all recipes have in common, and the one for float32 scales."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import INFINITY, LARGEST, NAN, magnitude_bits
from numbafp4.arithmetic.primitives import (
    Bool,
    Float,
    Int,
    bits_of,
    divide,
    float_of,
    i32,
    minimum,
    multiply,
    select,
)
from numbafp4.device.specialise import device, inline
from numbafp4.formats import BlockFormat

# A scale, as a code or float32 bits, and its factor.
Choice = tuple[Int, Float]

ONE = np.float32(1)


class Matrix(NamedTuple):
    """The blocks of a matrix share these. Values go `up` to the range of the scales, and back `down`."""

    amax: Float
    up: Float
    down: Float
    global_scale: Float  # `down`, or NaN


@inline
def divide_value(x: Float, divisor: Float) -> Float:
    """Divide by a positive number. Zeros go round the division, since a GPU takes a slow path for them."""
    is_zero = magnitude_bits(x) == 0
    return select(is_zero, x, divide(select(is_zero, ONE, x), divisor))


@inline
def one_if_zero(x: Float) -> Float:
    return select(bits_of(x) == 0, ONE, x)


@dataclass(frozen=True)
class Recipe:
    """A subclass gives a finite block's scale by a `rule`, or as the `best` of its `candidates`."""

    format: BlockFormat
    takes_global_scale: bool = False  # `matrix` is given its bits, in place of an amax
    candidates: ClassVar[int] = 0
    apply: ClassVar[Any] = staticmethod(multiply)
    factor: ClassVar[Any]  # (scale, matrix) -> Float
    rule: ClassVar[Any]  # (amax_bits, matrix) -> scale
    candidate: ClassVar[Any]  # (index, amax_bits, matrix) -> Choice
    error: ClassVar[Any]  # (x, choice, matrix) -> Float
    best: ClassVar[Any]  # (amax_bits, matrix, errors) -> Choice
    # (values, amax_bits, matrix) -> cheaper errors, and whether they are sure to give the same `best`
    estimate: ClassVar[Any] = None

    @property
    def top(self) -> Float:
        return np.float32(self.format.element.max)

    @property
    def scale(self) -> Any:
        return self.format.scale

    @property
    def value_of(self) -> Any:
        """The function from a scale to the number that it stands for."""
        return decoder(self.scale) if self.scale else float_of

    @device
    def matrix(self, amax_bits: Int) -> Matrix:
        return Matrix(ONE, ONE, ONE, ONE)

    @device
    def choose(self, amax_bits: Int, matrix: Matrix, errors: tuple) -> Choice:
        """Return the block's scale and factor, which are both NaN if it holds NaN or infinity."""
        if self.candidates:
            return self.or_nan(self.best(amax_bits, matrix, errors), amax_bits < INFINITY)
        return self.or_nan(self.with_factor(self.rule(amax_bits, matrix), matrix), amax_bits < INFINITY)

    @device
    def adopt(self, amax_bits: Int, matrix: Matrix, scale: Int) -> Choice:
        """Do the same with the caller's own scale, which must not be negative."""
        bits = bits_of(self.value_of(scale))
        return self.or_nan(
            self.with_factor(scale, matrix), (amax_bits < INFINITY) & (bits >= 0) & (bits < INFINITY)
        )

    @device
    def with_factor(self, scale: Int, matrix: Matrix) -> Choice:
        return scale, self.factor(scale, matrix)

    @device
    def or_nan(self, choice: Choice, is_usable: Bool) -> Choice:
        nan_scale = self.scale.nan_code if self.scale else NAN
        return i32(select(is_usable, choice[0], nan_scale)), select(is_usable, choice[1], float_of(NAN))


class Float32Scale(Recipe):
    apply = staticmethod(divide_value)

    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Int:
        exact = bits_of(one_if_zero(divide(float_of(amax_bits), self.top)))
        return minimum(exact, LARGEST) if self.top < 1 else exact

    @device
    def factor(self, scale: Int, matrix: Matrix) -> Float:
        return float_of(scale)
