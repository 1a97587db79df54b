"""The Hopper kernel's shapes."""

import dataclasses
import functools
from dataclasses import dataclass

from numbafp4.kernels.gemm.layout import ATOM_N, K_TILE_BYTES
from numbafp4.kernels.tensor.variant import Variant

SHARED_BYTES = 227 << 10
PRODUCER_REGISTERS = 40
_WORKING_REGISTERS = 40  # of a consumer beside its sums, and 16 more if it decodes
# Each stage has a record of the tile that starts in it, and two barriers.
CONTROL_BYTES = 32


@dataclass(frozen=True)
class HopperTile:
    """At most `strips` by `tokens` rows. Each tile multiplies at the narrowest width that fits."""

    strips: int
    tokens: int
    step: int  # between one width and the next
    box: int  # rows in one copy of activations
    depth: int  # lines along K in one stage
    stages: int  # just enough to cover memory's latency: with more, some blocks starve the others
    teams: int = 1  # warpgroups that share each strip, splitting K
    blocks: int = 1  # a pair has the same rows, and each block copies half of them for both
    line_bytes: int = 2176  # of a strip's weights: MXFP4's, for which the depth was chosen
    factor_bytes: int = 0  # of a line's factors, if they change along K

    @property
    def widths(self) -> range:
        return range(self.step, self.tokens + 1, self.step)

    @property
    def consumers(self) -> int:
        return self.strips * self.teams

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def even_registers(self) -> int:
        return (1 << 16) // self.threads // 8 * 8

    @property
    def consumer_registers(self) -> int:
        """When the producer's warpgroup hands over what it can spare."""
        return (self.even_registers * (self.consumers + 1) - PRODUCER_REGISTERS) // self.consumers // 8 * 8

    @property
    def x_line_bytes(self) -> int:
        return -(-self.tokens // self.box) * self.box * K_TILE_BYTES

    @property
    def w_line_bytes(self) -> int:
        return self.strips * self.line_bytes

    @property
    def operand_bytes(self) -> int:
        """Of a stage: its lines of activations, then those of weights, then those of factors."""
        return self.depth * (self.x_line_bytes + self.w_line_bytes + self.factor_bytes)

    @property
    def stage_bytes(self) -> int:
        """A multiple of 1024, on which the swizzle of activations repeats."""
        return -(-(self.operand_bytes + CONTROL_BYTES) // 1024) * 1024

    @property
    def shared_bytes(self) -> int:
        """The ring, and then room for the float32 sums that teams hand over."""
        return self.stages * self.stage_bytes + (self.consumers - self.strips) * ATOM_N * self.tokens * 4


TILES = (
    HopperTile(strips=1, tokens=16, step=16, box=16, depth=4, stages=6, teams=4),
    HopperTile(strips=2, tokens=16, step=16, box=16, depth=3, stages=6, teams=3),
    HopperTile(strips=3, tokens=16, step=16, box=16, depth=3, stages=4),
    HopperTile(strips=4, tokens=32, step=8, box=16, depth=2, stages=6),
    HopperTile(strips=1, tokens=64, step=16, box=32, depth=4, stages=5, teams=2),
    HopperTile(strips=2, tokens=96, step=8, box=32, depth=2, stages=5, teams=2),
    HopperTile(strips=3, tokens=96, step=8, box=16, depth=3, stages=4),
    HopperTile(strips=4, tokens=96, step=8, box=16, depth=2, stages=5),
    HopperTile(strips=3, tokens=192, step=8, box=48, depth=1, stages=7),
)
# For sums that are promoted, and so take twice the registers.
PROMOTING_TILES = (HopperTile(strips=2, tokens=192, step=16, box=48, depth=1, stages=5, blocks=2),)


def registers_needed(tile: HopperTile, variant: Variant) -> int:
    return tile.tokens // 2 * (1 + variant.promotes) + _WORKING_REGISTERS + 16 * variant.decodes


@functools.cache
def fitted(tile: HopperTile, variant: Variant) -> HopperTile | None:
    """With stages of about the same size, as many as fit. None if its sums or two stages do not."""
    turns = max(round(tile.depth // tile.teams * tile.line_bytes / variant.line_bytes), 1)
    factors = tile.tokens * variant.promotes_by_token + tile.strips * ATOM_N * variant.promotes_by_channel
    factors = tile.strips * tile.tokens if variant.joins_factors else factors
    tile = dataclasses.replace(
        tile, depth=turns * tile.teams, line_bytes=variant.line_bytes, factor_bytes=4 * factors
    )
    if variant.types.is_integer:  # its wgmma has only these widths
        tile = dataclasses.replace(tile, step=16)
    while tile.shared_bytes > SHARED_BYTES:
        tile = dataclasses.replace(tile, stages=tile.stages - 1)
    return tile if tile.stages > 1 and registers_needed(tile, variant) <= tile.consumer_registers else None
