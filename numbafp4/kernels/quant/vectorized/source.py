"""Reading the values that are to be quantised, and surveying them where a scale depends on a whole matrix."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import int32

from numbafp4.arithmetic.floats import INFINITY
from numbafp4.arithmetic.hadamard import rotate
from numbafp4.arithmetic.primitives import Int, ceil_div, i32, maximum, minimum, select
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.memory import load_words, store_words
from numbafp4.device.ptx.warp import block_index, sync_threads, thread_index, warp_maximum
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.kernels.grid import Overlap, udiv
from numbafp4.kernels.quant.amax import Amax
from numbafp4.kernels.quant.vectorized.maxima import BlockMaximum, across_warps
from numbafp4.kernels.quant.vectorized.tiles import (
    LARGEST,
    RUN,
    THREAD_ROWS,
    THREADS,
    Matrices,
    Stack,
    ThreadTile,
    Tiling,
    is_inside,
)
from numbafp4.kernels.quant.vectorized.transfer import FloatRun, TileTransfer
from numbafp4.runtime.kernel import Address, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue

cuda = import_cuda()

# A matrix is surveyed in up to this many shares, and all of them in about that many.
_MOST_SHARES, _SURVEY_BLOCKS = 256, 2048


class Largest(NamedTuple):
    """An `Amax`, as kernels take it."""

    address: Address
    bits: int32
    shares: int32


@inline
def largest_in(amax: Largest, matrix: Int) -> Int:
    """Return the bits of a matrix's amax. Every thread of a warp must ask."""
    if not amax.address:
        return i32(amax.bits)
    first, lane = amax.address + 4 * matrix * amax.shares, thread_index() & 31
    shares = tuple(
        load_words("global", 1)(first + 4 * minimum(lane + i, amax.shares - 1))[0]
        for i in unrolled(0, _MOST_SHARES, 32)
    )
    largest = shares[0]
    for i in unrolled(1, _MOST_SHARES // 32):
        largest = maximum(largest, shares[i])
    return warp_maximum(largest)


@dataclass(frozen=True)
class Source:
    """Says how values are read and grouped. A block of `LARGEST` by `LARGEST` is a whole matrix."""

    floats: TileTransfer
    overlap: Overlap
    height: int
    width: int
    hadamard: bool = False
    narrows_rotation: bool = False

    tiling = Tiling()

    @property
    def is_one_block(self) -> bool:
        return self.height == LARGEST

    @property
    def maximum(self) -> BlockMaximum:
        return BlockMaximum(1, RUN) if self.is_one_block else BlockMaximum(self.height, self.width)

    @property
    def run(self) -> FloatRun:
        return FloatRun(self.floats.dtype, RUN)

    @property
    def launch_config(self) -> LaunchConfig:
        """A thread tile takes 32 registers while it stays packed, and 64 otherwise."""
        stays_packed = self.floats.dtype.itemsize == 2 and self.height in (1, LARGEST) and not self.hadamard
        return LaunchConfig(THREADS, 4 * THREADS, 3 if stays_packed else 2, self.overlap.uses_pdl)

    @device
    def load(self, x: Matrices, tile: ThreadTile) -> tuple:
        runs = self.floats.load(x, tile)
        return tuple(self.rotated(runs[i]) for i in unrolled(THREAD_ROWS)) if self.hadamard else runs

    @device
    def rotated(self, values: tuple) -> tuple:
        return self.run.narrowed(rotate(values)) if self.narrows_rotation else rotate(values)


class Params(NamedTuple):
    x: Matrices
    tiles: int32  # of a matrix
    amax: Largest


@cuda.jit
def survey(spec: Source, params: Params) -> None:
    """Find the largest magnitude in a share of a matrix: in finite blocks, unless it is one block.

    It goes from the last tile to the first, so that the next kernel starts on those that are still in L2.
    """
    spec.overlap.wait()
    matrix, largest, shares = udiv(block_index(), params.amax.shares), i32(0), params.amax.shares
    for done in range(block_index() - matrix * shares, params.tiles, shares):
        tile = spec.tiling.thread_tile(params.x, i32((matrix + 1) * params.tiles - 1 - done))
        runs, of_tile, of_block = spec.load(params.x, tile), i32(0), i32(0)
        for row in unrolled(THREAD_ROWS):
            of_block = spec.maximum.of_row(runs, row, of_block)
            of_tile = maximum(of_tile, select(spec.is_one_block or of_block < INFINITY, of_block, 0))
        largest = maximum(largest, select(is_inside(params.x, tile, 0), of_tile, 0))
        if spec.maximum.spans_warps:
            sync_threads(0, THREADS)
    largest = across_warps(warp_maximum(largest), THREADS // 32, THREADS)
    if thread_index() == 0:
        store_words("global", 1)(params.amax.address + 4 * block_index(), (largest,))


def surveyed(queue: Queue, stack: Stack, source: Source) -> Amax:
    """Each block leaves its own result. One atomic word would need a fill first, which costs a launch."""
    tiles = source.tiling.tiles_of(stack.matrices)
    shares = min(tiles, _MOST_SHARES, ceil_div(_SURVEY_BLOCKS, stack.depth))
    amax = Amax(queue.temporary((stack.depth, shares), np.float32), shares=shares)
    queue.launch(Kernel(survey, source), stack.depth * shares, Params(stack.matrices, tiles, Largest(*amax)))
    return amax
