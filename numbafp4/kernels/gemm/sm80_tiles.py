"""The `mma.sync` kernel's tiles, and a model of their time that chooses among them."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.device.ptx.architectures import SHARED_BYTES
from numbafp4.kernels.gemm.guesses import expected_m_blocks
from numbafp4.kernels.gemm.layout import K_TILE_BYTES, K_TILE_SCALE_BYTES
from numbafp4.kernels.gemm.problem import WARPGROUP
from numbafp4.runtime.queue import GPU

# Tokens that one `ldmatrix` brings, and so the step between a tile's widths.
M_STEP = 16

_RESERVED_BYTES = 1024  # by the driver, for each block
# A multiprocessor's cycles for a k_tile: to copy and decode an n_block, to multiply it by a token, the rest.
_PER_N_BLOCK, _PER_N_BLOCK_AND_TOKEN, _PER_TOKEN, _PER_K_TILE = 100, 2.8, 2.1, 26
# What a k_tile and a tile add when no other block hides their latency. All are fitted to an H100.
_K_TILE_LATENCY, _TILE_LATENCY = 350, 7400


@dataclass(frozen=True)
class Sm80Tile:
    """Covers at most `m` tokens by `n_blocks`. Each way of `split_k` has a warpgroup and a ring."""

    n_blocks: int
    m: int
    stages: int
    resident_blocks: int  # on a multiprocessor, as far as registers go
    split_k: int = 1
    stage_bytes: int = 0  # `fitted` sets it

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def accumulators(self) -> int:
        return self.n_blocks * self.m // 2

    @property
    def shared_bytes(self) -> int:
        """The rings, and then room for the sums that `split_k` hands over."""
        return self.split_k * self.ring_bytes + (self.split_k - 1) * WARPGROUP * self.accumulators * 4


TILES = (
    Sm80Tile(n_blocks=2, m=16, stages=5, resident_blocks=1, split_k=4),
    Sm80Tile(n_blocks=2, m=16, stages=5, resident_blocks=2, split_k=2),
    Sm80Tile(n_blocks=3, m=16, stages=4, resident_blocks=2, split_k=2),
    Sm80Tile(n_blocks=2, m=32, stages=6, resident_blocks=4),
    Sm80Tile(n_blocks=2, m=64, stages=4, resident_blocks=3),
    Sm80Tile(n_blocks=2, m=128, stages=3, resident_blocks=2),
)
# Promoted sums and multiplies that take scales need more registers.
PROMOTING_TILES = (
    Sm80Tile(n_blocks=2, m=16, stages=5, resident_blocks=1, split_k=2),
    Sm80Tile(n_blocks=2, m=48, stages=6, resident_blocks=2),
)
SCALED_TILES = (*TILES[:2], *TILES[3:5], Sm80Tile(n_blocks=2, m=80, stages=3, resident_blocks=2))


def tiles_for(parts: Any) -> tuple[Sm80Tile, ...]:
    return PROMOTING_TILES if parts.promotion else SCALED_TILES if parts.decoder.types.scale else TILES


@functools.cache
def fitted(tile: Sm80Tile, parts: Any, architecture: str) -> Sm80Tile | None:
    """Drop stages and then resident blocks until shared memory holds them. Return None if it never does.

    It is None too if the tile would spill: if each listed for these parts has fewer sums or more registers.
    """
    decoder, warpgroups = parts.decoder, tile.resident_blocks * tile.split_k
    if not any(
        tile.n_blocks <= known.n_blocks
        and tile.m <= known.m
        and warpgroups <= known.resident_blocks * known.split_k
        for known in tiles_for(parts)
    ):
        return None
    token_bytes = K_TILE_BYTES + K_TILE_SCALE_BYTES * bool(decoder.types.scale)
    tile = dataclasses.replace(tile, stage_bytes=tile.m * token_bytes + tile.n_blocks * decoder.k_tile_bytes)
    while tile.resident_blocks * (tile.shared_bytes + _RESERVED_BYTES) > SHARED_BYTES[architecture]:
        name = "stages" if tile.stages > 3 else "resident_blocks"
        tile = dataclasses.replace(tile, **{name: getattr(tile, name) - 1})
    return tile if tile.resident_blocks else None


def candidates(parts: Any, architecture: str, batch_invariant: bool) -> list[Sm80Tile]:
    tiles = [tile for tile in tiles_for(parts) if tile.split_k == 1 or not batch_invariant]
    return list(filter(None, (fitted(tile, parts, architecture) for tile in tiles)))


@functools.lru_cache(maxsize=4096)
def choose_tile(
    parts: Any, rows: int, experts: int, n_blocks: int, k_tiles: int, gpu: GPU, batch_invariant: bool
) -> Sm80Tile:
    def cycles(tile: Sm80Tile) -> float:
        m_blocks = expected_m_blocks(rows, experts, tile.m)
        count = sum(number for number, _ in m_blocks)
        width = sum(number * math.ceil(height / M_STEP) * M_STEP for number, height in m_blocks) / count
        k_tile = (
            tile.n_blocks * (_PER_N_BLOCK + _PER_N_BLOCK_AND_TOKEN * width) + _PER_TOKEN * width + _PER_K_TILE
        )
        turns = ceil_div(round(count) * ceil_div(n_blocks, tile.n_blocks), gpu.multiprocessors)
        alone = ceil_div(k_tiles, tile.split_k) * (k_tile + _K_TILE_LATENCY) + _TILE_LATENCY
        return max(turns * k_tiles * k_tile, ceil_div(turns, tile.resident_blocks) * alone)

    return min(candidates(parts, gpu.architecture, batch_invariant), key=cycles)
