"""Checking the arguments that choose a rounding and its random bits."""

import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import RANDOM_BITS
from numbafp4.blocking import check_flag, check_integer
from numbafp4.formats import ElementFormat
from numbafp4.rounding import Rounding
from numbafp4.runtime.site import Operand, Site

_POSITION_LIMIT = 1 << 62


@dataclass(frozen=True)
class RoundingRequest:
    mode: str
    seed: int | None
    offset: int
    bits: Operand | None

    @property
    def operands(self) -> list[Operand]:
        return [self.bits] if self.bits else []

    def at(self, site: Site) -> Rounding:
        if not RANDOM_BITS[self.mode]:
            return Rounding(self.mode)
        if self.bits:
            return Rounding(self.mode, bits=site.fetch(self.bits.view))
        if self.seed is None and site.on_gpu and site.queue.is_capturing():
            raise ValueError(
                "seed=None cannot be captured in a CUDA graph, since every replay would round alike: "
                "pass a seed, or random_bits that you refill"
            )
        seed = secrets.randbits(64) if self.seed is None else self.seed
        return Rounding(self.mode, seed - (seed >> 63 << 64), self.offset)


def check_rounding(
    mode: Any, seed: Any, offset: Any, random_bits: Any, shape: tuple[int, ...]
) -> RoundingRequest:
    """`shape` is that of the codes."""
    _check_mode(mode)
    if seed is not None and not 0 <= (seed := check_integer(seed, "seed")) < 1 << 64:
        raise ValueError(f"seed is {seed}, but it must be from 0 to 2**64 - 1")
    if not 0 <= (offset := check_integer(offset, "offset")) < _POSITION_LIMIT:
        raise ValueError(f"offset is {offset}, but it must be from 0 to 2**62 - 1")
    given = [name for name, used in (("seed", seed is not None), ("offset", offset)) if used]
    if not RANDOM_BITS[mode] and (given or random_bits is not None):
        name = given[0] if given else "random_bits"
        raise ValueError(f"{name} needs rounding='stochastic' or 'stochastic_fast', but rounding is {mode!r}")
    if random_bits is None:
        return RoundingRequest(mode, seed, offset, None)
    if given:
        raise ValueError(f"random_bits replaces the generator, so {given[0]} cannot be given with it")
    bits, dtype = Operand(random_bits, "random_bits"), np.dtype(f"u{RANDOM_BITS[mode] // 8}")
    if bits.view.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"random_bits has dtype {bits.view.dtype}, but rounding={mode!r} takes {dtype}")
    if bits.view.shape != shape:
        raise ValueError(
            f"random_bits has shape {bits.view.shape}, but it must be that of the codes, {shape}"
        )
    return RoundingRequest(mode, None, 0, bits)


def check_element_rounding(element: ElementFormat, mode: Any, saturate: Any) -> bool:
    """Returns `saturate`."""
    _check_mode(mode)
    if not element.signed and mode != "nearest":
        raise ValueError(f"{element.name} takes only rounding='nearest', not {mode!r}")
    if not check_flag(saturate, "saturate") and RANDOM_BITS[mode]:
        raise ValueError(f"rounding={mode!r} needs saturate=True")
    return bool(saturate)


def _check_mode(mode: Any) -> None:
    if not isinstance(mode, str) or mode not in RANDOM_BITS:
        raise ValueError(f"rounding must be one of {', '.join(map(repr, RANDOM_BITS))}, not {mode!r}")
