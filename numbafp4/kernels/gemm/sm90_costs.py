"""A model of the Hopper kernel's time, which chooses a tile and how many blocks share out its K."""

import functools
import math
import statistics
from typing import Any, NamedTuple

from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.device.ptx.mma import BF16
from numbafp4.kernels.gemm.guesses import MBlocks, busy_experts, expected_m_blocks
from numbafp4.kernels.gemm.layout import K_TILE_BYTES
from numbafp4.kernels.gemm.sm90_tiles import Sm90Tile, can_sum_in_turn, candidates

# Cycles, fitted to an H100. A warpgroup's k_tile has a latency, and takes issue slots from its neighbours.
_LATENCY, _LATENCY_PER_TOKEN, _OVERLAPPED, _TENSOR_PER_TOKEN = 269, 0.704, 90, 1.81
_ISSUE_BF16, _ISSUE_W4A8, _ISSUE_RAW, _PROMOTING, _TOKEN_MAJOR = 111, 199, 194, 0.324, 0.171
_JUMP, _STAGE, _PAIRED = 20, 50, 102
# The latency of a k_tile that streams, and what such tiles lose on experts of uneven sizes.
_STREAMED, _STREAMED_PER_TOKEN, _UNEVEN = 149, 0.378, 85
# For a copy to land, which the stages in flight share.
_FETCH = 1200
# For each tile, and then to store and to add up a token's sums.
_TILE, _STORE, _SUM = 1210, 7.4, 10.6
# For a cluster's sum, and for each of its ranges.
_CLUSTER, _RANGE = 1890, 100
# If a block cannot wait beside the last kernel's: to start its cluster, and to count each expert's rows.
_LATE_CLUSTER, _LATE_EXPERT = 1580, 3
# Bytes a cycle: into one multiprocessor, and from memory to all of them.
_COPY_RATE, _MEMORY_RATE = 70, 1680
# Clusters of each size that fit an H100's 132 multiprocessors, with one resident block and with two.
_CLUSTERS = ((132, 66, 39, 30, 22, 17, 15, 15), (132, 132, 79, 62, 47, 39, 31, 30))
# An invariant product's ranges of K are chosen for all of these rows at once.
_USUAL_ROWS = (1, 16, 64, 128, 512, 4096)


class Sizes(NamedTuple):
    rows: int
    experts: int
    n_blocks: int
    k_tiles: int
    multiprocessors: int


Choice = tuple[Sm90Tile, int]


@functools.lru_cache(maxsize=4096)
def choose_tile(parts: Any, sizes: Sizes, batch_invariant: bool) -> Choice:
    """Return the fastest tile, and its splits."""
    if batch_invariant:
        choices = _with_ranges(parts, sizes, _invariant_ranges(parts, sizes._replace(rows=0)))
    else:
        tiles = _tiles(parts, sizes, False)
        choices = [(tile, splits) for tile in tiles for splits in _splits_to_try(tile, sizes)]
    return min(choices, key=lambda choice: cycles(choice[0], choice[1], parts, sizes))


def _tiles(parts: Any, sizes: Sizes, batch_invariant: bool) -> list[Sm90Tile]:
    return [tile for tile in candidates(parts, batch_invariant) if sizes.k_tiles <= tile.most_k_tiles]


