"""The consumer's loop along K."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.compat import inline
from numbafp4.kernels.grid import quotient
from numbafp4.kernels.hopper.decode import block_decoder, load_slab
from numbafp4.kernels.hopper.pipeline import Position, ring_for
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.slabs import SLAB_BYTES
from numbafp4.ptx import wgmma
from numbafp4.ptx.assembly import F32
from numbafp4.ptx.asynchronous import barrier_arrive_if, barrier_wait
from numbafp4.ptx.warp import sync_warp
from numbafp4.unroll import fold


class Role(NamedTuple):
    """A consumer warpgroup takes one strip of a tile, and its team's share of the slabs along K."""

    strip: Int
    team: Int
    thread: Int


@functools.cache
def mainloop(tile: HopperTile, large_scales: bool) -> Callable[..., tuple[tuple, Position]]:
    """`sums, position = run(role, rows, slabs, position)`.

    A warpgroup waits for each slab's multiplies, and the others keep the tensor cores busy while it
    decodes. Decoding ahead within a warpgroup is no faster, and takes twice the jumps.
    """
    x_slab, w_slab, full, empty, advance = ring_for(tile)[:5]
    depth, step, teams = tile.depth, tile.step, tile.teams
    decode_first, decode_second = block_decoder(0, large_scales), block_decoder(1, large_scales)
    # Large scales need weights of 16 or more, which models rarely have: one width is enough for them.
    multiply = wgmma.multiply_bf16(tile.widths[-1:] if large_scales else tile.widths, steps=4)
    pin, zeros = wgmma.pin(F32 * (tile.tokens // 2)), (np.float32(0),) * (tile.tokens // 2)
    x_step = teams * tile.x_slab_bytes >> 4

    @inline
    def one_slab(turn: Int, sums: tuple, context: Any) -> tuple:
        role, width, remaining, stage = context
        slab = turn * teams + role.team
        if (teams > 1 or turn > 0) and slab >= remaining:
            return sums
        words, scales = load_slab(w_slab(stage, slab) + role.strip * SLAB_BYTES, role.thread)
        weights = decode_first(words, scales) + decode_second(words, scales)
        x = wgmma.describe_rows(x_slab(stage, role.team)) + turn * x_step
        sums = multiply(sums, weights, x, width)
        wgmma.wait()
        return pin(sums)

    one_stage = fold(one_slab, depth // teams)

    @inline
    def run(role: Any, rows: Int, slabs: Int, position: Position) -> tuple[tuple, Position]:
        sums, width = pin(zeros), quotient(rows - 1, step)
        while True:
            stage, phase = position
            barrier_wait(full(stage), phase)
            sums = one_stage(sums, (role, width, slabs, stage))
            if teams > 1:
                sync_warp()  # a team with no slab here has met no multiply, and a lane may be behind
            barrier_arrive_if(empty(stage), i32(role.thread & 31 == 0))
            slabs, position = i32(slabs - depth), advance(position)
            if slabs <= 0:
                return sums, position

    return run


@functools.cache
def idle_loop(tile: HopperTile) -> Callable[[Role, Int, Position], Position]:
    """`position = run(role, slabs, position)` keeps the ring turning when a tile has no strip to spare."""
    full, empty, advance = ring_for(tile)[2:5]
    depth = tile.depth

    @inline
    def run(role: Any, slabs: Int, position: Position) -> Position:
        while slabs > 0:
            barrier_wait(full(position[0]), position[1])
            sync_warp()  # a lane left behind would miss this phase, and wait for good
            barrier_arrive_if(empty(position[0]), i32(role.thread & 31 == 0))
            slabs, position = i32(slabs - depth), advance(position)
        return position

    return run
