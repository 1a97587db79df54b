"""The consumer's loop along K."""

import functools
from collections.abc import Callable

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.compat import inline
from numbafp4.kernels.hopper.decode import block_decoder, load_slab
from numbafp4.kernels.hopper.pipeline import Position, ring_for
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.slabs import SLAB_BYTES
from numbafp4.ptx import wgmma
from numbafp4.ptx.assembly import F32
from numbafp4.ptx.asynchronous import barrier_arrive_if, barrier_wait
from numbafp4.ptx.warp import sync_warp

_wait_for_previous, _wait_for_all = wgmma.wait_until(1), wgmma.wait_until(0)


@functools.cache
def mainloop(tile: HopperTile, large_scales: bool) -> Callable[..., tuple[tuple, Position]]:
    """`sums, position = run(rows, slabs, warpgroup, thread, position)`, for one strip of a tile.

    Each half of a slab is decoded while the tensor cores work on the half before it.
    """
    x_slab, w_slab, full, empty, advance = ring_for(tile)[:5]
    depth, step = tile.depth, tile.step
    decode_first, decode_second = block_decoder(0, large_scales), block_decoder(1, large_scales)
    multiply, pin = wgmma.multiply_bf16(tile.widths, steps=2), wgmma.pin(F32 * (tile.tokens // 2))
    zeros = (np.float32(0),) * (tile.tokens // 2)

    @inline
    def run(rows: Int, slabs: Int, warpgroup: Int, thread: Int, position: Position) -> tuple[tuple, Position]:
        sums, width = pin(zeros), i32(np.uint32(rows - 1) // np.uint32(step))
        leads_warp = i32(thread & 31 == 0)
        previous, releases, remaining = i32(0), i32(0), slabs
        while True:
            stage, phase = position
            barrier_wait(full(stage), phase)
            for slab in range(depth):
                if slab > 0 and slab >= remaining:
                    break
                words, scales = load_slab(w_slab(stage, slab) + warpgroup * SLAB_BYTES, thread)
                x = wgmma.describe_rows(x_slab(stage, slab))
                sums = multiply(sums, decode_first(words, scales), x, width)
                _wait_for_previous()
                if slab == 0:  # only now has the last multiply of the stage before finished
                    barrier_arrive_if(empty(previous), releases)
                sums = multiply(sums, decode_second(words, scales), x + 4, width)
                _wait_for_previous()
            previous, releases, remaining, position = stage, leads_warp, i32(remaining - depth), advance(position)
            if remaining <= 0:
                break
        _wait_for_all()
        sums = pin(sums)
        barrier_arrive_if(empty(previous), leads_warp)
        return sums, position

    return run


@functools.cache
def idle_loop(tile: HopperTile) -> Callable[[Int, Int, Position], Position]:
    """`position = run(slabs, thread, position)` keeps the ring turning when a tile has no strip to spare."""
    full, empty, advance = ring_for(tile)[2:5]
    depth = tile.depth

    @inline
    def run(slabs: Int, thread: Int, position: Position) -> Position:
        while slabs > 0:
            barrier_wait(full(position[0]), position[1])
            sync_warp()  # a lane left behind would miss this phase, and wait for good
            barrier_arrive_if(empty(position[0]), i32(thread & 31 == 0))
            slabs, position = i32(slabs - depth), advance(position)
        return position

    return run
