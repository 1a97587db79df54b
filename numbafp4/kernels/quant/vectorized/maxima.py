"""The largest magnitude of each block, as float32 bits, in every thread that holds part of the block."""

import functools
from collections.abc import Callable

import numpy as np

from numbafp4.arithmetic.primitives import Int, bits_of, i32, maximum
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.warp import from_partner_lane, sync_threads, thread_index
from numbafp4.device.ptx.words import larger_magnitude
from numbafp4.device.specialise import inline
from numbafp4.kernels.quant.vectorized.tiles import PATCH_ROWS, RUN, THREADS, TILE_COLUMNS
from numbafp4.unroll import fold, reduce_values

WIDTHS = (16, 32, 64, 128)
HEIGHTS = (1, 16, 32, 64, 128)

_RUNS_ACROSS = TILE_COLUMNS // RUN
_WARP_ROWS = 32 // _RUNS_ACROSS * PATCH_ROWS
_load, _store = load_words("shared", 1), store_words("shared", 1)
_largest_of_run = reduce_values(larger_magnitude, RUN - 1)


@inline
def run_maximum(values: tuple) -> Int:
    return bits_of(_largest_of_run(larger_magnitude(np.float32(0), values[0]), values[1:]))


@inline
def _with_partner(level: Int, largest: Int, nearest: Int) -> Int:
    return maximum(largest, from_partner_lane(largest, nearest << level))


@functools.cache
def across_warps(warps: int, threads: int) -> Callable[[Int], Int]:
    """`join(largest)`, over the same lane of each aligned group of `warps`. It takes a word a thread."""
    with_warp = inline(lambda i, largest, first: maximum(largest, _load(i32(first + 128 * i))[0]))
    with_all = fold(with_warp, warps)

    @inline
    def join(largest: Int) -> Int:
        _store(i32(shared_base() + 4 * thread_index()), (largest,))
        sync_threads(0, threads)
        return with_all(largest, shared_base() + 4 * (thread_index() & ~(32 * (warps - 1))))

    return join if warps > 1 else i32


@functools.cache
def block_maximum(height: int, width: int) -> Callable[[tuple, Int, Int], Int]:
    """`largest = of_block(runs, row, largest)`. Every thread must ask, for each row of its patch in turn.

    Asking row by row lets 16-bit values stay packed until their turn, which halves their registers.
    """
    along_row, down_warp = fold(_with_partner, WIDTHS.index(width)), fold(_with_partner, 2)
    if height == 1:
        return inline(lambda runs, row, previous: along_row(run_maximum(runs[row]), 1))
    with_run = inline(lambda largest, values: maximum(largest, run_maximum(values)))
    of_patch, down_block = reduce_values(with_run, PATCH_ROWS), across_warps(height // _WARP_ROWS, THREADS)

    @inline
    def of_block(runs: tuple, row: Int, previous: Int) -> Int:
        if row:
            return previous
        return down_block(down_warp(along_row(of_patch(i32(0), runs), 1), _RUNS_ACROSS))

    return of_block
