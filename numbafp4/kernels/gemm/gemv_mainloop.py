"""A warp's loop along K in the GEMV. It has a ring of stages to itself, so it never waits for another warp.

one stage:  | x | weights | channel scales |
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.primitives import Int, float_of, i32, select
from numbafp4.device.ptx import mma
from numbafp4.device.ptx.copies import (
    CHUNK,
    commit_copies,
    copy_if_less,
    copy_whole,
    prefetch,
    wait_for_copies,
)
from numbafp4.device.ptx.memory import load_words, shared_base
from numbafp4.device.ptx.warp import sync_warp
from numbafp4.device.ptx.words import advanced
from numbafp4.device.specialise import device, unrolled
from numbafp4.kernels.gemm.gemv_tiles import MOST_ROWS, GemvTile
from numbafp4.kernels.gemm.layout import HEADER_BYTES, K_TILE_BYTES, WARP_N
from numbafp4.kernels.gemm.loaders import swizzled
from numbafp4.kernels.gemm.problem import Params, seat
from numbafp4.kernels.gemm.scaling import Promotion, channel_address
from numbafp4.kernels.grid import udiv

_ROWS_A_TURN = 32 * CHUNK // K_TILE_BYTES


class Share(NamedTuple):
    """A warp's work: every `step`th k_tile from `first` on, for some rows of `x` and the block's channels."""

    expert: Int
    row: Int
    rows: Int
    column: Int  # counts tiles along N
    first: Int
    step: Int


class Cursor(NamedTuple):
    """Says where a lane's copies of the next k_tile come from."""

    k_tile: Int
    x: Int
    x_left: Int  # bytes of the row from there on
    w: Int


