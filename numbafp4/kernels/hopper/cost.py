"""Choosing a tile by a model of its time, from shapes alone: the host never sees the counts."""

import functools
import math

from numbafp4.kernels.hopper.tile import PROMOTING_TILES, TILES, HopperTile, fitted
from numbafp4.kernels.tensor.schedule import busy_experts, expected_bands
from numbafp4.kernels.tensor.variant import LINE_BYTES, Variant

# Cycles, fitted to an H100. A warpgroup's line has a latency, and takes issue slots from its neighbours.
_LATENCY = 265
_LATENCY_PER_TOKEN = 2.0
_ISSUE = 75
_TENSOR_PER_TOKEN = 2.1
_JUMP = 15
_STAGE = 40
_TILE = 500
_TEAMWORK = 260
# Bytes a cycle: into one multiprocessor, and from memory to all of them.
_COPY_RATE = 47
_MEMORY_RATE = 1800


@functools.lru_cache(maxsize=4096)
def choose_tile(
    variant: Variant, rows: int, experts: int, strips: int, lines: int, multiprocessors: int
) -> HopperTile:
    tiles = filter(None, (fitted(tile, variant) for tile in TILES + PROMOTING_TILES * variant.promotes))
    return min(tiles, key=lambda tile: cycles(tile, variant, rows, experts, strips, lines, multiprocessors))


def cycles(
    tile: HopperTile, variant: Variant, rows: int, experts: int, strips: int, lines: int, multiprocessors: int
) -> float:
    bands = expected_bands(rows, experts, tile.tokens)
    total = sum(count for count, _ in bands)

    def tile_cycles(own_strips: int) -> float:
        mean = sum(count * _line_cycles(tile, variant, height, own_strips) for count, height in bands) / total
        return mean * lines + _TILE + _TEAMWORK * (tile.teams - 1)

    waves, rest = divmod(round(total) * math.ceil(strips / tile.strips), multiprocessors)
    tail = min(math.ceil(1.05 * rest * tile.strips / multiprocessors), tile.strips)
    compute = waves * tile_cycles(tile.strips) + (tile_cycles(tail) if rest else 0)
    weights = busy_experts(rows, experts) * strips * lines * tile.line_bytes
    memory = (weights + rows * LINE_BYTES * (strips + lines)) / _MEMORY_RATE
    return (compute**4 + memory**4) ** 0.25  # the two overlap, though not perfectly


def _line_cycles(tile: HopperTile, variant: Variant, rows: float, strips: int) -> float:
    width = math.ceil(rows / tile.step) * tile.step
    overhead = _JUMP * (len(tile.widths) > 1) + _STAGE * tile.teams / tile.depth
    # Every sum is promoted, whatever the width.
    promotion = tile.tokens / 2 * (variant.promotes + variant.promotes_by_token - variant.joins_factors)
    x_bytes = math.ceil(rows / tile.box) * tile.box * LINE_BYTES / tile.blocks
    return max(
        (_LATENCY + _LATENCY_PER_TOKEN * width + 2 * overhead + promotion) / tile.teams,
        strips * math.hypot(_ISSUE + overhead + promotion, _TENSOR_PER_TOKEN * width),
        (strips * tile.line_bytes + x_bytes) / _COPY_RATE,
    )
