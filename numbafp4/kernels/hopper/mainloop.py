"""The consumer's loop along K."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.primitives import Int, float_of, i32
from numbafp4.compat import inline
from numbafp4.kernels.grid import quotient
from numbafp4.kernels.hopper.ring import Position, ring_for
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.tensor.decode import line_decoder
from numbafp4.kernels.tensor.scaling import NO_FACTORS, channel_factors, promote, span_finder
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.ptx import wgmma
from numbafp4.ptx.assembly import F32
from numbafp4.ptx.asynchronous import barrier_wait
from numbafp4.ptx.memory import load_words
from numbafp4.ptx.warp import sync_warp
from numbafp4.unroll import fold, map_groups

_load_factors = load_words("shared", 4)


class Role(NamedTuple):
    """A consumer warpgroup takes one strip of a tile, and its team's share of the lines along K."""

    strip: Int
    team: Int
    thread: Int


@functools.cache
def mainloop(tile: HopperTile, variant: Variant, careful: bool) -> Callable[..., tuple[tuple, Position]]:
    """`sums, position = run(role, rows, lines, place, position)`, where `place` is that of the factors.

    A warpgroup waits for each line's multiplies, and the others keep the tensor cores busy while it
    decodes. Decoding ahead within a warpgroup is no faster, and takes twice the jumps.
    """
    ring = ring_for(tile)
    x_line, w_line, factor_line = ring.x_line, ring.w_line, ring.factor_line
    full, release, advance = ring.full, ring.release, ring.advance
    depth, step, teams, promotes = tile.depth, tile.step, tile.teams, variant.promotes
    decode, span_of = line_decoder(variant, tile.strips, careful), span_finder(variant)
    # Models rarely have the weights that need care, so one width is enough for them.
    multiply = wgmma.multiply(tile.widths[-1:] if careful else tile.widths, variant.operand_types, promotes)
    pin = wgmma.pin(F32 * (tile.tokens // 2))
    zeros, x_step = (np.float32(0),) * (tile.tokens // 2), teams * tile.x_line_bytes >> 4
    part_bytes, factors_vary, by_token = variant.part_bytes, variant.factors_vary, variant.promotes_by_token

    @inline
    def promote_sixteen(index: Int, totals: tuple, context: Any) -> tuple:
        sums, channels, staged = context
        at, low, high = 8 * index, NO_FACTORS, NO_FACTORS
        if by_token:
            a, b, c, d = _load_factors(staged + 64 * index)
            low, high = (float_of(a), float_of(b)), (float_of(c), float_of(d))
        first = promote(totals[:4], (sums[at], sums[at + 1], sums[at + 2], sums[at + 3]), channels, low)
        return first + promote(
            totals[4:], (sums[at + 4], sums[at + 5], sums[at + 6], sums[at + 7]), channels, high
        )

    promote_all = map_groups(promote_sixteen, 8, tile.tokens // 16)

    @inline
    def one_line(turn: Int, state: tuple, context: Any) -> tuple:
        """`totals` is a placeholder unless sums are promoted."""
        (sums, totals), (role, width, remaining, stage, lines, place) = state, context
        line = turn * teams + role.team
        if (teams > 1 or turn > 0) and line >= remaining:
            return state
        channels = channel_factors(place, span_of(lines - remaining + line)) if factors_vary else NO_FACTORS
        weights = decode(w_line(stage, line) + role.strip * part_bytes, role.thread)
        sums = multiply(sums, weights, wgmma.describe_rows(x_line(stage, role.team)) + turn * x_step, width)
        wgmma.wait()
        sums = pin(sums)
        if promotes:
            totals = promote_all(totals, (sums, channels, factor_line(stage, line) + 16 * (role.thread & 3)))
        return sums, totals

    one_stage = fold(one_line, depth // teams)

    @inline
    def run(role: Any, rows: Int, lines: Int, place: Any, position: Position) -> tuple[tuple, Position]:
        state, width, remaining = (pin(zeros), zeros), quotient(rows - 1, step), lines
        while True:
            stage, phase = position
            barrier_wait(full(stage), phase)
            state = one_stage(state, (role, width, remaining, stage, lines, place))
            if teams > 1 or by_token:
                sync_warp()  # a lane may be behind, unless the last thing that it did was to multiply
            release(stage, role.thread)
            remaining, position = i32(remaining - depth), advance(position)
            if remaining <= 0:
                return state[1] if promotes else state[0], position

    return run


@functools.cache
def idle_loop(tile: HopperTile) -> Callable[[Role, Int, Position], Position]:
    """`position = run(role, lines, position)` keeps the ring turning when a tile has no strip to spare."""
    ring, depth = ring_for(tile), tile.depth
    full, release, advance = ring.full, ring.release, ring.advance

    @inline
    def run(role: Any, lines: Int, position: Position) -> Position:
        while lines > 0:
            barrier_wait(full(position[0]), position[1])
            sync_warp()  # a lane left behind would miss this phase, and wait for good
            release(position[0], role.thread)
            lines, position = i32(lines - depth), advance(position)
        return position

    return run
