"""Stacking, joining, splitting and reordering quantised weights by their rows, with no rounding."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from numbafp4.blocking import Blocking, as_bands
from numbafp4.formats import Block
from numbafp4.quantized import QuantizedArray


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
            not keeps_blocks
            or (lines != lines[..., ::height].repeat(height, -1)[..., : rows.shape[-1]]).any()
        ):
            block: Block = "row" if first.blocks_across == 1 else first.block_columns
            self.blocking, height = dataclasses.replace(self.blocking, block=block), 1
        self._lines, self._global_scale = lines[..., ::height], None
        if first.format.has_global_scale:
            each_row = np.concatenate([np.repeat(q.global_scale, q._blocking.band_rows) for q in sources])
            self._global_scale = as_bands(each_row[rows])
            bands = self._global_scale.size // self.blocking.matrices
            self.blocking = dataclasses.replace(self.blocking, bands=bands)

    def take(self, sources: Sequence[QuantizedArray]) -> QuantizedArray:
        data, scales = (
            np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
            for parts in ([q.data for q in sources], [q.scales for q in sources])
        )
        make = QuantizedArray._maker(self.blocking, self._rows.ndim)
        return make(data[self._rows], scales[self._lines], self._global_scale)


def _lines(blocking: Blocking) -> np.ndarray:
    """Return the row of scales that each row of codes has."""
    within = np.arange(blocking.rows) // blocking.rows_per_scale
    return (np.arange(blocking.matrices)[:, None] * blocking.scale_rows + within).ravel()


def transposed(q: QuantizedArray) -> QuantizedArray:
    """Return a view of an `fp8` array with its last two axes swapped. Its blocks have no direction."""
    old = q._blocking
    block = q.block if q.block == "tensor" else (old.block_columns, old.block_rows)
    return QuantizedArray(q.format, q.data.mT, q.scales.mT, block=block)
