"""The producer warp: it finds the block's tiles, and copies each one's lines through the ring.

If tokens have factors that change along K, its three neighbours follow the same tiles and feed those in.
"""

import functools
from collections.abc import Callable
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32, minimum
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx.warp import block_count, block_index
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import ATOM_N, K_TILE_BYTES
from numbafp4.kernels.grid import quotient
from numbafp4.kernels.hopper.factors import channel_copier, token_feeder
from numbafp4.kernels.hopper.ring import Position, first_position, ring_for
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.tensor.lines import source_finder
from numbafp4.kernels.tensor.schedule import Work, scheduler
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.unroll import fold

_NO_WORK = Work(*[i32(0)] * 6)


@functools.cache
def producer(tile: HopperTile, variant: Variant) -> Callable[[Any, Int, Int, Int], None]:
    """`run(problem, box, warp, lane)`, where `box` is the rows in one copy, as the tensor map says."""
    ring, blocks, stages = ring_for(tile), tile.blocks, tile.stages
    full, empty, advance, announce = ring.full, ring.empty, ring.advance, ring.announce
    survey, locate = scheduler(tile.tokens, tile.step, blocks * tile.strips)
    copy_tile, feed_tile = _tile_copier(tile, variant), token_feeder(tile, variant)
    has_feeders = variant.promotes_by_token

    @inline
    def run(problem: Any, box: Int, warp: Int, lane: Int) -> None:
        takers, index = quotient(block_count(), blocks), quotient(block_index(), blocks)
        plan, position = survey(problem.groups, problem.strips, takers, lane), first_position()
        while True:
            work = locate(problem.groups, problem.strips, plan, index, problem.panel)
            if work.rows <= 0:
                break
            work, index = own_half(work) if blocks > 1 else work, i32(index + takers)
            if has_feeders and warp:
                position = feed_tile(problem, work, warp, lane, position)
            else:
                position = copy_tile(problem, work, box, position)
        if warp == 0:
            finish(position)

    @inline
    def finish(position: Position) -> None:
        tma.barrier_wait(empty(position[0]), position[1] ^ 1)
        if has_feeders:  # in their place
            tma.barrier_arrive(full(position[0]))
        if tma.elected():
            announce(position[0], _NO_WORK)
            tma.barrier_arrive(full(position[0]))
        for _ in range(stages - 1 if blocks > 1 else 0):  # the block must outlive its partner's arrivals
            position = advance(position)
            tma.barrier_wait(empty(position[0]), position[1] ^ 1)

    return run


@inline
def own_half(work: Any) -> Work:
    """Of a pair's strips. The second block may get none."""
    is_second, first_half = block_index() & 1, (work.strips + 1) >> 1
    strip, strips = i32(work.strip + is_second * first_half), i32((work.strips + 1 - is_second) >> 1)
    return Work(work.expert, work.row, work.rows, strip, strips, work.only_band)


def _tile_copier(tile: HopperTile, variant: Variant) -> Callable[..., Position]:
    ring, depth, blocks, parts = ring_for(tile), tile.depth, tile.blocks, variant.parts
    x_line, w_line, full, empty = ring.x_line, ring.w_line, ring.full, ring.empty
    advance, announce = ring.advance, ring.announce
    part_bytes, has_one_box = tile.strips * variant.part_bytes, tile.tokens <= tile.box and blocks == 1
    source_of, copy_box = source_finder(variant), tma.copy_box_to_pair if blocks > 1 else tma.copy_box
    copy_channel_factors = channel_copier(tile, variant)
    by_channel = variant.promotes_by_channel and not variant.joins_factors

    @inline
    def copy_line(i: Int, address: Int, context: Any) -> Int:
        stage, count, line, w, policy, first_row, x_rows, box = context
        if i == 0 or i < count:
            if blocks == 1 or w.size:
                tma.copy_bytes(w_line(stage, i), address, w.size, full(stage), policy)
                if parts > 1:
                    second = w_line(stage, i) + part_bytes
                    tma.copy_bytes(second, address + w.part_step, w.size, full(stage), policy)
            row = i32((block_index() & blocks - 1) * box)
            while blocks == 1 or row < x_rows:
                target, column = x_line(stage, i) + row * K_TILE_BYTES, (line + i) * (K_TILE_BYTES // 2)
                copy_box(target, tma.tensor_map_address(), column, first_row + row, full(stage))
                row = i32(row + blocks * box)
                if has_one_box or row >= x_rows:
                    break
        return address + w.line_step

    copy_stage = fold(copy_line, depth)

    @inline
    def copy_tile(problem: Any, work: Any, box: Int, position: Position) -> Position:
        w, x_rows = source_of(problem, work), box
        while x_rows < work.rows:
            x_rows = i32(x_rows + box)
        line, address, policy = i32(0), w.address, tma.cache_policy(work.only_band)
        while line < problem.lines:
            (stage, phase), count = position, minimum(depth, problem.lines - line)
            tma.barrier_wait(empty(stage), phase ^ 1)
            if tma.elected():
                if line == 0:
                    announce(stage, work)
                size = parts * w.size + x_rows * K_TILE_BYTES + by_channel * work.strips * 4 * ATOM_N
                tma.barrier_expect(full(stage), count * size)
                if by_channel and work.strips:
                    copy_channel_factors(stage, problem, work, line, count)
                copy_stage(address, (stage, count, line, w, policy, work.row, x_rows, box))
            address += depth * w.line_step
            line, position = i32(line + depth), advance(position)
        return position

    return copy_tile
