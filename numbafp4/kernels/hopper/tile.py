"""The Hopper kernel's shapes."""

from dataclasses import dataclass

from numbafp4.kernels.slabs import SLAB_BYTES, SLAB_K, STRIP

SHARED_BYTES = 227 << 10
X_ROW_BYTES = 2 * SLAB_K
# Each stage has a record of the tile that starts in it, and two barriers.
CONTROL_BYTES = 32


@dataclass(frozen=True)
class HopperTile:
    """At most `strips` by `tokens` rows. Each tile multiplies at the narrowest width that fits."""

    strips: int
    tokens: int
    step: int  # between one width and the next
    box: int  # rows in one copy of activations
    depth: int  # slabs along K in one stage
    stages: int  # just enough to cover memory's latency: with more, some blocks starve the others
    teams: int = 1  # warpgroups that share each strip, splitting K

    family = "the Hopper kernel (TMA and wgmma)"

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
    def x_slab_bytes(self) -> int:
        return -(-self.tokens // self.box) * self.box * X_ROW_BYTES

    @property
    def w_slab_bytes(self) -> int:
        return self.strips * SLAB_BYTES

    @property
    def stage_bytes(self) -> int:
        """A multiple of 1024, on which the swizzle of activations repeats."""
        return -(-(self.depth * (self.x_slab_bytes + self.w_slab_bytes) + CONTROL_BYTES) // 1024) * 1024

    @property
    def shared_bytes(self) -> int:
        """The ring, and then room for the float32 sums that teams hand over."""
        return self.stages * self.stage_bytes + (self.consumers - self.strips) * STRIP * self.tokens * 4


TILES = (
    HopperTile(strips=1, tokens=16, step=16, box=16, depth=4, stages=6, teams=4),
    HopperTile(strips=2, tokens=16, step=16, box=16, depth=3, stages=6, teams=3),
    HopperTile(strips=3, tokens=16, step=16, box=16, depth=3, stages=4),
    HopperTile(strips=1, tokens=64, step=16, box=32, depth=4, stages=5, teams=2),
    HopperTile(strips=2, tokens=96, step=8, box=32, depth=2, stages=5, teams=2),
    HopperTile(strips=3, tokens=96, step=8, box=16, depth=3, stages=4),
    HopperTile(strips=3, tokens=192, step=8, box=48, depth=1, stages=7),
)
