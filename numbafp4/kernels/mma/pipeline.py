"""Copying a line into a stage: the rows of `x`, swizzled for `ldmatrix`, their scales, and its slabs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbafp4.arithmetic.primitives import Int, i32, maximum, minimum
from numbafp4.device.ptx.copies import CHUNK, commit_copies, copy_if_less
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import K_TILE_BYTES, K_TILE_SCALE_BYTES
from numbafp4.kernels.mma.tile import THREADS, MmaTile
from numbafp4.kernels.tensor.lines import Source, source_finder
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.unroll import fold

_ROWS_A_TURN = THREADS * CHUNK // K_TILE_BYTES


class Cursor(NamedTuple):
    """Where a thread's copies of the next line come from."""

    x: Int
    x_left: Int  # bytes of the row from there on
    w: Int
    x_scales: Int
    slabs_left: Int


class Extent(NamedTuple):
    thread: Int
    rows: Int
    x_pitch: Int
    w: Source


@inline
def swizzled(row: Int, chunk: Int) -> Int:
    """Eight rows' chunks at one K lie in different banks."""
    return i32(row * K_TILE_BYTES + (chunk ^ row & 7) * CHUNK)


@functools.cache
def line_copier(tile: MmaTile, variant: Variant) -> tuple[Callable[..., Any], Callable[..., Cursor]]:
    """`cursor, extent = start(...)` for a tile, then `cursor = copy(stage, cursor, extent, exists)`.

    Every call commits a group, even past the last line, so that waits can count them.
    """
    source_of, x_bytes, part_bytes = source_finder(variant), tile.x_bytes, tile.strips * variant.part_bytes
    has_scales, first_scale, slabs_per_line = (
        bool(variant.types.scale),
        tile.tokens * K_TILE_BYTES,
        variant.slabs_per_line,
    )
    turns = -(-part_bytes // (THREADS * CHUNK))

    @inline
    def start(problem: Any, work: Any, x: Any, line: Int, thread: Int) -> tuple[Cursor, Extent]:
        address, size, pitch = x
        w, row, column = (
            source_of(problem, work),
            work.row + (thread >> 3),
            (thread & 7) * CHUNK + line * K_TILE_BYTES,
        )
        x_left = i32(min(size - column, (1 << 31) - 1))
        cursor = Cursor(
            address + row * pitch + column,
            x_left,
            w.address + line * w.line_step + thread * CHUNK,
            address + (work.row + thread) * pitch + size + line * K_TILE_SCALE_BYTES,
            i32(problem.slabs - line * slabs_per_line),
        )
        return cursor, Extent(thread, work.rows, pitch, w)

    @inline
    def copy_rows(turn: Int, target: Int, context: Any) -> Int:
        cursor, extent, size = context
        source = cursor.x + turn * _ROWS_A_TURN * extent.x_pitch
        copy_if_less(target, source, size, turn * _ROWS_A_TURN + (extent.thread >> 3), extent.rows)
        return i32(target + THREADS * CHUNK)

    @inline
    def copy_weights(i: Int, target: Int, context: Any) -> Int:
        cursor, extent, _ = context
        part, done = i // turns, i % turns * THREADS * CHUNK
        source = cursor.w + part * extent.w.part_step + done
        size = CHUNK * (part < cursor.slabs_left) if has_scales else CHUNK  # other buffers have whole lines
        copy_if_less(
            target + part * part_bytes + done, source, size, done + extent.thread * CHUNK, extent.w.size
        )
        return target

    all_rows = fold(copy_rows, tile.tokens // _ROWS_A_TURN)
    all_weights = fold(copy_weights, variant.parts * turns)

    @inline
    def copy(stage: Int, cursor: Any, extent: Any, exists: bool) -> Cursor:
        if exists:
            context = (cursor, extent, maximum(minimum(cursor.x_left, CHUNK), 0))
            all_rows(i32(stage + swizzled(extent.thread >> 3, extent.thread & 7)), context)
            all_weights(i32(stage + x_bytes + extent.thread * CHUNK), context)
            if has_scales:
                target = i32(stage + first_scale + extent.thread * K_TILE_SCALE_BYTES)
                copy_if_less(target, cursor.x_scales, K_TILE_SCALE_BYTES, extent.thread, extent.rows)
        commit_copies()
        return Cursor(
            cursor.x + K_TILE_BYTES,
            i32(cursor.x_left - K_TILE_BYTES),
            cursor.w + extent.w.line_step,
            cursor.x_scales + K_TILE_SCALE_BYTES,
            i32(cursor.slabs_left - slabs_per_line),
        )

    return start, copy
