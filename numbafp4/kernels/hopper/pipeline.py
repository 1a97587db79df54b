"""The ring of stages in shared memory, and the producer's side of it.

A stage is known by its address, and a *position* is `(stage, phase)`. A stage's `full` barrier completes
when its copies have landed, and its `empty` barrier when every consumer warp has finished with it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbafp4.arithmetic.primitives import Int, i32, minimum, select
from numbafp4.compat import inline
from numbafp4.kernels.hopper.tile import X_ROW_BYTES, HopperTile
from numbafp4.kernels.slabs import HEADER_BYTES, SLAB_BYTES, SLAB_K
from numbafp4.ptx import asynchronous as tma
from numbafp4.ptx.memory import load_words, shared_base, store_words
from numbafp4.unroll import fold

Position = tuple[Int, Int]

_load_record, _store_record = load_words("shared", 4), store_words("shared", 4)


class Work(NamedTuple):
    """One tile. With no `rows`, it says that there are no more."""

    expert: Int
    row: Int
    rows: Int
    strip: Int
    strips: Int
    only_band: Int  # 1 if no other tile reads these weights


class Sources(NamedTuple):
    weights: Int
    strips: Int
    slabs: Int
    box: Int  # rows in one copy of activations, as their tensor map says


@inline
def first_position() -> Position:
    return shared_base(), i32(0)


class Ring(NamedTuple):
    x_slab: Callable[[Int, Int], Int]
    w_slab: Callable[[Int, Int], Int]
    full: Callable[[Int], Int]
    empty: Callable[[Int], Int]
    advance: Callable[[Position], Position]
    initialise: Callable[[Int], None]
    produce: Callable[..., Position]
    finish: Callable[[Position], None]
    next_work: Callable[[Position], Work]


@functools.cache
def ring_for(tile: HopperTile) -> Ring:
    stages, depth, consumer_warps = tile.stages, tile.depth, 4 * tile.consumers
    x_bytes, w_bytes = tile.x_slab_bytes, tile.w_slab_bytes
    stage_bytes, w_start, record_start = tile.stage_bytes, depth * x_bytes, depth * (x_bytes + w_bytes)
    has_one_box = tile.tokens <= tile.box

    @inline
    def x_slab(stage: Int, slab: Int) -> Int:
        return i32(stage + slab * x_bytes)

    @inline
    def w_slab(stage: Int, slab: Int) -> Int:
        return i32(stage + w_start + slab * w_bytes)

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
    def copy_slab(i: Int, source: Int, context: Any) -> Int:
        stage, count, slab, pitch, w_size, policy, first_row, x_rows, box = context
        if i == 0 or i < count:
            tma.copy_bytes(w_slab(stage, i), source, w_size, full(stage), policy)
            row = i32(0)
            while True:
                target, column = x_slab(stage, i) + row * X_ROW_BYTES, (slab + i) * SLAB_K
                tma.copy_box(target, tma.tensor_map_address(), column, first_row + row, full(stage))
                row = i32(row + box)
                if has_one_box or row >= x_rows:
                    break
        return source + pitch

    copy_stage = fold(copy_slab, depth)

    @inline
    def produce(work: Any, sources: Any, position: Position) -> Position:
        """Announce a tile, and copy all of its K through the ring."""
        weights, all_strips, slabs, box = sources
        pitch = all_strips * SLAB_BYTES
        source = weights + HEADER_BYTES + work.expert * slabs * pitch + work.strip * SLAB_BYTES
        w_size, x_rows = i32(work.strips * SLAB_BYTES), box
        while x_rows < work.rows:
            x_rows = i32(x_rows + box)
        slab, policy = i32(0), tma.cache_policy(work.only_band)
        while slab < slabs:
            stage, phase = position
            tma.barrier_wait(empty(stage), phase ^ 1)
            if tma.elected():
                if slab == 0:
                    shape = i32(work.rows << 8 | work.strips)
                    _store_record(record(stage), (work.expert, work.row, work.strip, shape))
                count = minimum(depth, slabs - slab)
                tma.barrier_expect(full(stage), count * (w_size + x_rows * X_ROW_BYTES))
                copy_stage(source, (stage, count, slab, pitch, w_size, policy, work.row, x_rows, box))
            source += depth * pitch
            slab, position = i32(slab + depth), advance(position)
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

    return Ring(x_slab, w_slab, full, empty, advance, initialise, produce, finish, next_work)
