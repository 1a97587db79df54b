"""The randomised 16-point Hadamard transform, with TransformerEngine's signs."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import saturated
from numbafp4.arithmetic.primitives import Float, add, multiply
from numbafp4.compat import inline

_SIGNS = 0xD7E8
_QUARTER, _MINUS_ONE = np.float32(0.25), np.float32(-1)


@inline
def _signed(value: Float, index: int) -> Float:
    return multiply(value, _MINUS_ONE) if _SIGNS >> index & 1 else value


@inline
def _butterflies(values: Any, start: int, saturate: bool) -> None:
    for level in range(4):
        for pair in range(8):
            low = start + (pair >> level << level + 1) + (pair & (1 << level) - 1)
            high = low + (1 << level)
            a, b = values[low], values[high]
            total, difference = add(a, b), add(a, multiply(b, _MINUS_ONE))
            values[low] = saturated(total, a, b) if saturate else total
            values[high] = saturated(difference, a, b) if saturate else difference


@inline
def rotate(values: Any, start: int) -> None:
    """Transform `values[start : start + 16]`, which are float32, in place."""
    for i in range(16):
        values[start + i] = multiply(values[start + i], _signed(_QUARTER, i))
    _butterflies(values, start, False)


@inline
def rotate_back(values: Any, start: int) -> None:
    """The inverse. Finite values stay finite."""
    for i in range(16):
        values[start + i] = multiply(values[start + i], _QUARTER)
    _butterflies(values, start, True)
    for i in range(16):
        values[start + i] = _signed(values[start + i], i)
