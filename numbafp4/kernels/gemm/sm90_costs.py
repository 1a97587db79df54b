"""A model of the Hopper kernel's time, which chooses a tile and how many blocks share out its K."""

import functools
import math
import statistics
from typing import Any, NamedTuple

from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.kernels.gemm.guesses import MBlocks, busy_experts, expected_m_blocks
from numbafp4.kernels.gemm.layout import K_TILE_BYTES
from numbafp4.kernels.gemm.sm90_tiles import Sm90Tile, can_sum_in_turn, candidates

# Cycles, fitted to an H100. A warpgroup's k_tile has a latency, and takes issue slots from its neighbours.
_LATENCY, _LATENCY_PER_TOKEN, _ISSUE, _TENSOR_PER_TOKEN = 297, 1.3, 115, 2.02
_JUMP, _STAGE, _TILE, _SPLIT = 12, 21, 1300, 75
# Bytes a cycle: into one multiprocessor, and from memory to all of them.
_COPY_RATE, _MEMORY_RATE = 48, 1870


class Sizes(NamedTuple):
    rows: int
    experts: int
    n_blocks: int
    k_tiles: int
    multiprocessors: int


def whole_splits(k_tiles: int, splits: int) -> int:
    """Return as many ranges as those of `splits` that are not empty."""
    return ceil_div(k_tiles, ceil_div(k_tiles, splits))


def invariant_splits(parts: Any, sizes: Sizes) -> int:
    """Cut K by the weights' shape alone: enough for a few rows to fill the GPU."""
    if sizes.experts > 1 or not can_sum_in_turn(parts):
        return 1
    wanted = min(sizes.multiprocessors // ceil_div(sizes.n_blocks, 2), sizes.k_tiles // 8, 8)
    return whole_splits(sizes.k_tiles, max(wanted, 1))


@functools.lru_cache(maxsize=4096)
def choose_tile(parts: Any, sizes: Sizes, batch_invariant: bool) -> tuple[Sm90Tile, int]:
    """Return the tile and the splits with the least mean time under an even router and an uneven one."""
    rows, experts, n_blocks, k_tiles, blocks = sizes
    counts = (
        [invariant_splits(parts, sizes)]
        if batch_invariant
        else [s for s in range(1, 9) if whole_splits(k_tiles, s) == s]
    )
    choices = [
        (tile, splits)
        for tile in candidates(parts, batch_invariant)
        for splits in counts
        if tile.can_split(splits) or tile.is_serial
    ]

    def cycles(choice: tuple[Sm90Tile, int]) -> float:
        tile, splits = choice
        splits = 1 if tile.is_serial else splits
        weights = busy_experts(rows, experts) * n_blocks * k_tiles * tile.n_block_bytes
        memory = (weights + rows * K_TILE_BYTES * (n_blocks + k_tiles)) / _MEMORY_RATE
        guesses = (expected_m_blocks(rows, experts, tile.m, is_even) for is_even in (False, True))
        compute = (
            _compute_cycles(tile, parts, guess, n_blocks, k_tiles / splits, max(blocks // splits, 1))
            + 1500 * (splits > 1)
            for guess in guesses
        )
        return statistics.fmean((each**4 + memory**4) ** 0.25 for each in compute)

    return min(choices, key=cycles)


def _compute_cycles(
    tile: Sm90Tile, parts: Any, m_blocks: MBlocks, n_blocks: int, k_tiles: float, blocks: int
) -> float:
    total = sum(count for count, _ in m_blocks)

    def tile_cycles(width: int) -> float:
        mean = sum(count * _k_tile_cycles(tile, parts, rows, width) for count, rows in m_blocks) / total
        return mean * k_tiles + _TILE + _SPLIT * (tile.split_k - 1)

    waves, rest = divmod(round(total) * ceil_div(n_blocks, tile.n_blocks), blocks)
    tail = min(math.ceil(1.05 * rest * tile.n_blocks / blocks), tile.n_blocks)
    return waves * tile_cycles(tile.n_blocks) + (tile_cycles(tail) if rest else 0)


def _k_tile_cycles(tile: Sm90Tile, parts: Any, rows: float, n_blocks: int) -> float:
    width, promotion = math.ceil(rows / tile.m_step) * tile.m_step, parts.promotion
    overhead = _JUMP * (len(tile.widths) > 1) + _STAGE * tile.split_k / tile.k_tiles
    # Every sum is promoted, whatever the width.
    promoting = tile.m / 2 * (1 + promotion.by_token) if promotion else 0
    x_bytes = math.ceil(rows / tile.box_rows) * tile.box_rows * K_TILE_BYTES / tile.cluster
    return max(
        (_LATENCY + _LATENCY_PER_TOKEN * width + 2 * overhead + promoting) / tile.split_k,
        n_blocks * math.hypot(_ISSUE + overhead + promoting, _TENSOR_PER_TOKEN * width),
        (n_blocks * tile.n_block_bytes + x_bytes) / _COPY_RATE,
    )
