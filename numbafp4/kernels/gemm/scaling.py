"""Float32 scales of channels and of tokens, and promoting sums under those that change along K.

An operand's scales are applied as each k_tile's sums are promoted if they change along K, and otherwise after
the loop. On Hopper the former go through the pipeline, since a load from L2 outlasts a k_tile.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Float, Int, bits_of, ceil_div, float_of, i32, minimum
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx.memory import load_words, store_words
from numbafp4.device.ptx.mma import load_matrices
from numbafp4.device.specialise import device, inline, registers, unrolled
from numbafp4.kernels.gemm.layout import ATOM_N
from numbafp4.kernels.gemm.pipeline import Pipeline, Region, Slot
from numbafp4.kernels.gemm.problem import Fp32Scales, Params, Role, Work, seat

ONES = (np.float32(1), np.float32(1))


@dataclass(frozen=True)
class Promotion:
    """Each k_tile's sums are added to float32 totals, under these operands' scales.

    FP8 multiplies need this even with no scales, since their own sums keep only about 14 bits.
    """

    by_channel: bool = False
    by_token: bool = False
    span_shift: int = 0  # a span of K under one scale is `1 << span_shift` k_tiles


@inline
def channel_scales(scales: Fp32Scales, expert: Int, span: Int, channel: Int) -> tuple[Float, Float]:
    first, second = load_words("global", 2)(channel_address(scales, expert, span, channel))
    return float_of(first), float_of(second)


@inline
def channel_address(scales: Fp32Scales, expert: Int, span: Int, channel: Int) -> Int:
    return scales.channels + 4 * i32(expert * scales.expert_step + span * scales.channel_span_step + channel)


@inline
def token_scale(params: Params, span: Int, row: Int) -> Float:
    """A tile asks for all its width, so rows past the last get the last one's."""
    scales, row = params.scales, minimum(row, params.problem.rows - 1)
    address = scales.tokens + 4 * i32(span * scales.token_span_step + row * scales.token_step)
    return float_of(load_words("global", 1)(address)[0])


@inline
def token_place(row: Int) -> Int:
    """Return where a stage holds the scale of one of 32 rows. Of each eight, the even ones go first."""
    return row & 0b11000 | (row & 1) << 2 | (row & 6) >> 1


@inline
def promote(promoted_acc: Any, at: int, sums: tuple, channels: tuple, tokens: tuple) -> None:
    """Add the sums for eight tokens, under the scales of the thread's two channels and two tokens."""
    for i in unrolled(4):
        promoted_acc[at + i] += sums[i] * tokens[i % 2] * channels[i // 2]


@dataclass(frozen=True)
class ChannelScaleLoader:
    """Copies a k_tile's scales for the tile's channels, one half of N after the other if there are two."""

    region: Region
    n_blocks: int
    halves: int
    span_shift: int
    is_read_once: bool  # in a tile's first k_tile

    @device
    def load(self, params: Params, work: Work, k_tile: Int, target: Int, barrier: Int) -> None:
        width = ATOM_N // self.halves
        source = channel_address(params.scales, work.expert, k_tile >> self.span_shift, work.n_block * width)
        for half in unrolled(self.halves):
            place, size = target + half * 4 * width * self.n_blocks, 4 * width * work.n_blocks
            tma.copy_bytes(place, source + half * 2 * params.problem.n, size, barrier, tma.cache_policy(0))

    @device
    def read(self, slot: Slot, k_tile: Int, role: Role) -> tuple[Float, Float]:
        half, reader = seat(role.thread, self.halves)
        own = 4 * ATOM_N // self.halves * (half * self.n_blocks + role.n_block) + 8 * (reader >> 2)
        first, second = load_words("shared", 2)(self.region.address(slot, k_tile) + i32(own))
        return float_of(first), float_of(second)


@dataclass(frozen=True)
class TokenScaleLoader:
    """Feeds a k_tile's scales for the tile's tokens, from the three warps beside the producer's.

    A tile starts at any row, so they come a word at a time.
    """

    region: Region
    pipeline: Pipeline
    span_shift: int

    def runs_of(self, tokens: int) -> int:
        return ceil_div(self.pipeline.tile.m, tokens)

    @device
    def feed(self, params: Params, work: Work, k_tile: Int, slot: Slot, lane: Int) -> None:
        """Fill one stage. The loads start before the stage is free."""
        tile, runs = self.pipeline.tile, self.runs_of(32)
        own = registers(tile.k_tiles * runs, np.float32)
        for i in unrolled(tile.k_tiles):
            span = minimum(self.pipeline.k_tile_at(work, k_tile, i), work.k_end - 1) >> self.span_shift
            for run in unrolled(runs):
                own[i * runs + run] = token_scale(params, span, work.row + lane + 32 * run)
        self.pipeline.acquire(slot)
        place = token_place(lane)
        for i in unrolled(tile.k_tiles):
            target = i32(self.region.address(slot, i) + 4 * place)
            for run in unrolled(runs):
                if 32 * run + 32 <= tile.m or lane < 16:
                    store_words("shared", 1)(target + 128 * run, (bits_of(own[i * runs + run]),))
        tma.barrier_arrive(self.pipeline.full(slot))

    @device
    def read(self, slot: Slot, k_tile: Int, role: Role, scales: Any) -> None:
        """Fill `scales` with the thread's two for every eight tokens."""
        start = self.region.address(slot, k_tile) + i32(16 * (role.thread >> 3 & 3))
        for run in unrolled(self.runs_of(16)):
            words = load_matrices(start + 64 * run)  # quicker here than a plain load of four words
            for i in unrolled(4):
                scales[4 * run + i] = float_of(words[i])
