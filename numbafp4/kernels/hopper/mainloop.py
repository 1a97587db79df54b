"""The consumer's loop along K."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.compat import inline
from numbafp4.kernels.grid import quotient
from numbafp4.kernels.hopper.pipeline import Position, ring_for
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.tensor.decode import line_decoder
from numbafp4.kernels.tensor.scaling import promoter
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.ptx import wgmma
from numbafp4.ptx.assembly import F32
from numbafp4.ptx.asynchronous import barrier_arrive_if, barrier_wait
from numbafp4.ptx.warp import sync_warp
from numbafp4.unroll import fold, map_groups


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
    x_line, w_line, full, empty, advance = ring_for(tile, variant.slabs_per_line)[:5]
    depth, step, teams, promotes = tile.depth, tile.step, tile.teams, variant.promotes
    decode, (fetch, promote) = line_decoder(variant, careful), promoter(variant)
    # Models rarely have the weights that need care, so one width is enough for them.
    multiply = wgmma.multiply(tile.widths[-1:] if careful else tile.widths, variant.operand_types, promotes)
    pin, unset = wgmma.pin(F32 * (tile.tokens // 2)), wgmma.unset(F32 * (tile.tokens // 2))
    zeros, x_step = (np.float32(0),) * (tile.tokens // 2), teams * tile.x_line_bytes >> 4
    slab_bytes = variant.codes.slab_bytes
    part_bytes = tile.strips * slab_bytes

    @inline
    def promote_group(group: Int, totals: tuple, context: Any) -> tuple:
        sums, at = context[0], 4 * group
        return promote(group, totals, (sums[at], sums[at + 1], sums[at + 2], sums[at + 3]), context[1])

    promote_all = map_groups(promote_group, 4, tile.tokens // 8)

    @inline
    def one_line(turn: Int, totals: tuple, context: Any) -> tuple:
        role, width, remaining, stage, lines, place = context
        line = turn * teams + role.team
        if (teams > 1 or turn > 0) and line >= remaining:
            return totals
        slab, ready = w_line(stage, line) + role.strip * slab_bytes, fetch(place, lines - remaining + line)
        x = wgmma.describe_rows(x_line(stage, role.team)) + turn * x_step
        sums = multiply(
            unset() if promotes else totals, decode(slab, slab + part_bytes, role.thread), x, width
        )
        wgmma.wait()
        if promotes:
            return promote_all(totals, (pin(sums), ready))
        return pin(sums)

    one_stage = fold(one_line, depth // teams)

    @inline
    def run(role: Any, rows: Int, lines: Int, place: Any, position: Position) -> tuple[tuple, Position]:
        sums, width, remaining = pin(zeros), quotient(rows - 1, step), lines
        while True:
            stage, phase = position
            barrier_wait(full(stage), phase)
            sums = one_stage(sums, (role, width, remaining, stage, lines, place))
            if teams > 1:
                sync_warp()  # a team with no line here has met no multiply, and a lane may be behind
            barrier_arrive_if(empty(stage), i32(role.thread & 31 == 0))
            remaining, position = i32(remaining - depth), advance(position)
            if remaining <= 0:
                return sums, position

    return run


@functools.cache
def idle_loop(tile: HopperTile, variant: Variant) -> Callable[[Role, Int, Position], Position]:
    """`position = run(role, lines, position)` keeps the ring turning when a tile has no strip to spare."""
    full, empty, advance = ring_for(tile, variant.slabs_per_line)[2:5]
    depth = tile.depth

    @inline
    def run(role: Any, lines: Int, position: Position) -> Position:
        while lines > 0:
            barrier_wait(full(position[0]), position[1])
            sync_warp()  # a lane left behind would miss this phase, and wait for good
            barrier_arrive_if(empty(position[0]), i32(role.thread & 31 == 0))
            lines, position = i32(lines - depth), advance(position)
        return position

    return run
