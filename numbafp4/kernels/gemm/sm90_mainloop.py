"""A Hopper consumer's loop along K."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32, select
from numbafp4.device.ptx import wgmma
from numbafp4.device.specialise import device, registers, unrolled
from numbafp4.kernels.gemm.loaders import WeightRuns
from numbafp4.kernels.gemm.mma import Accumulators, Wgmma
from numbafp4.kernels.gemm.pipeline import Pipeline, Region, Slot
from numbafp4.kernels.gemm.problem import Role, Work
from numbafp4.kernels.gemm.scaling import ONES, ChannelScaleLoader, TokenScaleLoader, promote
from numbafp4.kernels.grid import udiv


@dataclass(frozen=True)
class Promoter:
    """Adds a k_tile's sums to the float32 totals, under whichever scales the stage holds."""

    m: int
    channels: ChannelScaleLoader | None
    tokens: TokenScaleLoader | None

    @device
    def read(self, slot: Slot, k_tile: Int, role: Role, token_scales: Any) -> tuple:
        """Fill `token_scales`, and return the scales of the thread's channels."""
        channel_scales = self.channels.read(slot, k_tile, role) if self.channels else ONES
        if self.tokens:
            self.tokens.read(slot, k_tile, role, token_scales)
        return channel_scales

    @device
    def add(self, promoted_acc: Any, acc: Any, channel_scales: tuple, token_scales: Any) -> None:
        for group in unrolled(self.m // 8):
            sums = tuple(acc[4 * group + i] for i in unrolled(4))
            tokens = (token_scales[2 * group], token_scales[2 * group + 1]) if self.tokens else ONES
            promote(promoted_acc, 4 * group, sums, channel_scales, tokens)


@dataclass(frozen=True)
class Mainloop:
    """Decodes each k_tile, multiplies it and waits.

    Two other warpgroups are enough to keep the tensor cores busy meanwhile.
    """

    pipeline: Pipeline
    x: Region
    w: Region
    weights: WeightRuns
    mma: Wgmma
    acc: Accumulators
    promoter: Promoter | None

    @device
    def run(self, work: Work, role: Role, slot: Slot, totals: Any) -> Slot:
        """Sum the tile into `totals`, and return the slot after its last."""
        tile, promoter = self.pipeline.tile, self.promoter
        acc = registers(self.acc.count, self.acc.dtype) if promoter else totals
        token_scales = registers(tile.m // 4, np.float32)
        width, remaining = self.start(work, acc, totals)
        while True:
            self.pipeline.wait(slot)
            for turn in unrolled(tile.k_tiles // tile.split_k):
                k_tile = turn * tile.split_k + role.split
                if (tile.split_k == 1 and turn == 0) or k_tile < remaining:
                    self.mma.start(
                        acc, self.operands(slot, k_tile, role), self.descriptor(slot, turn, role), width
                    )
                    wgmma.wait()
                    self.mma.pin(acc)
                    if promoter:
                        promoter.add(
                            totals, acc, promoter.read(slot, k_tile, role, token_scales), token_scales
                        )
            self.pipeline.release(slot, role.thread)
            slot, remaining = self.pipeline.advance(slot), i32(remaining - tile.k_tiles)
            if remaining <= 0:
                return slot

    @device
    def start(self, work: Work, acc: Any, totals: Any) -> tuple[Int, Int]:
        """Clear the sums. Return which width the tile's rows need, and its k_tiles."""
        self.acc.clear(acc)
        self.mma.pin(acc)
        if self.promoter:
            self.acc.clear(totals)
        return udiv(work.rows - 1, self.pipeline.tile.m_step), i32(work.k_end - work.k_start)

    @device
    def fragment(self, slot: Slot, k_tile: Int, role: Role) -> tuple[Int, Int, Int]:
        start, n_blocks = self.w.address(slot, k_tile), self.pipeline.tile.n_blocks
        return self.weights.fragment(start, role.n_block, n_blocks, role.thread)

    @device
    def operands(self, slot: Slot, k_tile: Int, role: Role) -> tuple:
        return self.weights.decoder.operands(*self.fragment(slot, k_tile, role))

    @device
    def descriptor(self, slot: Slot, turn: int, role: Role) -> Int:
        step = self.pipeline.tile.split_k * self.x.k_tile_bytes >> 4
        return wgmma.describe_rows(self.x.address(slot, role.split)) + turn * step


@dataclass(frozen=True)
class PrefetchingMainloop(Mainloop):
    """Loads the next weights while sums are promoted. It suits stages of one k_tile with no decoding."""

    @device
    def run(self, work: Work, role: Role, slot: Slot, totals: Any) -> Slot:
        pipeline, promoter = self.pipeline, self.promoter
        acc = registers(self.acc.count, self.acc.dtype) if promoter else totals
        token_scales = registers(pipeline.tile.m // 4, np.float32)
        operands = self.operands(slot, 0, role)  # the first stage has landed, since it announced the work
        width, remaining = self.start(work, acc, totals)
        while True:
            following = pipeline.advance(slot)
            self.mma.start(acc, operands, self.descriptor(slot, 0, role), width)
            if remaining > 1:
                pipeline.wait(following)
            ahead = Slot(select(remaining > 1, following.stage, slot.stage), slot.phase)
            wgmma.wait()
            self.mma.pin(acc)
            if promoter:
                channel_scales = promoter.read(slot, 0, role, token_scales)
            operands = self.operands(ahead, 0, role)
            if promoter:
                promoter.add(totals, acc, channel_scales, token_scales)
            pipeline.release(slot, role.thread)
            slot, remaining = following, i32(remaining - 1)
            if remaining <= 0:
                return slot


@dataclass(frozen=True)
class OverlappingMainloop(Mainloop):
    """Decodes a stage's second k_tile under the multiplies of its first, for tiles with few warpgroups.

    Across stages, ptxas would wait after every multiply.
    """

    @device
    def run(self, work: Work, role: Role, slot: Slot, acc: Any) -> Slot:
        tile = self.pipeline.tile
        width, remaining = self.start(work, acc, acc)
        while remaining > 0:
            self.pipeline.wait(slot)
            if role.split + tile.split_k < remaining:
                self.multiply(slot, role, width, 2, acc)
            elif tile.split_k == 1 or role.split < remaining:
                self.multiply(slot, role, width, 1, acc)
            self.pipeline.release(slot, role.thread)
            slot, remaining = self.pipeline.advance(slot), i32(remaining - tile.k_tiles)
        return slot

    @device
    def multiply(self, slot: Slot, role: Role, width: Int, turns: int, acc: Any) -> None:
        for turn in unrolled(2):
            if turn < turns:
                operands = self.operands(slot, turn * self.pipeline.tile.split_k + role.split, role)
                self.mma.start(acc, operands, self.descriptor(slot, turn, role), width)
        wgmma.wait()
        self.mma.pin(acc)
