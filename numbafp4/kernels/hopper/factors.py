"""Factors that change along K go through the ring, since a load from L2 takes longer than a line.

A line has those of its channels, in the parts that its weights have for SwiGLU, and then those of its tokens.
"""

import functools
from collections.abc import Callable
from typing import Any

from numbafp4.arithmetic.primitives import Int, float_of, i32
from numbafp4.compat import inline
from numbafp4.kernels.hopper.ring import ring_for
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.slabs import STRIP
from numbafp4.kernels.tensor.lines import seating
from numbafp4.kernels.tensor.scaling import NO_FACTORS, place_of, promote, span_finder
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.ptx import asynchronous as tma
from numbafp4.ptx.memory import load_words
from numbafp4.ptx.warp import sync_warp
from numbafp4.unroll import collect, fold, map_groups

_load_two, _load_four = load_words("shared", 2), load_words("shared", 4)


def channel_copier(tile: HopperTile, variant: Variant) -> Callable[..., None]:
    """`copy(stage, problem, work, line, count)`, in one lane."""
    factor_line, full, span_of = ring_for(tile).factor_line, ring_for(tile).full, span_finder(variant)
    joins_halves, width = variant.joins_halves, STRIP >> variant.joins_halves
    part_bytes = 4 * width * tile.strips

    @inline
    def copy_line(i: Int, place: Any, context: Any) -> Any:
        stage, line, count, size, n = context
        if i == 0 or i < count:
            target, source = factor_line(stage, i), place.w + 4 * span_of(line + i) * place.w_step
            tma.copy_bytes(target, source, size, full(stage), tma.cache_policy(0))
            if joins_halves:
                tma.copy_bytes(target + part_bytes, source + 2 * n, size, full(stage), tma.cache_policy(0))
        return place

    copy_stage = fold(copy_line, tile.depth)

    @inline
    def copy(stage: Int, problem: Any, work: Any, line: Int, count: Int) -> None:
        place = place_of(problem.factors, work.expert, work.strip * width, 0)
        copy_stage(place, (stage, line, count, i32(4 * width * work.strips), problem.output.n))

    return copy


def token_copier(tile: HopperTile, variant: Variant) -> Callable[..., None]:
    """`copy(stage, factors, row, line, count, lane)`, in a warp.

    A tile starts at any row, so they come a word at a time. A consumer's four of every 16 are put together.
    """
    factor_line, full, span_of = ring_for(tile).factor_line, ring_for(tile).full, span_finder(variant)
    tokens, offset = tile.tokens, tile.factor_bytes - 4 * tile.tokens

    @inline
    def copy_word(turn: Int, source: Int, context: Any) -> Int:
        target, lane = context
        if 32 * turn + 32 <= tokens or lane < 16:
            tma.copy_word(target + 128 * turn, source + 128 * turn)
        return source

    copy_words = fold(copy_word, -(-tokens // 32))

    @inline
    def copy_line(i: Int, start: Int, context: Any) -> Int:
        stage, step, line, count, lane = context
        if i == 0 or i < count:
            place = lane & 0b10001 | (lane & 0b110) << 1 | (lane & 0b1000) >> 2
            copy_words(start + span_of(line + i) * step, (factor_line(stage, i) + offset + 4 * place, lane))
        return start

    copy_stage = fold(copy_line, tile.depth)

    @inline
    def copy(stage: Int, factors: Any, row: Int, line: Int, count: Int, lane: Int) -> None:
        copy_stage(factors.x + 4 * (row + lane), (stage, 4 * factors.x_step, line, count, lane))
        tma.barrier_expect_words(full(stage))
        sync_warp()

    return copy


@functools.cache
def promoter(tile: HopperTile, variant: Variant) -> tuple[Callable[[Int, Any], Any], Callable[..., tuple]]:
    """`factors = read(factor_line, role)`, and then `totals = add(totals, sums, factors)`."""
    by_token, by_channel, seat_of = variant.promotes_by_token, variant.promotes_by_channel, seating(variant)
    strips, width, offset = tile.strips, STRIP >> variant.joins_halves, tile.factor_bytes - 4 * tile.tokens

    @inline
    def read_sixteen(index: Int, start: Int) -> tuple:
        if not by_token:
            return NO_FACTORS, NO_FACTORS
        a, b, c, d = _load_four(start + 64 * index)
        return (float_of(a), float_of(b)), (float_of(c), float_of(d))

    read_tokens = collect(read_sixteen, -(-tile.tokens // 16))

    @inline
    def read(line: Int, role: Any) -> tuple:
        channels = NO_FACTORS
        if by_channel:
            part, reader = seat_of(role.thread)
            a, b = _load_two(line + i32(4 * width * (part * strips + role.strip) + 8 * (reader >> 2)))
            channels = float_of(a), float_of(b)
        return channels, read_tokens(line + offset + 16 * (role.thread & 3))

    @inline
    def add_eight(index: Int, totals: tuple, context: Any) -> tuple:
        (sums, (channels, tokens)), at = context, 4 * index
        return promote(totals, (sums[at], sums[at + 1], sums[at + 2], sums[at + 3]), channels, tokens[index])

    add_all = map_groups(add_eight, 4, tile.tokens // 8)
    return read, inline(lambda totals, sums, factors: add_all(totals, (sums, factors)))
