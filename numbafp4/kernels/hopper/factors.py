"""Factors that change along K go through the ring, since a load from L2 takes longer than a line.

A line has those of its channels, in the parts that its weights have for SwiGLU, and then those of its tokens.
Where a strip's channels share a factor, it has only their products with each strip's: half the multiplies.
"""

import functools
from collections.abc import Callable
from typing import Any

from numbafp4.arithmetic.primitives import Int, bits_of, float_of, i32, minimum
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.mma import load_matrices
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import ATOM_N
from numbafp4.kernels.grid import quotient
from numbafp4.kernels.hopper.ring import Position, ring_for
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.tensor.lines import seating
from numbafp4.kernels.tensor.scaling import NO_FACTORS, place_of, promote, span_finder, token_factor
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.unroll import collect, fold, for_each_group, map_groups

_load_one, _store_one = load_words("global", 1), store_words("shared", 1)
_load_two = load_words("shared", 2)


def channel_copier(tile: HopperTile, variant: Variant) -> Callable[..., None]:
    """`copy(stage, problem, work, line, count)`, in one lane."""
    factor_line, full, span_of = ring_for(tile).factor_line, ring_for(tile).full, span_finder(variant)
    joins_halves, width = variant.joins_halves, ATOM_N >> variant.joins_halves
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


def token_feeder(tile: HopperTile, variant: Variant) -> Callable[..., Position]:
    """`position = feed(problem, work, warp, lane, position)`, in warps 1 to 3, which share out the stages.

    A tile starts at any row, so factors come a word at a time. Of each eight, the even ones go first.
    """
    ring, span_of, joins = ring_for(tile), span_finder(variant), variant.joins_factors
    factor_line, full, empty, advance = ring.factor_line, ring.full, ring.empty, ring.advance
    tokens, depth, stage_bytes, offset = (
        tile.tokens,
        tile.depth,
        tile.stage_bytes,
        _tokens_start(tile, variant),
    )
    turns, tables = -(-tokens // 32), tile.strips if joins else 1

    @inline
    def load_strip(strip: Int, context: Any) -> tuple:
        place, span, last_strip = context
        if not joins:
            return NO_FACTORS[:1]
        return (
            float_of(_load_one(place.w + 4 * (span * place.w_step + minimum(strip, last_strip) * ATOM_N))[0]),
        )

    @inline
    def store_word(index: Int, target: Int, context: Any) -> Int:
        (of_strips, of_tokens), lane = context
        table, turn = index // turns, index % turns
        if 32 * turn + 32 <= tokens or lane < 16:
            _store_one(
                target + 4 * (table * tokens + 32 * turn), (bits_of(of_tokens[turn] * of_strips[table]),)
            )
        return target

    load_strips, store_all = collect(load_strip, tables), fold(store_word, tables * turns)
    load_tokens = collect(inline(lambda turn, c: (token_factor(c[0], c[1], 32 * turn),)), turns)

    @inline
    def load_line(i: Int, context: Any) -> tuple:
        place, line, lines, last_strip = context
        at = (place, span_of(minimum(line + i, lines - 1)), last_strip)
        return ((load_strips(at), load_tokens(at)),)

    @inline
    def store_line(i: Int, loaded: tuple, context: Any) -> None:
        stage, lane = context
        seat = lane & 0b11000 | (lane & 1) << 2 | (lane & 6) >> 1
        store_all(i32(factor_line(stage, i) + offset + 4 * seat), (loaded[0], lane))

    load_stage, store_stage = collect(load_line, depth), for_each_group(store_line, 1, depth)

    @inline
    def feed(problem: Any, work: Any, warp: Int, lane: Int, position: Position) -> Position:
        strip, line = minimum(work.strip, problem.strips - 1), i32(0)
        place = place_of(problem.factors, work.expert, strip * ATOM_N, work.row + lane)
        while line < problem.lines:
            stage, phase = position
            if quotient(stage - shared_base(), stage_bytes) % 3 == warp - 1:
                loaded = load_stage((place, line, problem.lines, i32(problem.strips - 1 - strip)))
                tma.barrier_wait(empty(stage), phase ^ 1)
                store_stage(loaded, (stage, lane))
                tma.barrier_arrive(full(stage))
            line, position = i32(line + depth), advance(position)
        return position

    return feed


def _tokens_start(tile: HopperTile, variant: Variant) -> int:
    return 0 if variant.joins_factors else tile.factor_bytes - 4 * tile.tokens


@functools.cache
def promoter(tile: HopperTile, variant: Variant) -> tuple[Callable[[Int, Any], Any], Callable[..., tuple]]:
    """`factors = read(factor_line, role)`, and then `totals = add(totals, sums, factors)`."""
    by_token, joins, seat_of = variant.promotes_by_token, variant.joins_factors, seating(variant)
    by_channel, table_bytes = variant.promotes_by_channel and not joins, 4 * tile.tokens * joins
    strips, width, offset = tile.strips, ATOM_N >> variant.joins_halves, _tokens_start(tile, variant)

    @inline
    def read_sixteen(index: Int, start: Int) -> tuple:
        if not by_token:
            return NO_FACTORS, NO_FACTORS
        a, b, c, d = load_matrices(start + 64 * index)  # quicker here than a plain load of four words
        return (float_of(a), float_of(b)), (float_of(c), float_of(d))

    read_tokens = collect(read_sixteen, -(-tile.tokens // 16))

    @inline
    def read(line: Int, role: Any) -> tuple:
        channels = NO_FACTORS
        if by_channel:
            part, reader = seat_of(role.thread)
            a, b = _load_two(line + i32(4 * width * (part * strips + role.strip) + 8 * (reader >> 2)))
            channels = float_of(a), float_of(b)
        return channels, read_tokens(
            line + i32(offset + role.strip * table_bytes + 16 * (role.thread >> 3 & 3))
        )

    @inline
    def add_eight(index: Int, totals: tuple, context: Any) -> tuple:
        (sums, (channels, tokens)), at = context, 4 * index
        return promote(totals, (sums[at], sums[at + 1], sums[at + 2], sums[at + 3]), channels, tokens[index])

    add_all = map_groups(add_eight, 4, tile.tokens // 8)
    return read, inline(lambda totals, sums, factors: add_all(totals, (sums, factors)))
