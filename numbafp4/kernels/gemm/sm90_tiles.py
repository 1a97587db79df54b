"""The Hopper kernel's tiles, and which of them suit a product's parts."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.device.ptx.mma import BF16
from numbafp4.kernels.gemm.layout import ATOM_N, K_TILE_BYTES, WARP_N
from numbafp4.kernels.gemm.problem import WARPGROUP

LEAST_PRODUCER_REGISTERS = 40
_WORKING_REGISTERS = 40  # of a consumer beside its sums, and 16 more to decode or load ahead
_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 1024  # of a multiprocessor, and by the driver for each block
_CONTROL_BYTES = 32  # of a stage: a record of the tile that starts in it, and two barriers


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
    most_splits: int = 1  # a cluster of up to this many blocks may share out the tile's K
    is_serial: bool = False  # it gives the sums of such a cluster by itself
    resident_blocks: int = 1  # with 2, the next kernel's blocks can wait beside this one's
    decodes_ahead: bool = False  # under its own multiplies, if it has two k_tiles of a stage
    streams: bool = False  # it decodes every k_tile that way, and so keeps stages a little longer
    stages_output: bool = False  # for TMA to store; such a tile cannot split K
    most_k_tiles: int = 1 << 30  # of a product for which the cost model may choose it
    # `fitted` sets a k_tile's bytes of these. The stages were chosen for MXFP4's weights.
    n_block_bytes: int = 2176
    channel_scale_bytes: int = 0
    token_scale_bytes: int = 0
    scratch_bytes: int = 0  # and the consumers' own memory
    least_n_blocks: int = 1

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
        return (1 << 16) // (self.threads * self.resident_blocks) // 8 * 8

    @property
    def most_registers(self) -> int:
        """A consumer has this many if the producer's warpgroup hands over all that it can spare."""
        return (
            (self.even_registers * (self.consumers + 1) - LEAST_PRODUCER_REGISTERS) // self.consumers // 8 * 8
        )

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
    def ring_bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def scratch_start(self) -> int:
        """After the ring comes room for the sums that `split_k` hands over."""
        return self.ring_bytes + (self.consumers - self.n_blocks) * ATOM_N * self.m * 4

    @property
    def barriers_start(self) -> int:
        return self.scratch_start + self.scratch_bytes

    @property
    def shared_bytes(self) -> int:
        """It takes at least its share. If more blocks fitted, those that start early would crowd together."""
        needed = self.barriers_start + 32 * self.n_blocks * (self.most_splits > 1)
        return max(needed, _SHARED_BYTES // (self.resident_blocks + 1))

    @property
    def warps_in_a_stage(self) -> int:
        """A stage has room for the sums of this many."""
        return self.operand_bytes // (WARP_N * self.m * 4)

    @property
    def can_gather(self) -> bool:
        return self.cluster == 1 and self.m % 32 == 0 and len(self.widths) > 2

    def can_split(self, splits: int) -> bool:
        """Say whether the ring has room for the sums of a cluster of this size."""
        warps = ceil_div(4 * self.n_blocks, splits) * splits * self.split_k
        return splits == 1 or (splits <= self.most_splits and warps <= self.stages * self.warps_in_a_stage)

    def registers_needed(self, parts: Any) -> int:
        if parts.is_token_major:
            return self.m // 2 + 64 * (1 + self.streams) + _WORKING_REGISTERS
        sums = self.m // 2 * (1 + bool(parts.promotion) + self.is_serial)
        holds_more_weights = parts.decoder.types == BF16 or not parts.promotion
        return sums + _WORKING_REGISTERS + 16 * (holds_more_weights + (self.decodes_ahead or self.streams))

    def moves_registers(self, parts: Any) -> bool:
        """Say whether the sums outgrow an even share of the register file."""
        return self.registers_needed(parts) > self.even_registers

    def consumer_registers(self, parts: Any) -> int:
        if not self.moves_registers(parts):
            return self.even_registers
        has_spare = self.consumers == 2 and self.registers_needed(parts) < self.most_registers
        return self.most_registers - 8 * has_spare * (1 + self.is_serial)

    def producer_registers(self, parts: Any) -> int:
        return self.even_registers * (self.consumers + 1) - self.consumer_registers(parts) * self.consumers


_SPLITTING = functools.partial(Sm90Tile, most_splits=8)
_HALVING = functools.partial(_SPLITTING, split_k=2, k_tiles=4)
_COMMON = (
    _SPLITTING(n_blocks=1, m=16, m_step=16, box_rows=16, k_tiles=4, stages=6, split_k=4),
    _SPLITTING(n_blocks=3, m=16, m_step=16, box_rows=16, k_tiles=3, stages=4),
    _SPLITTING(n_blocks=4, m=32, m_step=8, box_rows=16, k_tiles=2, stages=6),
    _HALVING(n_blocks=1, m=64, m_step=64, box_rows=64, stages=5, streams=True),
    _SPLITTING(n_blocks=2, m=128, m_step=128, box_rows=64, k_tiles=2, stages=5, streams=True),
)
_RESIDENT_PAIRS = (
    _HALVING(n_blocks=1, m=16, m_step=16, box_rows=16, stages=5, resident_blocks=2, decodes_ahead=True),
    _HALVING(n_blocks=1, m=32, m_step=16, box_rows=16, stages=4, resident_blocks=2),
)
_MIDDLING = _SPLITTING(n_blocks=3, m=96, m_step=8, box_rows=16, k_tiles=3, stages=4)
_WIDEST = Sm90Tile(n_blocks=3, m=192, m_step=8, box_rows=48, k_tiles=1, stages=7)
_WIDEST_STAGING = dataclasses.replace(_WIDEST, stages_output=True)
_TALLEST = Sm90Tile(n_blocks=2, m=256, m_step=16, box_rows=64, k_tiles=1, stages=6, streams=True)
# Multiplies of bytes go through `x` twice as fast, so a pair of blocks shares its copies.
_TALLEST_PAIR = dataclasses.replace(_TALLEST, cluster=2, streams=False)
_UNPROMOTED = (
    *_COMMON,
    *_RESIDENT_PAIRS,
    _SPLITTING(n_blocks=2, m=16, m_step=16, box_rows=16, k_tiles=3, stages=8, split_k=3),
    Sm90Tile(n_blocks=4, m=96, m_step=8, box_rows=16, k_tiles=2, stages=5),
    _SPLITTING(n_blocks=3, m=128, m_step=128, box_rows=64, k_tiles=2, stages=5, streams=True),
)

# Where K is short, a tile's fixed costs count most, and few long stages cut them.
# With a longer K this tile loses as often as it gains, which the cost model cannot tell apart.
_SHORT = Sm90Tile(n_blocks=4, m=16, m_step=16, box_rows=16, k_tiles=4, stages=3, most_k_tiles=16)

TILES = (*_UNPROMOTED, _WIDEST, _TALLEST, _SHORT)
# Stores by TMA gain about 1% where the rows are gathered, and nothing elsewhere.
GATHERING_TILES = (*_UNPROMOTED, _WIDEST_STAGING, _TALLEST)
# Transposed weights take longer to decode, which a fifth warpgroup hides.
TRANSPOSED_TILES = (*TILES, Sm90Tile(n_blocks=5, m=48, m_step=8, box_rows=16, k_tiles=2, stages=5))
INTEGER_TILES = (*_UNPROMOTED, _WIDEST, _TALLEST_PAIR)
W4A8_TILES = (*_COMMON, *_RESIDENT_PAIRS, _TALLEST_PAIR, _MIDDLING, _WIDEST_STAGING)
# For sums that are promoted, and so take twice the registers.
PROMOTING_TILES = (
    *_COMMON,
    _MIDDLING,
    Sm90Tile(n_blocks=2, m=192, m_step=16, box_rows=48, k_tiles=1, stages=5, cluster=2),
)
TOKEN_MAJOR_TILES = (
    _SPLITTING(n_blocks=2, m=128, m_step=64, box_rows=64, k_tiles=1, stages=5, streams=True),
    Sm90Tile(n_blocks=2, m=256, m_step=64, box_rows=64, k_tiles=1, stages=4, cluster=2),
)
SERIAL_TILE = dataclasses.replace(_COMMON[-1], most_splits=1, is_serial=True)


@functools.cache
def fitted(tile: Sm90Tile, parts: Any) -> Sm90Tile | None:
    """Size the stages for these parts, and keep all that fit. Return None if the sums or two do not."""
    size, promotion, types = parts.decoder.k_tile_bytes, parts.promotion, parts.decoder.types
    turns = max(round(tile.k_tiles // tile.split_k * tile.n_block_bytes / size), 1)
    sizes = {"k_tiles": turns * tile.split_k, "n_block_bytes": size}
    may_overlap = not promotion and (types == BF16 or parts.decoder.uses_bases)
    sizes |= {
        "decodes_ahead": tile.decodes_ahead and may_overlap and types == BF16 and turns == 2,
        "streams": tile.streams and (may_overlap or parts.is_token_major) and turns <= 2,
    }
    if parts.is_token_major:
        sizes |= {"least_n_blocks": tile.n_blocks * tile.cluster}
    if parts.decoder.uses_bases or (parts.has_aligned_rows and (tile.stages_output or parts.is_token_major)):
        sizes |= {"scratch_bytes": 2 * tile.consumers * ATOM_N * tile.m}
    if promotion:
        channels, tokens = tile.n_blocks * ATOM_N * promotion.by_channel, tile.m * promotion.by_token
        sizes |= {"channel_scale_bytes": 4 * channels, "token_scale_bytes": 4 * tokens}
    elif parts.decoder.uses_bases:
        sizes |= {"channel_scale_bytes": 4 * tile.n_blocks * ATOM_N}
    elif types.is_integer:  # its wgmma has only these widths
        sizes |= {"m_step": max(tile.m_step, 16)}
    tile = dataclasses.replace(tile, **sizes)  # type: ignore[arg-type]
    while tile.resident_blocks * (tile.shared_bytes + _RESERVED_BYTES) > _SHARED_BYTES and tile.stages > 1:
        tile = dataclasses.replace(tile, stages=tile.stages - 1)
    has_room = tile.stages > 1 and tile.registers_needed(parts) <= tile.most_registers
    return tile if has_room and (tile.can_gather or not parts.gathers_rows) else None


def tiles_for(parts: Any) -> tuple[Sm90Tile, ...]:
    if parts.is_token_major:
        return TOKEN_MAJOR_TILES
    if parts.promotion:
        return PROMOTING_TILES
    if parts.decoder.uses_bases:
        return W4A8_TILES
    if parts.decoder.types.is_integer:
        return INTEGER_TILES
    return (
        TRANSPOSED_TILES if parts.decoder.is_transposed else GATHERING_TILES if parts.gathers_rows else TILES
    )


def candidates(parts: Any, batch_invariant: bool) -> list[Sm90Tile]:
    tiles = tiles_for(parts)
    if parts.gathers_rows:
        tiles = tuple(tile for tile in tiles if tile.m >= 96)
    if batch_invariant:
        whole = tuple(tile for tile in tiles if tile.split_k == 1)
        tiles = (*tiles, SERIAL_TILE) if can_sum_in_turn(parts) else whole
    return list(filter(None, (fitted(tile, parts) for tile in tiles)))


def can_sum_in_turn(parts: Any) -> bool:
    return parts.decoder.types == BF16 and not (parts.promotion or parts.gathers_rows)
