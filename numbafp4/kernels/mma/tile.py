"""The `mma.sync` kernel's shapes, and the choice among them."""

import dataclasses
import functools
import math
from dataclasses import dataclass

from numbafp4.device.ptx.architectures import SHARED_BYTES
from numbafp4.kernels.gemm.layout import K_TILE_BYTES, K_TILE_SCALE_BYTES
from numbafp4.kernels.tensor.schedule import expected_bands
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.runtime.queue import GPU

THREADS = 128  # of a team
# Tokens that one `ldmatrix` brings, and so the step between a tile's widths.
STEP = 16

_RESERVED_BYTES = 1024  # by the driver, for each block
# A multiprocessor's cycles for a line: to copy and decode a strip, to multiply it by a token, and the rest.
_PER_STRIP, _PER_STRIP_AND_TOKEN, _PER_TOKEN, _PER_LINE = 100, 2.8, 2.1, 26
# What a line and a tile add when no other block hides their latency. All are fitted to an H100.
_LINE_LATENCY, _TILE_LATENCY = 350, 7400


@dataclass(frozen=True)
class MmaTile:
    strips: int
    tokens: int
    stages: int
    resident: int  # blocks on a multiprocessor, as far as registers go
    teams: int = 1  # that split K, each with a ring of its own
    line_bytes: int = 0  # of a strip's weights; `fitted` sets it
    token_bytes: int = K_TILE_BYTES

    @property
    def x_bytes(self) -> int:
        return self.tokens * self.token_bytes

    @property
    def stage_bytes(self) -> int:
        return self.x_bytes + self.strips * self.line_bytes

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def sums(self) -> int:
        """In a thread."""
        return self.strips * self.tokens // 2

    @property
    def shared_bytes(self) -> int:
        """The rings, and then room for the float32 sums that teams hand over."""
        return self.teams * self.ring_bytes + (self.teams - 1) * THREADS * self.sums * 4


TILES = (
    MmaTile(strips=2, tokens=16, stages=5, resident=1, teams=4),
    MmaTile(strips=2, tokens=16, stages=5, resident=2, teams=2),
    MmaTile(strips=3, tokens=16, stages=4, resident=2, teams=2),
    MmaTile(strips=2, tokens=32, stages=6, resident=4),
    MmaTile(strips=2, tokens=64, stages=4, resident=3),
    MmaTile(strips=2, tokens=128, stages=3, resident=2),
)


@functools.cache
def fitted(tile: MmaTile, variant: Variant, architecture: str) -> MmaTile:
    """With fewer stages, then fewer blocks and then fewer teams, until they fit shared memory."""
    tile = dataclasses.replace(tile, line_bytes=variant.line_bytes)
    if variant.promotes:  # or it would spill
        teams, tokens = min(tile.teams, 2), STEP if tile.tokens == STEP else 3 * STEP
        tile = dataclasses.replace(tile, strips=2, tokens=tokens, resident=2 // teams, teams=teams)
    if variant.types.scale:
        tokens = min(tile.tokens, 5 * STEP)  # likewise
        tile = dataclasses.replace(
            tile, strips=2, tokens=tokens, token_bytes=K_TILE_BYTES + K_TILE_SCALE_BYTES
        )
    while tile.resident * (tile.shared_bytes + _RESERVED_BYTES) > SHARED_BYTES[architecture]:
        name = "stages" if tile.stages > 3 else "resident" if tile.resident > 1 else "teams"
        tile = dataclasses.replace(tile, **{name: getattr(tile, name) - 1})
    return tile


@functools.lru_cache(maxsize=4096)
def choose_tile(variant: Variant, rows: int, experts: int, strips: int, lines: int, gpu: GPU) -> MmaTile:
    def cycles(tile: MmaTile) -> float:
        bands = expected_bands(rows, experts, tile.tokens)
        count = sum(number for number, _ in bands)
        width = sum(number * math.ceil(height / STEP) * STEP for number, height in bands) / count
        line = tile.strips * (_PER_STRIP + _PER_STRIP_AND_TOKEN * width) + _PER_TOKEN * width + _PER_LINE
        turns = math.ceil(round(count) * math.ceil(strips / tile.strips) / gpu.multiprocessors)
        alone = math.ceil(lines / tile.teams) * (line + _LINE_LATENCY) + _TILE_LATENCY
        return max(turns * lines * line, math.ceil(turns / tile.resident) * alone)

    return min((fitted(tile, variant, gpu.architecture) for tile in TILES), key=cycles)
