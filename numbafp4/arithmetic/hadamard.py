"""The randomised 16-point Hadamard transform, with TransformerEngine's signs, on tuples of float32."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import saturated
from numbafp4.arithmetic.primitives import Float, add, multiply, subtract
from numbafp4.device.specialise import device, inline, unrolled

SIGNS = tuple(np.float32(-1 if 0xD7E8 >> i & 1 else 1) for i in range(16))
_QUARTER = np.float32(0.25)


@inline
def _butterfly(a: Float, b: Float, saturate: bool) -> tuple[Float, Float]:
    total, difference = add(a, b), subtract(a, b)
    return (saturated(total, a, b), saturated(difference, a, b)) if saturate else (total, difference)


@inline
def _mixed(values: tuple, saturate: bool) -> tuple:
    for _ in unrolled(4):
        pairs = tuple(_butterfly(values[i], values[i + 1], saturate) for i in unrolled(0, 16, 2))
        # With the sums first, the next stage's pairs become neighbours, and four stages restore the order.
        values = tuple(pairs[i][half] for half in unrolled(2) for i in unrolled(8))
    return values


@inline
def rotate(values: tuple) -> tuple:
    return _mixed(tuple(multiply(values[i], SIGNS[i] * _QUARTER) for i in unrolled(16)), False)


@inline
def rotate_back(values: tuple, saturate: bool) -> tuple:
    """Undo `rotate`. With `saturate`, finite values stay finite."""
    mixed = _mixed(tuple(multiply(values[i], _QUARTER) for i in unrolled(16)), saturate)
    return tuple(multiply(mixed[i], SIGNS[i]) for i in unrolled(16))


@dataclass(frozen=True)
class Rotation:
    back: bool

    @device
    def in_place(self, items: Any, start: int) -> None:
        values = tuple(items[start + i] for i in unrolled(16))
        rotated = rotate_back(values, True) if self.back else rotate(values)
        for i in unrolled(16):
            items[start + i] = rotated[i]
