"""The recipes that try scales near the usual one, and keep that with the least squared error."""

from typing import Any, ClassVar

import numpy as np

from numbafp4.arithmetic.elements import rounder
from numbafp4.arithmetic.floats import INFINITY, magnitude_bits
from numbafp4.arithmetic.primitives import (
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
    to_float,
)
from numbafp4.arithmetic.recipes.base import ONE, Choice, Float32Scale, Matrix, Recipe
from numbafp4.arithmetic.recipes.mx import MxFloor
from numbafp4.arithmetic.recipes.nv import NvRecipe, TransformerEngine
from numbafp4.device.specialise import device, unrolled

_SHRINKAGE = np.float32(0.05)


class Search(Recipe):
    """Errors are summed in units of their own scale, where they neither overflow nor vanish."""

    above: ClassVar[int]  # the candidates over the usual scale, which come before those under it
    stride: Any = 1
    lowest: ClassVar[int] = 0

    @device
    def moved(self, usual: Int, index: int) -> Int:
        steps = index if index <= self.above else self.above - index
        return minimum(maximum(usual + steps * self.stride, self.lowest), self.scale.max_code)

    @device
    def candidate(self, index: int, amax_bits: Int, matrix: Matrix) -> Choice:
        return self.with_factor(self.moved(self.rule(amax_bits, matrix), index), matrix)

    @device
    def error(self, x: Float, choice: Choice, matrix: Matrix) -> Float:
        scaled = self.apply(x, choice[1])
        difference = subtract(float_of(magnitude_bits(scaled)), rounder(self.format.element)(scaled))
        return multiply(difference, difference)

    @device
    def best(self, amax_bits: Int, matrix: Matrix, errors: tuple) -> Choice:
        usual = self.rule(amax_bits, matrix)
        scale, least = i32(self.moved(usual, 0)), minimum(magnitude_bits(errors[0]), INFINITY)
        unit = self.value_of(scale)
        for i in unrolled(1, self.candidates):
            other = self.moved(usual, i)
            ratio = divide(self.value_of(other), unit)
            error = magnitude_bits(multiply(errors[i], multiply(ratio, ratio)))
            scale, least = i32(select(error < least, other, scale)), minimum(error, least)
        return self.with_factor(scale, matrix)


class MxSearch(Search, MxFloor):
    candidates, above = 3, 1


class NvSearch(Search, TransformerEngine):
    candidates, above, lowest = 9, 6, 1
    largest_scale = NvRecipe.roomy_scale

    @property
    def stride(self) -> int:
        return 1 << max(self.scale.mantissa_bits - 3, 0)


class Float32Search(Search, Float32Scale):
    candidates = 9

    @device
    def moved(self, usual: Int, index: int) -> Int:
        return bits_of(multiply(float_of(usual), subtract(ONE, multiply(to_float(index), _SHRINKAGE))))
