"""A Hopper consumer's loop along K."""

from dataclasses import dataclass
from typing import Any, NamedTuple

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


class Stretch(NamedTuple):
    """Some k_tiles that a tile's warpgroups sum in one go."""

    k_tiles: Int
    width: Int  # which of the multiply's
    restarts: Int  # from zero, and not from the sums so far
    offsets: tuple  # for a decoder that takes any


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
        acc = registers(self.acc.count, self.acc.dtype) if self.promoter else totals
        width, count = self.start(work, acc, totals)
        return self.sum(Stretch(count, width, i32(1 if self.promoter else 0), ()), role, slot, acc, totals)

    @device
    def sum(self, stretch: Stretch, role: Role, slot: Slot, acc: Any, totals: Any) -> Slot:
        tile, promoter, (remaining, _, restarts, _) = self.pipeline.tile, self.promoter, stretch
        token_scales = registers(tile.m // 4, np.float32)
        while True:
            self.pipeline.wait(slot)
            for turn in unrolled(tile.k_tiles // tile.split_k):
                k_tile = turn * tile.split_k + role.split
                if (tile.split_k == 1 and turn == 0) or k_tile < remaining:
                    self.multiply(stretch, role, slot, turn, restarts, acc)
                    wgmma.wait()
                    self.mma.pin(acc)
                    if promoter:
                        promoter.add(
                            totals, acc, promoter.read(slot, k_tile, role, token_scales), token_scales
                        )
                    else:
                        restarts = i32(0)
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
    def multiply(self, stretch: Stretch, role: Role, slot: Slot, turn: int, restarts: Int, acc: Any) -> None:
        """Decode one of the warpgroup's k_tiles in a stage, and start its multiplies."""
        place = self.fragment(slot, turn * self.pipeline.tile.split_k + role.split, role)
        operands = self.weights.decoder.operands(*(place + stretch.offsets))
        self.mma.start(acc, operands, self.descriptor(slot, turn, role), stretch.width, restarts)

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
    """Decodes a stage's second k_tile under the multiplies of its first, and then waits for both."""

    @device
    def sum(self, stretch: Stretch, role: Role, slot: Slot, acc: Any, totals: Any) -> Slot:
        tile, remaining = self.pipeline.tile, stretch.k_tiles
        while remaining > 0:
            self.pipeline.wait(slot)
            if role.split + tile.split_k < remaining:
                self.finish(stretch, role, slot, 2, acc)
            elif tile.split_k == 1 or role.split < remaining:
                self.finish(stretch, role, slot, 1, acc)
            self.pipeline.release(slot, role.thread)
            slot, remaining = self.pipeline.advance(slot), i32(remaining - tile.k_tiles)
        return slot

    @device
    def finish(self, stretch: Stretch, role: Role, slot: Slot, turns: int, acc: Any) -> None:
        self.multiply(stretch, role, slot, 0, i32(0), acc)
        if turns > 1:
            self.multiply(stretch, role, slot, 1, i32(0), acc)
        wgmma.wait()
        self.mma.pin(acc)


@dataclass(frozen=True)
class StreamingMainloop(Mainloop):
    """Decodes every k_tile under the multiplies of the one before, so that one warpgroup leaves no gaps.

    A stage has one or two of a warpgroup's k_tiles. Two multiplies in flight need registers of their own, and
    nothing warns if they share them. So the loop's two turns are written out: LLVM might not unroll them.
    It also starts with none in flight, or else ptxas would wait after every multiply. An odd k_tile leaves
    from the middle, since a third copy of the multiply's widths would double ptxas's time.
    """

    @device
    def sum(self, stretch: Stretch, role: Role, slot: Slot, acc: Any, totals: Any) -> Slot:
        tile, pipeline, (remaining, _, restarts, _) = self.pipeline.tile, self.pipeline, stretch
        busy, has_started = slot, False
        while role.split < remaining:
            pipeline.wait(slot)
            self.multiply(stretch, role, slot, 0, restarts, acc)
            wgmma.wait_for_earlier()
            if has_started:
                pipeline.release(busy, role.thread)
            busy, slot, has_started = slot, pipeline.advance(slot), True
            if role.split + tile.split_k >= remaining:
                remaining = i32(remaining - tile.k_tiles)
                break
            if tile.k_tiles > tile.split_k:
                self.multiply(stretch, role, busy, 1, i32(0), acc)
                wgmma.wait_for_earlier()
            else:
                pipeline.wait(slot)
                self.multiply(stretch, role, slot, 0, i32(0), acc)
                wgmma.wait_for_earlier()
                pipeline.release(busy, role.thread)
                busy, slot = slot, pipeline.advance(slot)
            remaining, restarts = i32(remaining - 2 * tile.split_k), i32(0)
        wgmma.wait()
        self.mma.pin(acc)
        if has_started:
            pipeline.release(busy, role.thread)
        if tile.split_k > 1 and remaining > 0:  # the last stage has k_tiles only for other warpgroups
            pipeline.wait(slot)
            pipeline.release(slot, role.thread)
            slot = pipeline.advance(slot)
        return slot
