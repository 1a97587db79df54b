"""The ring of stages in shared memory, and the producer's side of it.

A stage is known by its address, and a *position* is `(stage, phase)`. A stage's `full` barrier completes
when its copies have landed, and its `empty` barrier when every consumer warp has finished with it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbafp4.arithmetic.primitives import Int, i32, minimum, select
from numbafp4.compat import inline
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.slabs import HEADER_BYTES
from numbafp4.kernels.tensor.schedule import Work
from numbafp4.kernels.tensor.variant import LINE_BYTES
from numbafp4.ptx import asynchronous as tma
from numbafp4.ptx.memory import load_words, shared_base, store_words
from numbafp4.unroll import fold

Position = tuple[Int, Int]

_load_record, _store_record = load_words("shared", 4), store_words("shared", 4)


class Sources(NamedTuple):
    weights: Int
    strips: Int
    slabs: Int
    lines: Int
    box: Int  # rows in one copy of activations, as their tensor map says


@inline
def first_position() -> Position:
    return shared_base(), i32(0)


class Ring(NamedTuple):
    x_line: Callable[[Int, Int], Int]
    w_line: Callable[[Int, Int], Int]
    full: Callable[[Int], Int]
    empty: Callable[[Int], Int]
    advance: Callable[[Position], Position]
    initialise: Callable[[Int], None]
    produce: Callable[..., Position]
    finish: Callable[[Position], None]
    next_work: Callable[[Position], Work]


@functools.cache
def ring_for(tile: HopperTile, slabs_per_line: int) -> Ring:
    stages, depth, consumer_warps = tile.stages, tile.depth, 4 * tile.consumers
    x_bytes, w_bytes = tile.x_line_bytes, tile.w_line_bytes
    slab_bytes, part_bytes = tile.line_bytes // slabs_per_line, w_bytes // slabs_per_line
    stage_bytes, w_start, record_start = tile.stage_bytes, depth * x_bytes, depth * (x_bytes + w_bytes)
    has_one_box = tile.tokens <= tile.box

    @inline
    def x_line(stage: Int, line: Int) -> Int:
        return i32(stage + line * x_bytes)

    @inline
    def w_line(stage: Int, line: Int) -> Int:
        return i32(stage + w_start + line * w_bytes)

    @inline
    def record(stage: Int) -> Int:
        return i32(stage + record_start)

    @inline
    def full(stage: Int) -> Int:
        return i32(record(stage) + 16)

    @inline
    def empty(stage: Int) -> Int:
        return i32(record(stage) + 24)

    @inline
    def advance(position: Position) -> Position:
        stage, phase = position
        wraps = stage == i32(shared_base() + (stages - 1) * stage_bytes)
        return i32(select(wraps, shared_base(), stage + stage_bytes)), i32(phase ^ wraps)

    @inline
    def initialise(thread: Int) -> None:
        if thread < stages:
            stage = i32(shared_base() + thread * stage_bytes)
            tma.barrier_init(full(stage), 1)
            tma.barrier_init(empty(stage), consumer_warps)
            tma.fence_async_proxy()

    @inline
    def copy_line(i: Int, source: Int, context: Any) -> Int:
        stage, count, line, pitch, w_size, policy, first_row, x_rows, box = context
        if i == 0 or i < count:
            tma.copy_bytes(w_line(stage, i), source, w_size, full(stage), policy)
            if slabs_per_line > 1:
                tma.copy_bytes(w_line(stage, i) + part_bytes, source + pitch, w_size, full(stage), policy)
            row = i32(0)
            while True:
                target, column = x_line(stage, i) + row * LINE_BYTES, (line + i) * (LINE_BYTES // 2)
                tma.copy_box(target, tma.tensor_map_address(), column, first_row + row, full(stage))
                row = i32(row + box)
                if has_one_box or row >= x_rows:
                    break
        return source + slabs_per_line * pitch

    copy_stage = fold(copy_line, depth)

    @inline
    def produce(work: Any, sources: Any, position: Position) -> Position:
        """Announce a tile, and copy all of its K through the ring."""
        weights, all_strips, slabs, lines, box = sources
        pitch = all_strips * slab_bytes
        source = weights + HEADER_BYTES + work.expert * slabs * pitch + work.strip * slab_bytes
        w_size, x_rows = i32(work.strips * slab_bytes), box
        while x_rows < work.rows:
            x_rows = i32(x_rows + box)
        line, policy = i32(0), tma.cache_policy(work.only_band)
        while line < lines:
            stage, phase = position
            tma.barrier_wait(empty(stage), phase ^ 1)
            if tma.elected():
                if line == 0:
                    shape = i32(work.rows << 8 | work.strips)
                    _store_record(record(stage), (work.expert, work.row, work.strip, shape))
                count = minimum(depth, lines - line)
                tma.barrier_expect(full(stage), count * (slabs_per_line * w_size + x_rows * LINE_BYTES))
                copy_stage(source, (stage, count, line, pitch, w_size, policy, work.row, x_rows, box))
            source += depth * slabs_per_line * pitch
            line, position = i32(line + depth), advance(position)
        return position

    @inline
    def finish(position: Position) -> None:
        stage, phase = position
        tma.barrier_wait(empty(stage), phase ^ 1)
        if tma.elected():
            _store_record(record(stage), (i32(0), i32(0), i32(0), i32(0)))
            tma.barrier_arrive(full(stage))

    @inline
    def next_work(position: Position) -> Work:
        stage, phase = position
        tma.barrier_wait(full(stage), phase)
        expert, row, strip, shape = _load_record(record(stage))
        return Work(expert, row, i32(shape >> 8), strip, i32(shape & 0xFF), i32(0))

    return Ring(x_line, w_line, full, empty, advance, initialise, produce, finish, next_work)
