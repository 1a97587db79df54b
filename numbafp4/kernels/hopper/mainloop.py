"""The consumer's loop along K."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32, select
from numbafp4.compat import inline
from numbafp4.kernels.grid import quotient
from numbafp4.kernels.hopper.factors import promoter
from numbafp4.kernels.hopper.ring import Position, ring_for
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.tensor.decode import line_decoder
from numbafp4.kernels.tensor.teams import Role
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.ptx import wgmma
from numbafp4.ptx.assembly import F32
from numbafp4.ptx.asynchronous import barrier_wait
from numbafp4.ptx.warp import sync_warp
from numbafp4.unroll import fold


@functools.cache
def mainloop(tile: HopperTile, variant: Variant, careful: bool) -> Callable[..., tuple[tuple, Position]]:
    """`sums, position = run(role, rows, lines, position)`.

    The first stage has landed already. A warpgroup waits for each line's multiplies, and the others keep the
    tensor cores busy while it decodes. Decoding under its own multiplies is no faster.
    """
    ring = ring_for(tile)
    x_line, w_line, factor_line = ring.x_line, ring.w_line, ring.factor_line
    full, release, advance = ring.full, ring.release, ring.advance
    depth, step, teams, promotes = tile.depth, tile.step, tile.teams, variant.promotes
    decode = line_decoder(variant, tile.strips, careful)
    # Models rarely have the weights that need care, so one width is enough for them.
    multiply = wgmma.multiply(tile.widths[-1:] if careful else tile.widths, variant.operand_types, promotes)
    pin = wgmma.pin(F32 * (tile.tokens // 2))
    zeros, x_step = (np.float32(0),) * (tile.tokens // 2), teams * tile.x_line_bytes >> 4
    part_bytes, factors_vary = variant.part_bytes, variant.factors_vary
    read_factors, promote = promoter(tile, variant)

    @inline
    def one_line(turn: Int, state: tuple, context: Any) -> tuple:
        """`totals` is a placeholder unless sums are promoted."""
        (sums, totals), (role, width, remaining, stage) = state, context
        line = turn * teams + role.team
        if (teams > 1 or turn > 0) and line >= remaining:
            return state
        weights = decode(w_line(stage, line) + role.strip * part_bytes, role.thread)
        sums = multiply(sums, weights, wgmma.describe_rows(x_line(stage, role.team)) + turn * x_step, width)
        wgmma.wait()
        sums = pin(sums)
        if promotes:
            totals = promote(totals, sums, read_factors(factor_line(stage, line), role))
        return sums, totals

    one_stage = fold(one_line, depth // teams)

    @inline
    def run(role: Any, rows: Int, lines: Int, position: Position) -> tuple[tuple, Position]:
        state, width, remaining = (pin(zeros), zeros), quotient(rows - 1, step), lines
        while True:
            stage, phase = position
            barrier_wait(full(stage), phase)
            state = one_stage(state, (role, width, remaining, stage))
            if teams > 1 or factors_vary:
                sync_warp()  # a lane may be behind, unless the last thing that it did was to multiply
            release(stage, role.thread)
            remaining, position = i32(remaining - depth), advance(position)
            if remaining <= 0:
                return state[1] if promotes else state[0], position

    @inline
    def run_ahead(role: Any, rows: Int, lines: Int, position: Position) -> tuple[tuple, Position]:
        """Promoting leaves no time to wait for shared memory, so the next line's weights load meanwhile."""
        sums, totals, width = pin(zeros), zeros, quotient(rows - 1, step)
        weights = decode(w_line(position[0], 0) + role.strip * part_bytes, role.thread)
        while True:
            stage, position, lines = position[0], advance(position), i32(lines - 1)
            sums = multiply(sums, weights, wgmma.describe_rows(x_line(stage, 0)), width)
            if lines > 0:
                barrier_wait(full(position[0]), position[1])
            wgmma.wait()
            sums, factors = pin(sums), read_factors(factor_line(stage, 0), role)
            following = select(lines > 0, position[0], stage)
            weights = decode(w_line(following, 0) + role.strip * part_bytes, role.thread)
            totals = promote(totals, sums, factors)
            sync_warp()
            release(stage, role.thread)
            if lines <= 0:
                return totals, position

    return run_ahead if variant.fp8 and depth == 1 else run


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
