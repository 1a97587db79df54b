"""Modular products: 16-bit limbs multiplied in float64, and everything else in Python's integers."""

from typing import Any

import numpy as np

# Products of limbs are below 2**32, so a float64 adds this many exactly.
_TERMS = 1 << 21


def modmatmul(a: Any, b: Any, modulus: int) -> np.ndarray:
    """Multiply with the shapes of `numpy.matmul`, into uint64."""
    left, right = _limbs(a, modulus), _limbs(b, modulus)
    total = np.asarray(left[0] @ right[0] * 0).astype(np.int64).astype(object)
    for start in range(0, left[0].shape[-1], _TERMS):
        terms = slice(start, start + _TERMS)
        for i, x in enumerate(left):
            for j, y in enumerate(right):
                part = x[..., terms] @ (y[terms] if y.ndim == 1 else y[..., terms, :])
                total = total + np.asarray(part).astype(np.int64).astype(object) * 2 ** (16 * (i + j))
    return np.array(total % modulus, np.uint64)


def _limbs(x: Any, modulus: int) -> list[np.ndarray]:
    reduced = (np.asarray(x).astype(object) % modulus).astype(np.uint64)
    return [(reduced >> shift & 0xFFFF).astype(np.float64) for shift in range(0, modulus.bit_length(), 16)]
