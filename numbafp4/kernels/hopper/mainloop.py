"""The consumer's loop along K."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32, select
from numbafp4.device.ptx import wgmma
from numbafp4.device.ptx.assembly import B32, F32
from numbafp4.device.ptx.asynchronous import barrier_wait
from numbafp4.device.specialise import inline
from numbafp4.kernels.grid import quotient
from numbafp4.kernels.hopper.factors import promoter
from numbafp4.kernels.hopper.ring import Position, ring_for
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.tensor.decode import line_decoder
from numbafp4.kernels.tensor.teams import Role
from numbafp4.kernels.tensor.variant import Variant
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
    multiply = wgmma.multiply(tile.widths[-1:] if careful else tile.widths, variant.types, promotes)
    pin = wgmma.pin((B32 if variant.types.is_integer else F32) * (tile.tokens // 2))
    zeros, x_step = (variant.zero,) * (tile.tokens // 2), teams * tile.x_line_bytes >> 4
    part_bytes = variant.part_bytes
    read_factors, promote = promoter(tile, variant)

    # Promoting leaves no time to wait for shared memory, so the next line's weights load meanwhile.
    loads_ahead = not variant.decodes and depth == 1
    load = inline(
        lambda stage, line, role: decode(w_line(stage, line) + role.strip * part_bytes, role.thread)
    )
    no_weights = (np.int32(0),) * 16

    @inline
    def one_line(turn: Int, state: tuple, context: Any) -> tuple:
        """`totals` and `ahead` are placeholders where they are not used."""
        (sums, totals, ahead), (role, width, remaining, stage, following) = state, context
        line = turn * teams + role.team
        if (teams > 1 or turn > 0) and line >= remaining:
            return state
        rows = wgmma.describe_rows(x_line(stage, role.team)) + turn * x_step
        sums = multiply(sums, ahead if loads_ahead else load(stage, line, role), rows, width)
        if loads_ahead and remaining > 1:
            barrier_wait(full(following[0]), following[1])
        wgmma.wait()
        sums = pin(sums)
        factors = read_factors(factor_line(stage, line), role)
        if loads_ahead:
            ahead = load(select(remaining > 1, following[0], stage), 0, role)
        return sums, promote(totals, sums, factors) if promotes else totals, ahead

    one_stage = fold(one_line, depth // teams)

    @inline
    def run(role: Any, rows: Int, lines: Int, position: Position) -> tuple[tuple, Position]:
        ahead = load(position[0], 0, role) if loads_ahead else no_weights
        state, width, remaining = (pin(zeros), zeros, ahead), quotient(rows - 1, step), lines
        while True:
            (stage, phase), position = position, advance(position)
            if not loads_ahead:
                barrier_wait(full(stage), phase)
            state = one_stage(state, (role, width, remaining, stage, position))
            release(stage, role.thread)
            remaining = i32(remaining - depth)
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
            release(position[0], role.thread)
            lines, position = i32(lines - depth), advance(position)
        return position

    return run
