"""Checked choices of rounding and of scales, as the backends take them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numbafp4.arithmetic.elements import RANDOM_BITS
from numbafp4.arithmetic.recipes import Recipe, recipe_for
from numbafp4.formats import BlockFormat

SKIP_SHIFT = 4


@dataclass(frozen=True)
class Rounding:
    """A stochastic mode draws from Philox with `seed`, from element `offset` on, unless `bits` are given."""

    mode: str = "nearest"
    seed: int = 0  # its 64 bits, read as signed
    offset: int = 0
    bits: Any = None  # a view in the shape of the codes, where the work runs
    # A view of one int64: the runs of 16 to add to `offset`. A CUDA graph reads it anew at each replay.
    skip: Any = None

    @property
    def width(self) -> int:
        """Random bits to an element."""
        return RANDOM_BITS[self.mode]


class Method(NamedTuple):
    """How the scales and the codes of blocks are chosen."""

    recipe: str
    rounding: Rounding = Rounding()
    amax: Any = None  # a view that broadcasts to one for each matrix
    # Whether rotated values are rounded to the input's dtype again, as TransformerEngine's are.
    narrows_rotation: bool = False
    is_global_scale: bool = False  # whether `amax` is that instead
    scales: Any = None  # the caller's own: a view of codes or of floats
    importance: Any = None  # a view that broadcasts to the values, with every axis and the block axis last

    def recipe_for(self, format: BlockFormat) -> Recipe:
        return recipe_for(format, self.recipe, self.is_global_scale)
