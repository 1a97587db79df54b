"""The ring of stages in shared memory, and the producer's side of it.

A *position* is `(stage, phase)`. A stage's `full` barrier completes when its copies have landed, and
its `empty` barrier when every consumer warp has finished with it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32, minimum, select
from numbafp4.compat import inline
from numbafp4.kernels.hopper.tile import CONTROL_BYTES, X_ROW_BYTES, HopperTile
from numbafp4.kernels.slabs import HEADER_BYTES, SLAB_BYTES, SLAB_K
from numbafp4.ptx import asynchronous as tma
from numbafp4.ptx.memory import load_words, shared_base, store_words

Position = tuple[Int, Int]

_load_record, _store_record = load_words("shared", 4), store_words("shared", 4)


class Work(NamedTuple):
    """One tile. With no `rows`, it says that there are no more."""

    expert: Int
    row: Int
    rows: Int
    strip: Int
    strips: Int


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
    stages, depth, box, consumer_warps = tile.stages, tile.depth, tile.box, 4 * tile.consumers
    x_bytes, w_bytes = tile.x_slab_bytes, tile.w_slab_bytes
    # Activations come first, where their swizzle finds its 1024-byte alignment.
    w_start = stages * depth * x_bytes
    control_start = w_start + stages * depth * w_bytes

    @inline
    def x_slab(stage: Int, slab: Int) -> Int:
        return i32(shared_base() + (stage * depth + slab) * x_bytes)

    @inline
    def w_slab(stage: Int, slab: Int) -> Int:
        return i32(shared_base() + w_start + (stage * depth + slab) * w_bytes)

    @inline
    def record(stage: Int) -> Int:
        return i32(shared_base() + control_start + stage * CONTROL_BYTES)

    @inline
    def full(stage: Int) -> Int:
        return i32(record(stage) + 16)

    @inline
    def empty(stage: Int) -> Int:
        return i32(record(stage) + 24)

    @inline
    def advance(position: Position) -> Position:
        stage, phase = position
        wraps = stage == stages - 1
        return i32(select(wraps, 0, stage + 1)), i32(phase ^ wraps)

    @inline
    def initialise(thread: Int) -> None:
        if thread < stages:
            tma.barrier_init(full(thread), 1)
            tma.barrier_init(empty(thread), consumer_warps)
            tma.fence_async_proxy()

    @inline
    def produce(work: Any, weights: Int, all_strips: Int, slabs: Int, position: Position) -> Position:
        """Announce a tile, and copy all of its K through the ring."""
        pitch = all_strips * SLAB_BYTES
        source = weights + HEADER_BYTES + work.expert * slabs * pitch + work.strip * SLAB_BYTES
        w_size, x_rows = i32(work.strips * SLAB_BYTES), i32(np.uint32(work.rows + box - 1) // np.uint32(box) * box)
        slab = i32(0)
        while slab < slabs:
            stage, phase = position
            tma.barrier_wait(empty(stage), phase ^ 1)
            if tma.elected():
                if slab == 0:
                    shape = i32(work.rows << 8 | work.strips)
                    _store_record(record(stage), (work.expert, work.row, work.strip, shape))
                count = minimum(depth, slabs - slab)
                tma.barrier_expect(full(stage), count * (w_size + x_rows * X_ROW_BYTES))
                for i in range(depth):
                    if i == 0 or i < count:
                        tma.copy_bytes(w_slab(stage, i), source + i * pitch, w_size, full(stage))
                        row = i32(0)
                        while row < x_rows:
                            target, column = x_slab(stage, i) + row * X_ROW_BYTES, (slab + i) * SLAB_K
                            tma.copy_box(target, tma.tensor_map_address(), column, work.row + row, full(stage))
                            row = i32(row + box)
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
        return Work(expert, row, i32(shape >> 8), strip, i32(shape & 0xFF))

    return Ring(x_slab, w_slab, full, empty, advance, initialise, produce, finish, next_work)
