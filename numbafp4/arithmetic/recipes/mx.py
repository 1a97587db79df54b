"""The recipes for scales that are powers of two."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import power_of_two
from numbafp4.arithmetic.floats import MANTISSA
from numbafp4.arithmetic.primitives import (
    Float,
    Int,
    bits_of,
    float_of,
    i32,
    maximum,
    minimum,
    multiply,
    select,
)
from numbafp4.arithmetic.recipes.base import Matrix, Recipe
from numbafp4.device.specialise import device
from numbafp4.formats import E8M0

_LIFT = np.float32(2.0**64)


class MxFloor(Recipe):
    """Every MX recipe adds its `carry` to the largest magnitude's bits, and takes the sum's exponent."""

    carry: Any = 0

    @device
    def rule(self, amax_bits: Int, matrix: Matrix) -> Int:
        emax, rebias = self.format.element.emax, 127 - self.scale.bias
        exponent = i32(amax_bits + self.carry) >> 23
        if emax > 0 and self.scale == E8M0:  # no scale is too large, and subnormal blocks get the least
            return maximum(exponent - emax, 0)
        lifted = (i32(bits_of(multiply(float_of(amax_bits), _LIFT)) + self.carry) >> 23) - 64
        exponent = select(amax_bits <= MANTISSA, lifted, exponent)
        return minimum(maximum(exponent - emax - rebias, 0), self.scale.max_code)

    @device
    def factor(self, scale: Int, matrix: Matrix) -> Float:
        return power_of_two(i32(127 + self.scale.bias - scale))


class MxCeil(MxFloor):
    carry = MANTISSA


class MxRceil(MxFloor):
    @property
    def carry(self) -> int:
        return MANTISSA - (int(bits_of(self.top)) & MANTISSA)


class MxEven(MxFloor):
    @property
    def carry(self) -> int:
        return 1 << 23 - self.format.element.precision
