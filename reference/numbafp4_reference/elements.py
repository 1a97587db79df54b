"""Element formats as tables of values, and rounding as a search in them."""

import functools
from typing import Any

import numpy as np


def _grid(exponent_bits: int, mantissa_bits: int, bias: int) -> list[float]:
    return [
        (mantissa / 2**mantissa_bits + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(2**mantissa_bits)
    ]


# The magnitude that each code would have if none were special, and the special ones that end the list.
_DEFINITIONS: dict[str, tuple[list[float], list[float]]] = {
    "e4m3": (_grid(4, 3, 7), [np.nan]),
    "e5m2": (_grid(5, 2, 15), [np.inf, np.nan, np.nan, np.nan]),
    "e3m4": (_grid(3, 4, 3), [np.nan]),
    "e3m2": (_grid(3, 2, 3), []),
    "e2m3": (_grid(2, 3, 1), []),
    "e2m1": (_grid(2, 1, 1), []),
    "e0m3": ([0, 1, 2, 3, 4, 5, 6, 7], []),
}


@functools.cache
def values(format: str) -> np.ndarray:
    """Return every code's value, as float64."""
    if format == "e8m0":
        return np.array([2.0**exponent for exponent in range(-127, 128)] + [np.nan])
    grid, specials = _DEFINITIONS[format]
    magnitudes = np.array(grid[: len(grid) - len(specials)] + specials, np.float64)
    return np.concatenate([magnitudes, -magnitudes])


def bits(format: str) -> int:
    return (len(values(format)) - 1).bit_length()


def largest(format: str) -> float:
    return float(values(format)[np.isfinite(values(format))].max())


def decode(codes: Any, format: str) -> np.ndarray:
    return values(format)[np.asarray(codes)].astype(np.float32)


def encode(
    x: Any, format: str, *, rounding: str = "nearest", saturate: bool = True, random_bits: Any = None
) -> np.ndarray:
    """`x` must be exact in float64. The stochastic modes need `random_bits`."""
    with np.errstate(invalid="ignore"):
        x = np.asarray(x).astype(np.float64)
    if format == "e8m0":
        return _encode_power_of_two(x, saturate)
    grid, specials = _DEFINITIONS[format]
    top = len(grid) - len(specials) - 1
    # Without saturation a value may round to the step after the largest, which is the first special.
    may_overflow = bool(specials) and not saturate
    ladder = np.array(grid[: top + 1 + (may_overflow and rounding == "nearest")], np.float64)
    magnitude = np.minimum(np.where(np.isnan(x), 0, np.abs(x)), ladder[-1])
    below = np.minimum(np.searchsorted(ladder, magnitude, side="right") - 1, len(ladder) - 2)
    fraction = (magnitude - ladder[below]) / (ladder[below + 1] - ladder[below])
    code = below + _rounds_up(fraction, below, rounding, random_bits)
    if may_overflow:
        code = np.where(np.isinf(x), top + 1, code)
    signed = code + len(grid) * np.signbit(x)
    return np.where(np.isnan(x), 0x7F if specials else top, signed).astype(np.uint8)


def _rounds_up(fraction: np.ndarray, below: np.ndarray, rounding: str, random_bits: Any) -> np.ndarray:
    if rounding == "nearest":
        return (fraction > 0.5) | ((fraction == 0.5) & (below % 2 == 1))
    if rounding == "toward_zero":
        return fraction == 1
    if rounding == "stochastic":
        return np.rint(fraction * 2**16) + random_bits >= 2**16
    if rounding == "stochastic_fast":
        return np.floor(fraction * 2**8) + random_bits >= 2**8
    raise ValueError(f"unknown rounding {rounding!r}")


def _encode_power_of_two(x: np.ndarray, saturate: bool) -> np.ndarray:
    midpoints = 1.5 * values("e8m0")[:-1]
    code = np.minimum(np.searchsorted(midpoints, x, side="right"), 0xFE if saturate else 0xFF)
    return np.where(np.isnan(x) | (x < 0), 0xFF, code).astype(np.uint8)
