"""Choosing a tile by a model of its time, from shapes alone: the host never sees the counts."""

import functools
import math
import statistics

from numbafp4.kernels.gemm.layout import K_TILE_BYTES
from numbafp4.kernels.hopper.tile import PROMOTING_TILES, TILES, HopperTile, fitted
from numbafp4.kernels.tensor.schedule import Bands, busy_experts, expected_bands
from numbafp4.kernels.tensor.variant import Variant

# Cycles, fitted to an H100. A warpgroup's line has a latency, and takes issue slots from its neighbours.
_LATENCY = 297
_LATENCY_PER_TOKEN = 1.3
_ISSUE = 115
_TENSOR_PER_TOKEN = 2.02
_JUMP = 12
_STAGE = 21
_TILE = 1300
_TEAMWORK = 75
# Bytes a cycle: into one multiprocessor, and from memory to all of them.
_COPY_RATE = 48
_MEMORY_RATE = 1870


@functools.lru_cache(maxsize=4096)
def choose_tile(
    variant: Variant, rows: int, experts: int, strips: int, lines: int, multiprocessors: int
) -> HopperTile:
    tiles = filter(None, (fitted(tile, variant) for tile in TILES + PROMOTING_TILES * variant.promotes))
    return min(tiles, key=lambda tile: cycles(tile, variant, rows, experts, strips, lines, multiprocessors))


def cycles(
    tile: HopperTile, variant: Variant, rows: int, experts: int, strips: int, lines: int, multiprocessors: int
) -> float:
    """The mean for an even router and an uneven one."""
    weights = busy_experts(rows, experts) * strips * lines * tile.line_bytes
    memory = (weights + rows * K_TILE_BYTES * (strips + lines)) / _MEMORY_RATE
    guesses = (expected_bands(rows, experts, tile.tokens, is_even) for is_even in (False, True))
    compute = (_compute_cycles(tile, variant, bands, strips, lines, multiprocessors) for bands in guesses)
    return statistics.fmean((each**4 + memory**4) ** 0.25 for each in compute)  # they overlap, imperfectly


def _compute_cycles(
    tile: HopperTile, variant: Variant, bands: Bands, strips: int, lines: int, multiprocessors: int
) -> float:
    total = sum(count for count, _ in bands)

    def tile_cycles(own_strips: int) -> float:
        mean = sum(count * _line_cycles(tile, variant, height, own_strips) for count, height in bands) / total
        return mean * lines + _TILE + _TEAMWORK * (tile.teams - 1)

    waves, rest = divmod(round(total) * math.ceil(strips / tile.strips), multiprocessors)
    tail = min(math.ceil(1.05 * rest * tile.strips / multiprocessors), tile.strips)
    return waves * tile_cycles(tile.strips) + (tile_cycles(tail) if rest else 0)


def _line_cycles(tile: HopperTile, variant: Variant, rows: float, strips: int) -> float:
    width = math.ceil(rows / tile.step) * tile.step
    overhead = _JUMP * (len(tile.widths) > 1) + _STAGE * tile.teams / tile.depth
    # Every sum is promoted, whatever the width.
    promotion = tile.tokens / 2 * (variant.promotes + variant.promotes_by_token - variant.joins_factors)
    x_bytes = math.ceil(rows / tile.box) * tile.box * K_TILE_BYTES / tile.blocks
    return max(
        (_LATENCY + _LATENCY_PER_TOKEN * width + 2 * overhead + promotion) / tile.teams,
        strips * math.hypot(_ISSUE + overhead + promotion, _TENSOR_PER_TOKEN * width),
        (strips * tile.line_bytes + x_bytes) / _COPY_RATE,
    )
