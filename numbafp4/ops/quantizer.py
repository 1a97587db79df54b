"""Checking the options that say how an array is quantised."""

import functools
import json
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import FLOAT_DTYPES
from numbafp4.blocking import Blocking, axis_last, check_axis, check_block
from numbafp4.formats import BlockFormat, block_format, from_stored
from numbafp4.formats.checks import check_flag
from numbafp4.ops.checks import numbers, operand_of
from numbafp4.ops.randomness import check_rounding
from numbafp4.parts import packed_element
from numbafp4.rounding import Method, Rounding

# One thread sums a block's errors, in float32.
_LARGEST_SEARCH = 1 << 16


class Arrays(NamedTuple):
    """The arrays of a call besides `x`: operands while it is checked, and views while it runs."""

    random_bits: Any = None
    amax: Any = None
    importance: Any = None
    scales: Any = None
    global_scale: Any = None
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


@functools.lru_cache(maxsize=1024)
def read_options(text: str) -> Any:
    """Parse options from JSON, with formats as `to_stored` gives them. The result must not be changed."""
    return json.loads(
        text, object_hook=lambda own: own | {"format": from_stored(own["format"])} if "format" in own else own
    )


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
        self._check_own_scales(arrays)
        if (
            self._recipe == "search"
            and self.blocking.block_rows * self.blocking.block_columns > _LARGEST_SEARCH
        ):
            raise ValueError(
                f"recipe='search' needs a block of at most {_LARGEST_SEARCH} values, such as 'row'"
            )
        if arrays.importance is not None:
            self._check_importance(numbers(arrays.importance, "importance").view.shape, shape, arrays)

    def _check_own_scales(self, arrays: Arrays) -> None:
        format = self.blocking.format
        for name in ("amax", "global_scale"):
            if getattr(arrays, name) is not None:
                _check_one_for_each_matrix(getattr(arrays, name), name, self.blocking)
        if arrays.amax is not None and arrays.global_scale is not None:
            raise ValueError("global_scale takes the place of amax, so only one can be given")
        if arrays.scales is None:
            return
        if format.has_global_scale and arrays.global_scale is None:
            raise ValueError(f"{format.name}'s scales are relative to a global_scale, so give that too")
        view = operand_of(arrays.scales, "scales").view
        is_code = format.scale and (view.dtype == np.uint8 or packed_element(view.dtype) == format.scale)
        if not is_code and view.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"scales has dtype {view.dtype}, but it must hold floats, or codes like {format.name}'s"
            )
        if view.shape != self.blocking.scales_shape:
            raise ValueError(
                f"scales has shape {view.shape}, but these blocks need {self.blocking.scales_shape}"
            )

    def _check_importance(self, own: tuple[int, ...], shape: tuple[int, ...], arrays: Arrays) -> None:
        if self._recipe != "search" or arrays.scales is not None:
            raise ValueError(
                "importance guides the choice of scales, so it needs recipe='search' and no scales"
            )
        if self.blocking.hadamard:
            raise ValueError("importance cannot be given with hadamard=True, which mixes the values' errors")
        if not _broadcasts(own, shape if len(own) > 1 else self.blocking.shape):
            raise ValueError(
                f"importance has shape {own}, but it must be ({self.blocking.columns},), "
                f"or broadcast to {shape}"
            )

    def method(self, arrays: Arrays, seed: int) -> Method:
        """Return the choices for one call. Values on the host are checked."""
        is_global_scale, importance = arrays.global_scale is not None, arrays.importance
        amax = _checked(*(arrays.global_scale, "global_scale") if is_global_scale else (arrays.amax, "amax"))
        if isinstance(amax, np.ndarray) and amax.size == 1:
            amax = amax.reshape(())
        if isinstance(scales := arrays.scales, np.ndarray):
            is_code = scales.itemsize == 1
            values = decoder(self.blocking.format.scale)(scales.view(np.uint8)) if is_code else scales
            if (np.signbit(values) & ~np.isnan(values)).any():
                raise ValueError("scales holds a negative one")
        if importance is not None:
            ndim, is_along_blocks = len(self.blocking.shape), importance.ndim == 1
            importance = _checked(importance, "importance")[(None,) * (ndim - importance.ndim)]
            importance = importance if is_along_blocks else importance.transpose(axis_last(self.axis, ndim))
        rounding = Rounding(self._mode, seed, self._offset, arrays.random_bits, arrays.skip)
        return Method(self._recipe, rounding, amax, False, is_global_scale, scales, importance)


def _check_recipe(recipe: Any, format: BlockFormat) -> str:
    if recipe is None:
        return format.recipes[0]
    if not isinstance(recipe, str) or recipe not in format.recipes:
        raise ValueError(
            f"{format.name} has no recipe {recipe!r}; it has {', '.join(map(repr, format.recipes))}"
        )
    return recipe


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def _check_one_for_each_matrix(array: Any, name: str, blocking: Blocking) -> None:
    if not blocking.format.has_global_scale:
        raise ValueError(f"{name} is for the NVFP4 formats alone, not for {blocking.format.name}")
    view, matrices = numbers(array, name).view, blocking.shape[:-2]
    if not _broadcasts(view.shape, matrices) and view.size != 1:
        raise ValueError(
            f"{name} has shape {view.shape}, which does not broadcast to one for each matrix, {matrices}"
        )


def _checked(view: Any, name: str) -> Any:
    if not isinstance(view, np.ndarray):
        return view
    with np.errstate(all="ignore"):
        values, is_divisor = view.astype(np.float32), name == "global_scale"
        if not (usable := np.isfinite(values) & (values > 0 if is_divisor else values >= 0)).all():
            sign = "positive" if is_divisor else "not negative"
            raise ValueError(
                f"{name} holds {values[~usable][0]}, but it must be finite in float32 and {sign}"
            )
    return values
