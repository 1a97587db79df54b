"""The largest magnitude of each block, as float32 bits, in every thread that holds part of the block."""

from dataclasses import dataclass

import numpy as np

from numbafp4.arithmetic.primitives import Int, bits_of, i32, maximum
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.warp import from_partner_lane, sync_threads, thread_index
from numbafp4.device.ptx.words import larger_magnitude
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.kernels.quant.vectorized.tiles import RUN, THREAD_ROWS, THREADS, TILE_COLUMNS

WIDTHS = (16, 32, 64, 128)
HEIGHTS = (1, 16, 32, 64, 128)

_RUNS_ACROSS = TILE_COLUMNS // RUN
_WARP_ROWS = 32 // _RUNS_ACROSS * THREAD_ROWS


@inline
def run_maximum(values: tuple) -> Int:
    largest = np.float32(0)
    for i in unrolled(RUN):
        largest = larger_magnitude(largest, values[i])
    return bits_of(largest)


@inline
def _across_lanes(largest: Int, nearest: int, levels: int) -> Int:
    for level in unrolled(levels):
        largest = maximum(largest, from_partner_lane(largest, nearest << level))
    return largest


@inline
def across_warps(largest: Int, warps: int, threads: int) -> Int:
    """Join the same lane of each aligned group of `warps`, through a word of shared memory a thread."""
    if warps == 1:
        return i32(largest)
    store_words("shared", 1)(i32(shared_base() + 4 * thread_index()), (largest,))
    sync_threads(0, threads)
    first = shared_base() + 4 * (thread_index() & ~(32 * (warps - 1)))
    for warp in unrolled(warps):
        largest = maximum(largest, load_words("shared", 1)(i32(first + 128 * warp))[0])
    return largest


@dataclass(frozen=True)
class BlockMaximum:
    height: int
    width: int

    @property
    def spans_warps(self) -> bool:
        return self.height > _WARP_ROWS

    @device
    def of_row(self, runs: tuple, row: Int, previous: Int) -> Int:
        """Every thread must ask, for each of its rows in turn, and pass on the `previous` answer.

        Asking row by row lets 16-bit values stay packed until their turn, which halves their registers.
        """
        levels = (self.width // RUN).bit_length() - 1
        if self.height == 1:
            return _across_lanes(run_maximum(runs[row]), 1, levels)
        if row:
            return previous
        largest = i32(0)
        for i in unrolled(THREAD_ROWS):
            largest = maximum(largest, run_maximum(runs[i]))
        largest = _across_lanes(_across_lanes(largest, 1, levels), _RUNS_ACROSS, 2)
        return across_warps(largest, self.height // _WARP_ROWS, THREADS)
