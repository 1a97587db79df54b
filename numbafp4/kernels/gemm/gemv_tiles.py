"""The GEMV's tiles. Each fits the 99 KB of shared memory that every listed GPU gives a block."""

from dataclasses import dataclass
from typing import Any

from numbafp4.runtime.queue import GPU

MOST_ROWS = 8  # the multiply's width
_SHORT_K_TILES = 16


@dataclass(frozen=True)
class GemvTile:
    """Covers a few warp fragments of 16 channels. Its warps share out K, and each has its own stages."""

    fragments: int
    warps: int
    stages: int


TILES = GemvTile(1, 8, 4), GemvTile(2, 8, 3), GemvTile(2, 4, 3), GemvTile(4, 4, 2)
_NARROW, _USUAL, _LIGHT, _WIDE = TILES
MIXING_TILE = GemvTile(1, 16, 2)


def candidates(parts: Any) -> list[GemvTile]:
    """The widest has no registers to spare for a second half of N, or for promotion."""
    tiles = TILES if parts.epilogue.halves == 1 and not parts.promotion else TILES[:-1]
    return [tile for tile in tiles if tile.fragments >= parts.epilogue.halves]


def choose_tile(parts: Any, fragments: int, k_tiles: int, gpu: GPU) -> GemvTile:
    """Give every multiprocessor a block if there are enough, and avoid a thin second wave."""
    each, tiles, is_short = fragments / gpu.multiprocessors, candidates(parts), k_tiles <= _SHORT_K_TILES
    if each <= 1 and _NARROW in tiles:
        return _NARROW
    if each > 8 and is_short and _WIDE in tiles:  # A narrower block would do little but find its expert.
        return _WIDE
    return _LIGHT if each > 4 and (each <= 8 or is_short) else _USUAL
