"""Stacking, joining, splitting and reordering quantised weights by their rows, with no rounding."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbafp4.blocking import Blocking, as_bands
from numbafp4.formats import Block
from numbafp4.parts import is_numba
from numbafp4.quantized import QuantizedArray
from numbafp4.runtime.context import Operand, from_host, to_host
from numbafp4.runtime.libraries import NUMPY


class Gathering:
    """Makes `[..., N, K]` of the sources' rows, which are numbered on from one source to the next.

    The sources are on the host, and their rows are those of their parts. Only their global scales are read
    until `take`, so outlines will do here.
    """

    def __init__(self, sources: Sequence[QuantizedArray], rows: np.ndarray) -> None:
        blockings = [source._blocking for source in sources]
        kinds = {(b.format, b.columns, b.block_columns, b.hadamard) for b in blockings}
        if len(kinds) > 1:
            raise ValueError(f"they differ in their formats or blocks, as {sources[0]} and {sources[-1]} may")
        self._rows, first = rows, blockings[0]
        starts = np.cumsum([0, *(b.matrices * b.scale_rows for b in blockings)])
        lines = np.concatenate([start + _lines(b) for start, b in zip(starts, blockings, strict=False)])[rows]
        self.blocking = Blocking(first.format, (*rows.shape, first.columns), first.block, first.hadamard)
        height = self.blocking.rows_per_scale
        keeps_blocks = len({b.block for b in blockings}) == 1 and (height > 1 or first.block_rows == 1)
        if (
            not (keeps_blocks and rows.size)
            or (lines != lines[..., ::height].repeat(height, -1)[..., : rows.shape[-1]]).any()
        ):
            block: Block = "row" if first.blocks_across == 1 else first.block_columns
            self.blocking, height = dataclasses.replace(self.blocking, block=block), 1
        self._lines, self._global_scale = lines[..., ::height], None
        if first.format.has_global_scale:
            each_row = np.concatenate(
                [np.repeat(q.global_scale, q._blocking.rows // q._blocking.bands) for q in sources]
            )
            self._global_scale = (
                as_bands(each_row[rows]) if rows.size else np.ones(rows.shape[:-1], np.float32)
            )
            bands = self._global_scale.size // self.blocking.matrices if rows.size else 1
            self.blocking = dataclasses.replace(self.blocking, bands=bands)

    def take(self, sources: Sequence[QuantizedArray]) -> QuantizedArray:
        data, scales = (
            np.concatenate([part.reshape(math.prod(part.shape[:-1]), part.shape[-1]) for part in parts])
            for parts in ([q.data for q in sources], [q.scales for q in sources])
        )
        make = QuantizedArray._maker(self.blocking, self._rows.ndim)
        return make(data[self._rows], scales[self._lines], self._global_scale)


def _lines(blocking: Blocking) -> np.ndarray:
    """Return the row of scales that each row of codes has."""
    within = np.arange(blocking.rows) // blocking.rows_per_scale
    return (np.arange(blocking.matrices)[:, None] * blocking.scale_rows + within).ravel()


def along_first_axis(q: QuantizedArray, picked: int | range) -> QuantizedArray:
    """Index an array whose block axis is last, and not first. Its parts are views where they can be."""
    shape = (len(picked), *q.shape[1:]) if isinstance(picked, range) else q.shape[1:]
    data, scales, *global_scale = q._operands("q")
    if q.ndim > 2:
        return q._with([_take(part, picked) for part in (data, scales, *global_scale)], shape)
    (block, scale_rows), outer = _sliced_block(q._blocking, picked), q.global_scale
    if q._blocking.bands > 1:
        each = to_host(global_scale[0]).repeat(q._blocking.band_rows)[np.atleast_1d(picked).astype(int)]
        outer = from_host(as_bands(each), data.device, data.library) if len(each) else 1.0
    return q._with([_take(data, picked), _take(scales, scale_rows), outer], shape, block)


def _sliced_block(blocking: Blocking, picked: int | range) -> tuple[Block, Any]:
    """Return the block of some rows of a matrix, and the rows of its scales that they need."""
    block, height = blocking.block, blocking.rows_per_scale
    if not isinstance(block, tuple) and block != "tensor":
        return block, picked
    if isinstance(picked, range) and picked.step == 1 and picked:
        ends_on_edge = picked.stop == blocking.rows or picked.stop % blocking.block_rows == 0
        if picked.start % blocking.block_rows == 0 and ends_on_edge:
            return block, range(picked.start // height, math.ceil(picked.stop / height))
    # The slice cuts blocks, so each row becomes blocks of its own.
    rows = (
        picked // height
        if isinstance(picked, int)
        else picked
        if height == 1
        else np.array(picked, int) // height
    )
    return (block[1] if isinstance(block, tuple) else "row"), rows


def _take(part: Operand, picked: int | range | np.ndarray) -> Any:
    """A view if every library can make it, and otherwise a copy by way of the host."""
    if isinstance(picked, range) and picked and (picked.step > 0 or part.library is NUMPY):
        key: Any = slice(picked.start, picked.stop if picked.stop >= 0 else None, picked.step)
    else:
        key = picked if isinstance(picked, int) else np.array(picked, int)
    gives_scalar = isinstance(key, int) and len(part.view.shape) == 1
    if isinstance(key, np.ndarray) or (is_numba(part) and (gives_scalar or not part.view.nbytes)):
        return from_host(np.asarray(to_host(part)[key]), part.device, part.library)
    return part.array[key, ...] if part.library is NUMPY else part.array[key]
