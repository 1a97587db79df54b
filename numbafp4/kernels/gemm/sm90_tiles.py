"""The Hopper kernel's tiles, and a model of their time that chooses among them."""

import dataclasses
import functools
import math
import statistics
from dataclasses import dataclass
from typing import Any

from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.device.ptx.mma import BF16
from numbafp4.kernels.gemm.guesses import MBlocks, busy_experts, expected_m_blocks
from numbafp4.kernels.gemm.layout import ATOM_N, K_TILE_BYTES
from numbafp4.kernels.gemm.problem import WARPGROUP

SHARED_BYTES = 227 << 10
PRODUCER_REGISTERS = 40
_WORKING_REGISTERS = 40  # of a consumer beside its sums, and 16 more if it decodes
_CONTROL_BYTES = 32  # of a stage: a record of the tile that starts in it, and two barriers

# Cycles, fitted to an H100. A warpgroup's k_tile has a latency, and takes issue slots from its neighbours.
_LATENCY, _LATENCY_PER_TOKEN, _ISSUE, _TENSOR_PER_TOKEN = 297, 1.3, 115, 2.02
_JUMP, _STAGE, _TILE, _SPLIT = 12, 21, 1300, 75
# Bytes a cycle: into one multiprocessor, and from memory to all of them.
_COPY_RATE, _MEMORY_RATE = 48, 1870


@dataclass(frozen=True)
class Sm90Tile:
    """Covers at most `m` tokens by `n_blocks`, with a warpgroup for each n_block and way of `split_k`."""

    n_blocks: int
    m: int  # a multiple of 16
    m_step: int  # between the widths that it can multiply at
    box_rows: int  # in one copy of `x`
    k_tiles: int  # in one stage
    stages: int  # just enough to cover memory's latency: with more, some blocks starve the others
    split_k: int = 1
    cluster: int = 1  # a pair has the same rows, and each block copies half of them for both
    # `fitted` sets a k_tile's bytes of these. The stages were chosen for MXFP4's weights.
    n_block_bytes: int = 2176
    channel_scale_bytes: int = 0
    token_scale_bytes: int = 0

    @property
    def widths(self) -> range:
        return range(self.m_step, self.m + 1, self.m_step)

    @property
    def consumers(self) -> int:
        return self.n_blocks * self.split_k

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.consumers + 1)

    @property
    def even_registers(self) -> int:
        return (1 << 16) // self.threads // 8 * 8

    @property
    def consumer_registers(self) -> int:
        """A consumer has this many if the producer's warpgroup hands over all that it can spare."""
        return (self.even_registers * (self.consumers + 1) - PRODUCER_REGISTERS) // self.consumers // 8 * 8

    @property
    def region_bytes(self) -> tuple[int, int, int, int]:
        """A k_tile's `x`, weights, channel scales and token scales."""
        x_bytes = ceil_div(self.m, self.box_rows) * self.box_rows * K_TILE_BYTES
        return x_bytes, self.n_blocks * self.n_block_bytes, self.channel_scale_bytes, self.token_scale_bytes

    @property
    def operand_bytes(self) -> int:
        return self.k_tiles * sum(self.region_bytes)

    @property
    def stage_bytes(self) -> int:
        """A multiple of 1024, on which the swizzle of `x` repeats."""
        return ceil_div(self.operand_bytes + _CONTROL_BYTES, 1024) * 1024

    @property
    def shared_bytes(self) -> int:
        """The ring, and then room for the sums that `split_k` hands over."""
        return self.stages * self.stage_bytes + (self.consumers - self.n_blocks) * ATOM_N * self.m * 4