@dataclass(frozen=True)
class GemvMainloop:
    tile: GemvTile
    decoder: Any
    halves: int
    promotion: Promotion | None

    @device
    def start(self, params: Params, share: Share, warp: Int, lane: Int) -> Cursor:
        """Start filling the ring."""
        x, column = params.x.rows, i32(share.first * K_TILE_BYTES + (lane & 7) * CHUNK)
        own = x.address + column + (share.row + (lane >> 3)) * x.pitch
        cursor = Cursor(share.first, own, i32(x.size - column), self.source(params, share) + lane * CHUNK)
        for stage in unrolled(self.tile.stages):
            cursor = self.load(params, share, cursor, self.ring(warp) + stage * self.stage_bytes, lane)
        return cursor

    @device
    def run(self, params: Params, share: Share, cursor: Cursor, warp: Int, lane: Int, acc: Any) -> None:
        k_tile, stage = share.first, self.ring(warp)
        last = i32(stage + (self.tile.stages - 1) * self.stage_bytes)
        while k_tile < params.problem.k_tiles:
            wait_for_copies(self.tile.stages - 1)()
            sync_warp()
            self.multiply(stage, lane, acc)
            sync_warp()
            cursor = self.load(params, share, cursor, stage, lane)
            k_tile = i32(k_tile + share.step)
            stage = i32(select(stage == last, self.ring(warp), stage + self.stage_bytes))

    @device
    def prefetch(self, params: Params, share: Share, lane: Int) -> None:
        """Bring the warp's first weights into L2. More would only take the bus from the kernel before."""
        own = self.source(params, share) + lane * (self.run_bytes // 32)
        for half in unrolled(self.halves):
            if share.first < params.problem.k_tiles:
                prefetch(own + half * self.half_step(params))

    @device
    def load(self, params: Params, share: Share, cursor: Cursor, stage: Int, lane: Int) -> Cursor:
        """Start a k_tile's copies. They have no cache hint, since ptxas 13.0 miscompiles one here."""
        k_tile, x, x_left, w = cursor
        if k_tile < params.problem.k_tiles:
            for half in unrolled(self.halves):
                for done in unrolled(0, self.run_bytes, 32 * CHUNK):
                    target = i32(stage + lane * CHUNK) + (self.x_bytes + half * self.run_bytes + done)
                    chunks = (self.run_bytes - done) // CHUNK
                    if chunks >= 32 or lane < chunks:
                        copy_whole(target, w + half * self.half_step(params) + done, 1)
            for row in unrolled(0, MOST_ROWS, _ROWS_A_TURN):
                if i32(row + (lane >> 3)) < share.rows:
                    target = i32(stage + swizzled(row + (lane >> 3), lane & 7))
                    copy_whole(target, x + row * params.x.rows.pitch, i32(x_left > 0))
            if self.promotion:
                self.load_scales(params, share, k_tile >> self.promotion.span_shift, stage, lane)
        commit_copies()  # even past the last k_tile, so that waits can count groups
        step, size = share.step, i32(share.step * K_TILE_BYTES)
        return Cursor(i32(k_tile + step), x + size, i32(x_left - size), advanced(w, step, self.pitch(params)))

    @device
    def load_scales(self, params: Params, share: Share, span: Int, stage: Int, lane: Int) -> None:
        """A lane takes four channels."""
        half, within = divmod(4 * lane, self.columns)
        channel = half * (params.problem.n >> 1) + share.column * self.columns + within
        source = channel_address(params.scales, share.expert, span, channel)
        copy_if_less(
            i32(stage + self.scales_offset + lane * CHUNK), source, CHUNK, lane, 4 * self.tile.fragments
        )

    @device
    def multiply(self, stage: Int, lane: Int, acc: Any) -> None:
        # A load's four matrices are both halves of two steps.
        row, chunk = lane & 7, lane >> 3
        x = tuple(mma.load_matrices(i32(stage + swizzled(row, 4 * i + chunk))) for i in unrolled(2))
        for fragment in unrolled(self.tile.fragments):
            half, reader = seat(32 * fragment + lane, self.halves)
            own = half * self.run_bytes + (reader >> 5) * self.decoder.codes.fragment_bytes
            w = self.decoder.operands(i32(stage + self.x_bytes + own), i32(reader & 31), 0)
            sums = tuple(np.float32(0) if self.promotion else acc[4 * fragment + i] for i in unrolled(4))
            for step in unrolled(4):
                a = tuple(w[4 * step + i] for i in unrolled(4))
                b = tuple(x[step // 2][step % 2 * 2 + i] for i in unrolled(2))
                sums = mma.multiply(mma.BF16)(sums, a, b, 0, 0)
            if self.promotion:
                place = self.scales_offset + half * 4 * self.columns + 8 * (reader >> 2)
                scales = load_words("shared", 2)(i32(stage + place))
                sums = tuple(acc[4 * fragment + i] + sums[i] * float_of(scales[i // 2]) for i in unrolled(4))
            for i in unrolled(4):
                acc[4 * fragment + i] = sums[i]

    @device
    def ring(self, warp: Int) -> Int:
        return i32(shared_base() + warp * self.ring_bytes)

    @device
    def source(self, params: Params, share: Share) -> Int:
        """Return where the warp's first k_tile of weights lies."""
        start = advanced(params.weights + HEADER_BYTES, share.column, self.run_bytes)
        return advanced(start, share.expert * params.problem.k_atoms + share.first, self.pitch(params))

    @device
    def pitch(self, params: Params) -> Int:
        return i32(params.problem.n_blocks * self.decoder.codes.atom_bytes)

    @device
    def half_step(self, params: Params) -> Int:
        return i32(udiv(params.problem.n, 2 * WARP_N) * self.decoder.codes.fragment_bytes)

    @property
    def columns(self) -> int:
        """The channels that a tile has in each of the epilogue's `halves` of N."""
        return self.tile.fragments * WARP_N // self.halves

    @property
    def run_bytes(self) -> int:
        return self.tile.fragments // self.halves * self.decoder.codes.fragment_bytes

    @property
    def x_bytes(self) -> int:
        return MOST_ROWS * K_TILE_BYTES

    @property
    def scales_offset(self) -> int:
        return self.x_bytes + self.halves * self.run_bytes

    @property
    def stage_bytes(self) -> int:
        return self.scales_offset + 4 * WARP_N * self.tile.fragments * bool(self.promotion)

    @property
    def ring_bytes(self) -> int:
        return self.tile.stages * self.stage_bytes
