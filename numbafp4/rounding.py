"""A checked choice of rounding, as the backends take it."""

from dataclasses import dataclass
from typing import Any

from numbafp4.arithmetic.elements import RANDOM_BITS


@dataclass(frozen=True)
class Rounding:
    """A stochastic mode draws from Philox with `seed`, from element `offset` on, unless `bits` are given."""

    mode: str = "nearest"
    seed: int = 0  # its 64 bits, read as signed
    offset: int = 0
    bits: Any = None  # a view in the shape of the codes, where the work runs

    @property
    def width(self) -> int:
        """Random bits to an element."""
        return RANDOM_BITS[self.mode]