TILES = (
    Sm90Tile(n_blocks=1, m=16, m_step=16, box_rows=16, k_tiles=4, stages=6, split_k=4),
    Sm90Tile(n_blocks=2, m=16, m_step=16, box_rows=16, k_tiles=3, stages=6, split_k=3),
    Sm90Tile(n_blocks=3, m=16, m_step=16, box_rows=16, k_tiles=3, stages=4),
    Sm90Tile(n_blocks=4, m=32, m_step=8, box_rows=16, k_tiles=2, stages=6),
    Sm90Tile(n_blocks=1, m=64, m_step=16, box_rows=32, k_tiles=4, stages=5, split_k=2),
    Sm90Tile(n_blocks=2, m=96, m_step=8, box_rows=32, k_tiles=2, stages=5, split_k=2),
    Sm90Tile(n_blocks=3, m=96, m_step=8, box_rows=16, k_tiles=3, stages=4),
    Sm90Tile(n_blocks=4, m=96, m_step=8, box_rows=16, k_tiles=2, stages=5),
    Sm90Tile(n_blocks=3, m=192, m_step=8, box_rows=48, k_tiles=1, stages=7),
)
# For sums that are promoted, and so take twice the registers.
PROMOTING_TILES = (Sm90Tile(n_blocks=2, m=192, m_step=16, box_rows=48, k_tiles=1, stages=5, cluster=2),)


def registers_needed(tile: Sm90Tile, parts: Any) -> int:
    return (
        tile.m // 2 * (2 if parts.promotion else 1) + _WORKING_REGISTERS + 16 * (parts.decoder.types == BF16)
    )


@functools.cache
def fitted(tile: Sm90Tile, parts: Any) -> Sm90Tile | None:
    """Size the stages for these parts, and keep all that fit. Return None if the sums or two do not."""
    size, promotion = parts.decoder.k_tile_bytes, parts.promotion
    turns = max(round(tile.k_tiles // tile.split_k * tile.n_block_bytes / size), 1)
    tile = dataclasses.replace(tile, k_tiles=turns * tile.split_k, n_block_bytes=size)
    if promotion and promotion.is_joint:
        tile = dataclasses.replace(tile, token_scale_bytes=4 * tile.n_blocks * tile.m)
    elif promotion:
        channels, tokens = tile.n_blocks * ATOM_N * promotion.by_channel, tile.m * promotion.by_token
        tile = dataclasses.replace(tile, channel_scale_bytes=4 * channels, token_scale_bytes=4 * tokens)
    if parts.decoder.types.is_integer:  # its wgmma has only these widths
        tile = dataclasses.replace(tile, m_step=16)
    while tile.shared_bytes > SHARED_BYTES and tile.stages > 1:
        tile = dataclasses.replace(tile, stages=tile.stages - 1)
    return tile if tile.stages > 1 and registers_needed(tile, parts) <= tile.consumer_registers else None


def candidates(parts: Any) -> list[Sm90Tile]:
    tiles = TILES + PROMOTING_TILES if parts.promotion else TILES
    return list(filter(None, (fitted(tile, parts) for tile in tiles)))


@functools.lru_cache(maxsize=4096)
def choose_tile(parts: Any, rows: int, experts: int, n_blocks: int, k_tiles: int, blocks: int) -> Sm90Tile:
    """Return the tile with the least mean time under an even router and an uneven one."""

    def cycles(tile: Sm90Tile) -> float:
        weights = busy_experts(rows, experts) * n_blocks * k_tiles * tile.n_block_bytes
        memory = (weights + rows * K_TILE_BYTES * (n_blocks + k_tiles)) / _MEMORY_RATE
        guesses = (expected_m_blocks(rows, experts, tile.m, is_even) for is_even in (False, True))
        compute = (_compute_cycles(tile, parts, guess, n_blocks, k_tiles, blocks) for guess in guesses)
        return statistics.fmean(
            (each**4 + memory**4) ** 0.25 for each in compute
        )  # they overlap, imperfectly

    return min(candidates(parts), key=cycles)


def _compute_cycles(
    tile: Sm90Tile, parts: Any, m_blocks: MBlocks, n_blocks: int, k_tiles: int, blocks: int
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
    promoting = tile.m / 2 * (1 + promotion.by_token - promotion.is_joint) if promotion else 0
    x_bytes = math.ceil(rows / tile.box_rows) * tile.box_rows * K_TILE_BYTES / tile.cluster
    return max(
        (_LATENCY + _LATENCY_PER_TOKEN * width + 2 * overhead + promoting) / tile.split_k,
        n_blocks * math.hypot(_ISSUE + overhead + promoting, _TENSOR_PER_TOKEN * width),
        (n_blocks * tile.n_block_bytes + x_bytes) / _COPY_RATE,
    )
