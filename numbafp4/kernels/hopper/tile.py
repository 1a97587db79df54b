"""The Hopper kernel's shapes, and the choice among them."""

import functools
from dataclasses import dataclass

from numbafp4.kernels.slabs import SLAB_BYTES, SLAB_K

SHARED_BYTES = 227 << 10
X_ROW_BYTES = 2 * SLAB_K
# Each stage has a record of the tile that starts in it, and two barriers.
CONTROL_BYTES = 32


@dataclass(frozen=True)
class HopperTile:
    """At most `consumers` strips by `tokens` rows. Each tile multiplies at the narrowest width that fits."""

    consumers: int
    tokens: int
    step: int  # between one width and the next
    box: int  # rows in one copy of activations
    depth: int = 1  # slabs along K in one stage
    most_stages: int = 32

    @property
    def widths(self) -> range:
        return range(self.step, self.tokens + 1, self.step)

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def x_slab_bytes(self) -> int:
        return -(-self.tokens // self.box) * self.box * X_ROW_BYTES

    @property
    def w_slab_bytes(self) -> int:
        return self.consumers * SLAB_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.depth * (self.x_slab_bytes + self.w_slab_bytes) + CONTROL_BYTES

    @property
    def stages(self) -> int:
        return min(SHARED_BYTES // self.stage_bytes, self.most_stages)


TILES = (HopperTile(3, 16, 8, 8), HopperTile(3, 64, 8, 16), HopperTile(3, 192, 16, 32))


@functools.lru_cache(maxsize=4096)
def choose_tile(rows: int, experts: int, n: int, k: int, multiprocessors: int) -> HopperTile:
    return TILES[0 if rows <= 32 else 1 if rows <= 16 * experts else 2]