def _splits_to_try(tile: Sm90Tile, sizes: Sizes) -> list[int]:
    """Where two blocks fit, those of no cluster may share a multiprocessor while others are idle."""
    tiles = max(busy_experts(sizes.rows, sizes.experts), sizes.rows / tile.m) * sizes.n_blocks / tile.n_blocks
    most = min(sizes.k_tiles // tile.split_k, int(2 * sizes.multiprocessors / tiles))
    whole = [1] if tile.resident_blocks == 1 or sizes.experts > 1 else []
    return whole + [splits for splits in range(2, min(most, tile.most_splits) + 1) if tile.can_split(splits)]


def _with_ranges(parts: Any, sizes: Sizes, ranges: int) -> list[Choice]:
    """Return the choices that cut K into this many ranges, all of which give the same bits."""
    return [
        (tile, ranges // tile.split_k)
        for tile in _tiles(parts, sizes, True)
        if ranges % tile.split_k == 0 and (tile.is_serial or tile.can_split(ranges // tile.split_k))
    ]


@functools.lru_cache(maxsize=256)
def _invariant_ranges(parts: Any, sizes: Sizes) -> int:
    """Cut K by the weights' shape alone."""
    if sizes.experts > 1 or not can_sum_in_turn(parts):
        return 1

    def cost(ranges: int) -> float:
        choices, cases = (
            _with_ranges(parts, sizes, ranges),
            (sizes._replace(rows=rows) for rows in _USUAL_ROWS),
        )
        return math.prod(min(cycles(*choice, parts, case) for choice in choices) for case in cases)

    return min((ranges for ranges in (1, 2, 4, 6, 8, 12) if ranges <= sizes.k_tiles), key=cost)


def cycles(tile: Sm90Tile, splits: int, parts: Any, sizes: Sizes) -> float:
    """Return the mean time under an even router and an uneven one."""
    rows, experts, n_blocks, k_tiles, _ = sizes
    weights = busy_experts(rows, experts) * n_blocks * k_tiles * tile.n_block_bytes
    memory = (weights + rows * K_TILE_BYTES * (n_blocks + k_tiles)) / _MEMORY_RATE
    guesses = [
        expected_m_blocks(rows, experts, tile.m, is_even) for is_even in (False, True)[: 1 + (experts > 1)]
    ]
    times = (_times(tile, 1 if tile.is_serial else splits, parts, sizes, guess) for guess in guesses)
    return statistics.fmean((loops**4 + memory**4) ** 0.25 + ends for loops, ends in times)


def _times(tile: Sm90Tile, splits: int, parts: Any, sizes: Sizes, m_blocks: MBlocks) -> tuple[float, float]:
    """Return the cycles in which memory is read too, and those at the kernel's ends."""
    total, blocks = sum(count for count, _ in m_blocks), sizes.multiprocessors
    tiles = round(total) * ceil_div(sizes.n_blocks, tile.n_blocks)
    tokens = sum(count * rows for count, rows in m_blocks) / total
    places = [max(counts[splits - 1] * blocks // 132, 1) for counts in _CLUSTERS[: tile.resident_blocks]]
    crowd = 1 + (places[-1] > places[0] < tiles)
    turns, ranges = ceil_div(sizes.k_tiles, splits * tile.split_k), splits * tile.split_k
    summing = (_CLUSTER + _RANGE * ranges) * (splits > 1) + _SUM * tile.m * tile.consumers * (ranges > 1)

    def tile_cycles(n_blocks: int) -> float:
        turn = (
            sum(count * _turn_cycles(tile, parts, rows, n_blocks, crowd) for count, rows in m_blocks) / total
        )
        return (
            (turn + _UNEVEN * (tile.streams and sizes.experts > 1)) * turns
            + _TILE
            + _STORE * tokens * n_blocks
            + summing
        )

    waves, rest = divmod(tiles, places[-1])
    tail = min(max(math.ceil(rest * tile.n_blocks / places[-1]), tile.least_n_blocks), tile.n_blocks)
    whole = waves * tile_cycles(tile.n_blocks) + (tile_cycles(tail) if rest else 0)
    last, start = _TILE + summing, _LATE_CLUSTER * (splits > 1) + _LATE_EXPERT * sizes.experts
    return whole - last, last + start * (
        tile.resident_blocks == 1 or (splits > 1 and tiles * splits > blocks)
    )


def _turn_cycles(tile: Sm90Tile, parts: Any, rows: float, n_blocks: int, crowd: int) -> float:
    """In a turn, each warpgroup does a k_tile."""
    width, decoder, promotion = math.ceil(rows / tile.m_step) * tile.m_step, parts.decoder, parts.promotion
    issue = _ISSUE_BF16 if decoder.types == BF16 else _ISSUE_W4A8 if decoder.uses_bases else _ISSUE_RAW
    extra = (
        _JUMP * (len(tile.widths) > 1) + _STAGE * tile.split_k / tile.k_tiles + _PAIRED * (tile.cluster - 1)
    )
    if promotion:  # every sum is promoted, whatever the width
        extra += tile.m * (_TOKEN_MAJOR if parts.is_token_major else _PROMOTING * (1 + promotion.by_token))
    if tile.streams:
        latency = _STREAMED + issue + extra + _STREAMED_PER_TOKEN * width
    else:
        latency = _LATENCY + issue + extra + _LATENCY_PER_TOKEN * width - _OVERLAPPED * tile.decodes_ahead
    fetching = _FETCH * tile.split_k / (tile.k_tiles * max(tile.stages - 1 - tile.streams, 1))
    x_bytes = math.ceil(rows / tile.box_rows) * tile.box_rows * K_TILE_BYTES / tile.cluster
    copying = (n_blocks * tile.n_block_bytes + x_bytes) / _COPY_RATE
    multiplying = n_blocks * math.hypot(issue + extra, _TENSOR_PER_TOKEN * width)
    return (latency**6 + fetching**6 + (crowd * tile.split_k * max(multiplying, copying)) ** 6) ** (1 / 6)
