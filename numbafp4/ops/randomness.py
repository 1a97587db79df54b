"""Checking the arguments that choose a rounding and its random bits."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import RANDOM_BITS
from numbafp4.formats import ElementFormat
from numbafp4.formats.checks import check_flag, check_integer
from numbafp4.ops.checks import operand_of

_POSITION_LIMIT = 1 << 62


def check_seed(seed: Any) -> int | None:
    """Check the one option that may change between the calls of a plan."""
    if seed is not None and not 0 <= (seed := check_integer(seed, "seed")) < 1 << 64:
        raise ValueError(f"seed is {seed}, but it must be from 0 to 2**64 - 1")
    return seed


def check_rounding(
    mode: Any, has_seed: bool, offset: Any, random_bits: Any, shape: tuple[int, ...]
) -> tuple[int, bool]:
    """Return the offset, and whether the generator is used. `shape` is that of the codes."""
    _check_mode(mode)
    if not 0 <= (offset := check_integer(offset, "offset")) < _POSITION_LIMIT:
        raise ValueError(f"offset is {offset}, but it must be from 0 to 2**62 - 1")
    given = [name for name, used in (("seed", has_seed), ("offset", offset)) if used]
    if not RANDOM_BITS[mode] and (given or random_bits is not None):
        name = given[0] if given else "random_bits"
        raise ValueError(f"{name} needs rounding='stochastic' or 'stochastic_fast', but rounding is {mode!r}")
    if random_bits is None:
        return offset, bool(RANDOM_BITS[mode])
    if given:
        raise ValueError(f"random_bits replaces the generator, so {given[0]} cannot be given with it")
    bits, dtype = operand_of(random_bits, "random_bits").view, np.dtype(f"u{RANDOM_BITS[mode] // 8}")
    if bits.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"random_bits has dtype {bits.dtype}, but rounding={mode!r} takes {dtype}")
    if bits.shape != shape:
        raise ValueError(f"random_bits has shape {bits.shape}, but it must be that of the codes, {shape}")
    return 0, False


def check_element_rounding(element: ElementFormat, mode: Any, saturate: Any) -> bool:
    """Check both options, and return `saturate`."""
    _check_mode(mode)
    if element.is_exponent and mode != "nearest":
        raise ValueError(f"{element.name} takes only rounding='nearest', not {mode!r}")
    if not check_flag(saturate, "saturate") and RANDOM_BITS[mode]:
        raise ValueError(f"rounding={mode!r} needs saturate=True")
    return bool(saturate)


def _check_mode(mode: Any) -> None:
    if not isinstance(mode, str) or mode not in RANDOM_BITS:
        raise ValueError(f"rounding must be one of {', '.join(map(repr, RANDOM_BITS))}, not {mode!r}")
