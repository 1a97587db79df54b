"""Choosing a tile by a model of its time, from shapes alone: the host never sees the counts."""

import functools
import math

from numbafp4.kernels.hopper.tile import TILES, X_ROW_BYTES, HopperTile
from numbafp4.kernels.slabs import SLAB_BYTES, slabs_of, strips_of

# Cycles, fitted to an H100. A warpgroup's slab has a latency, and takes issue slots from its neighbours.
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

# Routers are never even. These are experts' sizes as multiples of the mean, with their shares.
_SIZES = ((0.5, 0.3), (0.9, 0.4), (1.3, 0.2), (2.3, 0.1))


@functools.lru_cache(maxsize=4096)
def _fastest(rows: int, experts: int, n: int, k: int, multiprocessors: int) -> HopperTile:
    return min(TILES, key=lambda tile: cycles(tile, rows, experts, n, k, multiprocessors))


def choose_tile(rows: int, experts: int, n: int, k: int, multiprocessors: int) -> HopperTile:
    # Five significant bits of the rows decide, so that ever-changing batches still hit the cache.
    spare = max(rows.bit_length() - 5, 0)
    return _fastest(-(-rows >> spare) << spare, experts, n, k, multiprocessors)


def cycles(tile: HopperTile, rows: int, experts: int, n: int, k: int, multiprocessors: int) -> float:
    strips, slabs = strips_of(n), slabs_of(k)
    # A token's experts differ, so a few rows mean as many experts.
    busy = min(rows, 1.05 * experts * (1 - (1 - 1 / experts) ** rows), experts)
    sizes = (
        [(rows, 1.0)]
        if experts == 1
        else [(max(rows / busy * size, 1), busy * share) for size, share in _SIZES]
    )
    # Bands of each height: how many, and how many rows they have.
    bands = [
        (count * math.ceil(size / tile.tokens), size / math.ceil(size / tile.tokens)) for size, count in sizes
    ]
    total = sum(count for count, _ in bands)

    def tile_cycles(own_strips: int) -> float:
        mean = sum(count * _slab_cycles(tile, height, own_strips) for count, height in bands) / total
        return mean * slabs + _TILE + _TEAMWORK * (tile.teams - 1)

    waves, rest = divmod(round(total) * math.ceil(strips / tile.strips), multiprocessors)
    tail = min(math.ceil(1.05 * rest * tile.strips / multiprocessors), tile.strips)
    compute = waves * tile_cycles(tile.strips) + (tile_cycles(tail) if rest else 0)
    memory = (busy * strips * slabs * SLAB_BYTES + 2 * rows * (n + k)) / _MEMORY_RATE
    return (compute**4 + memory**4) ** 0.25  # the two overlap, though not perfectly


def _slab_cycles(tile: HopperTile, rows: float, strips: int) -> float:
    width = math.ceil(rows / tile.step) * tile.step
    overhead = _JUMP * (len(tile.widths) > 1) + _STAGE * tile.teams / tile.depth
    return max(
        (_LATENCY + _LATENCY_PER_TOKEN * width + 2 * overhead) / tile.teams,
        strips * math.hypot(_ISSUE + overhead, _TENSOR_PER_TOKEN * width),
        (strips * SLAB_BYTES + math.ceil(rows / tile.box) * tile.box * X_ROW_BYTES) / _COPY_RATE,
    )
