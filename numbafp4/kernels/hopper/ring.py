"""The ring of stages in shared memory.

A stage is known by its address, and a *position* is `(stage, phase)`. A stage's `full` barrier completes
when its copies have landed, and its `empty` barrier when every consumer has finished with it. In a pair
of blocks each producer writes to both rings, so `empty` waits for the consumers of both.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbafp4.arithmetic.primitives import Int, i32, select
from numbafp4.device.ptx import asynchronous
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.warp import block_index, sync_warp
from numbafp4.device.specialise import inline
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.tensor.schedule import Work

Position = tuple[Int, Int]

_load_record, _store_record = load_words("shared", 4), store_words("shared", 4)


@inline
def first_position() -> Position:
    return shared_base(), i32(0)


class Ring(NamedTuple):
    x_line: Callable[[Int, Int], Int]
    w_line: Callable[[Int, Int], Int]
    factor_line: Callable[[Int, Int], Int]
    full: Callable[[Int], Int]
    empty: Callable[[Int], Int]
    advance: Callable[[Position], Position]
    initialise: Callable[[Int, Int], None]
    release: Callable[[Int, Int], None]
    announce: Callable[[Int, Any], None]
    next_work: Callable[[Position], Work]


@functools.cache
def ring_for(tile: HopperTile) -> Ring:
    stages, stage_bytes, record_start = tile.stages, tile.stage_bytes, tile.operand_bytes
    x_bytes, w_bytes, factor_bytes = tile.x_line_bytes, tile.w_line_bytes, tile.factor_bytes
    w_start, factor_start = tile.depth * x_bytes, tile.depth * (x_bytes + w_bytes)
    is_paired = tile.blocks > 1
    releases = tile.consumers * (128 + 4 * is_paired)

    x_line = inline(lambda stage, line: i32(stage + line * x_bytes))
    w_line = inline(lambda stage, line: i32(stage + w_start + line * w_bytes))
    factor_line = inline(lambda stage, line: i32(stage + factor_start + line * factor_bytes))
    record = inline(lambda stage: i32(stage + record_start))
    full = inline(lambda stage: i32(stage + record_start + 16))
    empty = inline(lambda stage: i32(stage + record_start + 24))

    @inline
    def advance(position: Position) -> Position:
        stage, phase = position
        wraps = stage == i32(shared_base() + (stages - 1) * stage_bytes)
        return i32(select(wraps, shared_base(), stage + stage_bytes)), i32(phase ^ wraps)

    @inline
    def initialise(thread: Int, producers: Int) -> None:
        if thread < stages:
            stage = i32(shared_base() + thread * stage_bytes)
            asynchronous.barrier_init(full(stage), producers)
            asynchronous.barrier_init(empty(stage), releases)
            asynchronous.fence_async_proxy()

    @inline
    def release(stage: Int, thread: Int) -> None:
        """Each thread speaks for its own loads, so that racecheck can follow them.

        The partner overwrites only what multiplies read, and for those one lane can speak.
        """
        asynchronous.barrier_arrive(empty(stage))
        if is_paired:
            sync_warp()
            asynchronous.barrier_arrive_in_pair(empty(stage), i32(2 * (thread & 31) + (~block_index() & 1)))

    @inline
    def announce(stage: Int, work: Any) -> None:
        """Record the tile that starts in the stage."""
        _store_record(record(stage), (work.expert, work.row, work.strip, i32(work.rows << 8 | work.strips)))

    @inline
    def next_work(position: Position) -> Work:
        stage, phase = position
        asynchronous.barrier_wait(full(stage), phase)
        expert, row, strip, shape = _load_record(record(stage))
        return Work(expert, row, i32(shape >> 8), strip, i32(shape & 0xFF), i32(0))

    return Ring(x_line, w_line, factor_line, full, empty, advance, initialise, release, announce, next_work)
