"""Checking the options that say how an array is quantised."""

from typing import Any, NamedTuple

import numpy as np

from numbafp4.blocking import Blocking, axis_last, check_axis, check_block, check_flag
from numbafp4.formats import BlockFormat, block_format
from numbafp4.ops.checks import numbers
from numbafp4.ops.randomness import check_rounding
from numbafp4.rounding import Method, Rounding


class Arrays(NamedTuple):
    """The arrays of a call besides `x`: operands while it is checked, and views while it runs."""

    random_bits: Any = None
    amax: Any = None
    skip: Any = None


class Options(NamedTuple):
    format: Any
    axis: Any = -1
    recipe: Any = None
    block: Any = None
    hadamard: Any = False
    rounding: Any = "nearest"
    has_seed: bool = False
    offset: Any = 0


class Quantizer:
    """What is the same in every call of a plan."""

    def __init__(self, x: Any, arrays: Arrays, options: Options) -> None:
        format, shape = block_format(options.format), numbers(x, "x").view.shape
        if not shape:
            raise ValueError("x is a scalar, but quantize needs an axis to form blocks along")
        self.axis, self._recipe = check_axis(options.axis, len(shape)), _check_recipe(options.recipe, format)
        stored = tuple(shape[i] for i in axis_last(self.axis, len(shape)))
        block, hadamard = check_block(options.block, format), check_flag(options.hadamard, "hadamard")
        self.blocking, self._mode = Blocking(format, stored, block, hadamard), options.rounding
        self._offset, self.draws = check_rounding(
            options.rounding, options.has_seed, options.offset, arrays.random_bits, stored
        )
        if arrays.amax is not None:
            _check_amax(arrays.amax, self.blocking)

    def method(self, arrays: Arrays, seed: int) -> Method:
        """Return the choices for one call. Values on the host are checked."""
        amax = _checked_values(arrays.amax) if isinstance(arrays.amax, np.ndarray) else arrays.amax
        return Method(
            self._recipe, Rounding(self._mode, seed, self._offset, arrays.random_bits, arrays.skip), amax
        )


def _check_recipe(recipe: Any, format: BlockFormat) -> str:
    if recipe is None:
        return format.recipes[0]
    if not isinstance(recipe, str) or recipe not in format.recipes:
        raise ValueError(
            f"{format.name} has no recipe {recipe!r}; it has {', '.join(map(repr, format.recipes))}"
        )
    return recipe


def _check_amax(amax: Any, blocking: Blocking) -> None:
    if not blocking.format.has_global_scale:
        raise ValueError(f"amax is for the NVFP4 formats alone, not for {blocking.format.name}")
    limit, matrices = numbers(amax, "amax"), blocking.shape[:-2]
    shape = limit.view.shape
    fits = len(shape) <= len(matrices) and all(
        a in (1, b) for a, b in zip(shape[::-1], matrices[::-1], strict=False)
    )
    if not fits and limit.view.size != 1:
        raise ValueError(
            f"amax has shape {shape}, which does not broadcast to one for each matrix, {matrices}"
        )


def _checked_values(amax: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = amax.astype(np.float32).reshape(() if amax.size == 1 else amax.shape)
        if not (usable := np.isfinite(values) & (values >= 0)).all():
            raise ValueError(
                f"amax holds {values[~usable][0]}, but it must be finite in float32 and not negative"
            )
    return values
