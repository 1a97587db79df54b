"""Adding up each block's error under each of a recipe's candidates.

A block's errors must be summed in order. So each lane takes a block, and the values are transposed first.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import reader
from numbafp4.arithmetic.primitives import add, multiply
from numbafp4.arithmetic.recipes import Recipe
from numbafp4.cpu.blocks import blocks_in, columns_of, line_of
from numbafp4.cpu.lanes import LANES, load, store
from numbafp4.cpu.loops import specialised
from numbafp4.device.specialise import device, inline

_DEPTH = 128


@inline
def _transpose(source: Any, place: Any, first_block: int, skip: int, depth: int, tile: Any) -> None:
    """Zeros stand for the values that a block lacks. They have no error."""
    for lane in range(LANES):
        start, end = columns_of(place, first_block + lane, len(source))
        count = max(min(depth, end - start - skip), 0)
        for i in range(count):
            tile[np.uint64(i * LANES + lane)] = source[np.uint64(start + skip + i)]
        for i in range(count, depth):
            tile[i * LANES + lane] = 0


@dataclass(frozen=True)
class Errors:
    recipe: Recipe
    dtype: np.dtype
    is_weighted: bool

    @device
    def summed(self, total: Any, tiles: tuple, depth: int, choice: tuple, matrix: Any) -> Any:
        for at in range(0, depth * LANES, LANES):
            error = self.recipe.error(reader(self.dtype)(load(tiles[0], at, LANES)), choice, matrix)
            total = add(total, multiply(error, load(tiles[1], at, LANES)) if self.is_weighted else error)
        return total

    @specialised
    def add(self, sources: tuple, place: Any, maxima: Any, amax: Any, errors: Any) -> None:
        """The `sources` are a piece's values and their weights."""
        (values, weights), (_, down, across) = sources, maxima.shape
        tiles = np.empty(_DEPTH * LANES, values.dtype), np.empty(_DEPTH * LANES, weights.dtype)
        blocks, width = blocks_in(place, values.shape[1]), min(place.width, values.shape[1])
        for row in range(len(values)):
            index, line = line_of(place, row)
            matrix, first = (
                self.recipe.matrix(amax[index]),
                (index * down + line) * across + place.first_block,
            )
            for block in range(0, blocks, LANES):
                largest = load(maxima, first + block, blocks - block)
                for skip in range(0, width, _DEPTH):
                    depth = min(_DEPTH, width - skip)
                    _transpose(values[row], place, block, skip, depth, tiles[0])
                    if self.is_weighted:
                        _transpose(weights[row], place, block, skip, depth, tiles[1])
                    for i in range(self.recipe.candidates):
                        at, choice = (
                            i * maxima.size + first + block,
                            self.recipe.candidate(i, largest, matrix),
                        )
                        total = self.summed(load(errors, at, blocks - block), tiles, depth, choice, matrix)
                        store(errors, at, blocks - block, total)
