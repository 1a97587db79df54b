"""Element formats as tables of values, and rounding as a search in them.

A format is a name, or any record with the fields of numbafp4's ElementFormat.
"""

import functools
from typing import Any, NamedTuple

import numpy as np


class Element(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: tuple[float, ...] = ()  # the last magnitudes
    kind: str = "sign"  # or "fnuz", "integer" for two's complement, or "unsigned"


_NAN, _INF = float("nan"), float("inf")
_DEFINITIONS = {
    "e4m3": Element(4, 3, 7, (_NAN,)),
    "e5m2": Element(5, 2, 15, (_INF, *[_NAN] * 3)),
    "e3m4": Element(3, 4, 3, (_NAN,)),
    "e3m2": Element(3, 2, 3),
    "e2m3": Element(2, 3, 1),
    "e2m1": Element(2, 1, 1),
    "e0m3": Element(0, 3, -2),
    "e8m0": Element(8, 0, 127, (_NAN,), "unsigned"),
    "ocp_int8": Element(0, 7, 0, kind="integer"),
    "e4m3fnuz": Element(4, 3, 8, kind="fnuz"),
    "e4m3b11fnuz": Element(4, 3, 11, kind="fnuz"),
    "e5m2fnuz": Element(5, 2, 16, kind="fnuz"),
    "float8_e4m3": Element(4, 3, 7, (_INF, *[_NAN] * 7)),
    "float8_e3m4": Element(3, 4, 3, (_INF, *[_NAN] * 15)),
}


def definition(format: Any) -> Element:
    if isinstance(format, str):
        return _DEFINITIONS[format]
    width = format.bits - format.signed
    specials = (_INF,) * format.has_infinity + (_NAN,) * (
        2**width - 1 - format.max_code - format.has_infinity
    )
    kinds = {"unsigned": not format.signed, "fnuz": format.unsigned_zero, "integer": format.twos_complement}
    kind = next((kind for kind, applies in kinds.items() if applies), "sign")
    return Element(width - format.mantissa_bits, format.mantissa_bits, format.bias, specials, kind)


def has_no_zero(format: Any) -> bool:
    return definition(format).kind == "unsigned" and definition(format).mantissa_bits == 0


def grid(format: Any) -> np.ndarray:
    """Return the magnitude that each code would have if none were special, and the one after the last."""
    exponent_bits, mantissa_bits, bias, _, _ = definition(format)
    exponent, mantissa = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits) + 1), 2**mantissa_bits)
    if has_no_zero(format):
        return 2.0 ** (exponent - bias)
    return (mantissa / 2**mantissa_bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)


@functools.cache
def values(format: Any) -> np.ndarray:
    """Return every code's value, as float64."""
    element, steps = definition(format), grid(format)
    magnitudes = np.append(steps[: -1 - len(element.specials)], element.specials)
    negative: dict[str, Any] = {
        "sign": -magnitudes,
        "fnuz": np.append(np.nan, -magnitudes[1:]),
        "integer": -steps[:0:-1],
        "unsigned": [],
    }
    return np.append(magnitudes, negative[element.kind])


def bits(format: Any) -> int:
    return (len(values(format)) - 1).bit_length()


def top_code(format: Any) -> int:
    """Return that of the largest finite value."""
    return len(grid(format)) - 2 - len(definition(format).specials)


def largest(format: Any) -> float:
    return float(values(format)[top_code(format)])


def decode(codes: Any, format: Any) -> np.ndarray:
    return values(format)[np.asarray(codes)].astype(np.float32)


def encode(
    x: Any, format: Any, *, rounding: str = "nearest", saturate: bool = True, random_bits: Any = None
) -> np.ndarray:
    """`x` must be exact in float64. The stochastic modes need `random_bits`."""
    with np.errstate(invalid="ignore"):
        x = np.asarray(x).astype(np.float64)
    kind, ladder, top = definition(format).kind, grid(format), top_code(format)
    sign, has_nan = len(ladder) - 1, np.isnan(values(format)).any()
    # Without saturation a value may round to the step after the largest, which is the first special.
    may_overflow = has_nan and not saturate
    reach = top + ((may_overflow and rounding == "nearest") | ((kind == "integer") & np.signbit(x)))
    magnitude = np.clip(np.where(np.isnan(x), 0, np.abs(x)), ladder[0], ladder[reach])
    below = np.minimum(np.searchsorted(ladder, magnitude, side="right") - 1, reach - 1)
    fraction = (magnitude - ladder[below]) / (ladder[below + 1] - ladder[below])
    code = below + (
        fraction >= 0.5 if has_no_zero(format) else _rounds_up(fraction, below, rounding, random_bits)
    )
    if may_overflow:
        code = np.where(np.isinf(x), top + 1, code)
    nan = sign if kind == "fnuz" else sign - 1
    signed = {
        "sign": code + sign * np.signbit(x),
        "fnuz": code + sign * (np.signbit(x) & (code % sign > 0)),
        "integer": np.where(x < 0, -code, code) % (2 * sign),
        "unsigned": np.where(x < 0, nan if has_nan else 0, code),
    }
    return np.where(np.isnan(x), nan, signed[kind]).astype(np.uint8)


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
