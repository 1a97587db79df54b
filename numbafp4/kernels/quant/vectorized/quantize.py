"""Block quantisation in one pass over the input, after a survey where a scale depends on a whole matrix."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import int32, int64

from numbafp4.arithmetic.floats import INFINITY, is_nan
from numbafp4.arithmetic.hadamard import rotate
from numbafp4.arithmetic.primitives import Float, Int, add, bits_of, i32, maximum, select
from numbafp4.arithmetic.recipes import Choice, Matrix, Recipe
from numbafp4.blocking import Blocking
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.memory import load_words, raise_to, store_if_less, store_words
from numbafp4.device.ptx.warp import thread_index, warp_maximum
from numbafp4.device.ptx.words import advanced
from numbafp4.device.specialise import device, unrolled
from numbafp4.kernels.grid import ceil_udiv, udiv
from numbafp4.kernels.quant.amax import Amax
from numbafp4.kernels.quant.vectorized.codec import RunEncoder
from numbafp4.kernels.quant.vectorized.maxima import HEIGHTS, WIDTHS, BlockMaximum
from numbafp4.kernels.quant.vectorized.tiles import (
    LARGEST,
    RUN,
    THREAD_ROWS,
    THREADS,
    Matrices,
    Stack,
    ThreadTile,
    Tiling,
    flattened,
    is_inside,
    position_of,
)
from numbafp4.kernels.quant.vectorized.transfer import CodeRun, TileTransfer
from numbafp4.operands import Packed
from numbafp4.rounding import Rounding
from numbafp4.runtime.kernel import Address, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue

cuda = import_cuda()

_TILING = Tiling()
_ZERO_QUADS = (np.int32(0),) * 4


class Params(NamedTuple):
    x: Matrices
    data: Address
    scales: Address
    global_scales: Address
    amax: Address  # for each matrix, or else None and `amax_bits` for all
    amax_bits: int32
    seed: int64
    offset: int64


@cuda.jit
def survey(spec: "Source", params: Params) -> None:
    """Raise each matrix's `amax` to its largest magnitude: in finite blocks, unless it is one block."""
    tile = _TILING.thread_tile(params.x)
    known = load_words("global", 1)(params.amax + 4 * tile.matrix)[0]
    runs, largest, of_block = spec.load(params.x, tile), i32(0), i32(0)
    for row in unrolled(THREAD_ROWS):
        of_block = spec.maximum.of_row(runs, row, of_block)
        largest = maximum(largest, select(spec.is_one_block or of_block < INFINITY, of_block, 0))
    largest = warp_maximum(select(is_inside(params.x, tile, 0), largest, 0))
    if thread_index() & 31 == 0 and largest > known:  # atomics on one word would queue up
        raise_to(params.amax + 4 * tile.matrix, largest)


@cuda.jit
def quantize_tiles(spec: "QuantizeTiles", params: Params) -> None:
    source, recipe, has_global_scale = (
        spec.source,
        spec.writer.recipe,
        spec.writer.recipe.format.has_global_scale,
    )
    tile, largest = _TILING.thread_tile(params.x), params.amax_bits
    if (has_global_scale or source.is_one_block) and params.amax:
        largest = load_words("global", 1)(params.amax + 4 * tile.matrix)[0]
    runs, matrix = source.load(params.x, tile), recipe.matrix(largest)
    if has_global_scale and tile.row | tile.column == 0:
        store_words("global", 1)(params.global_scales + 4 * tile.matrix, (bits_of(matrix.global_scale),))
    first, scales = position_of(params.x, tile, 0), spec.scale_address(params, tile)
    for row in unrolled(THREAD_ROWS):
        if not source.is_one_block:
            largest = source.maximum.of_row(runs, row, largest)
        if is_inside(params.x, tile, row):
            scale, factor = spec.writer.choose(runs[row], largest, matrix)
            position = advanced(first, row, params.x.columns)
            quads = spec.writer.encode(runs[row], factor, params.offset + position, params.seed)
            spec.writer.store(params.data, position, quads)
            spec.store_scale(params.x, scales, tile, row, scale)


@dataclass(frozen=True)
class Source:
    """Says how values are read and grouped. A block of `LARGEST` by `LARGEST` is a whole matrix."""

    floats: TileTransfer
    hadamard: bool
    height: int
    width: int

    @property
    def is_one_block(self) -> bool:
        return self.height == LARGEST

    @property
    def maximum(self) -> BlockMaximum:
        return BlockMaximum(1, RUN) if self.is_one_block else BlockMaximum(self.height, self.width)

    @property
    def launch_config(self) -> LaunchConfig:
        """A thread tile takes 32 registers while it stays packed, and 64 otherwise."""
        stays_packed = self.floats.dtype.itemsize == 2 and self.height in (1, LARGEST) and not self.hadamard
        return LaunchConfig(THREADS, 4 * THREADS, resident_blocks=3 if stays_packed else 2)

    @device
    def load(self, x: Matrices, tile: ThreadTile) -> tuple:
        runs = self.floats.load(x, tile)
        return tuple(rotate(runs[i]) for i in unrolled(THREAD_ROWS)) if self.hadamard else runs


@dataclass(frozen=True)
class RunWriter:
    recipe: Recipe
    encoder: RunEncoder

    @property
    def codes(self) -> CodeRun:
        return CodeRun(self.recipe.format.element.bits)

    @device
    def choose(self, values: tuple, amax_bits: Int, matrix: Matrix) -> Choice:
        """A recipe with candidates must have blocks of one run, since their errors are summed in order."""
        count = self.recipe.candidates
        if self.recipe.estimate:
            errors, are_enough = self.recipe.estimate(values, amax_bits, matrix)
        if self.recipe.estimate is None or not are_enough:
            errors = tuple(self.error(values, i, amax_bits, matrix) for i in unrolled(count))
        return self.recipe.choose(amax_bits, matrix, errors)

    @device
    def error(self, values: tuple, index: int, amax_bits: Int, matrix: Matrix) -> Float:
        """The values take turns at the front, since an unrolled loop is too long for so rare a path."""
        choice, total = self.recipe.candidate(index, amax_bits, matrix), np.float32(0)
        for _ in range(RUN):
            total, values = add(total, self.recipe.error(values[0], choice, matrix)), values[1:] + values[:1]
        return total

    @device
    def encode(self, values: tuple, factor: Float, position: Int, seed: Int) -> tuple:
        """Scale and encode a run, whose place in the seed's stream is `position`."""
        if is_nan(factor):
            return _ZERO_QUADS
        return self.encoder.encode(
            tuple(self.recipe.apply(values[i], factor) for i in unrolled(RUN)), position, seed
        )

    @device
    def store(self, data: Int, position: Int, quads: tuple) -> None:
        self.codes.store(data + self.codes.offset_of(position), quads)


@dataclass(frozen=True)
class QuantizeTiles:
    source: Source
    writer: RunWriter

    @property
    def launch_config(self) -> LaunchConfig:
        config = self.source.launch_config
        return config

    @property
    def scale_height(self) -> int:
        """One-byte scales are stored again for each row."""
        return 1 if self.writer.recipe.format.scale else self.source.height

    @property
    def scale_bytes(self) -> int:
        return 1 if self.writer.recipe.format.scale else 4

    @device
    def scale_address(self, params: Params, tile: ThreadTile) -> Int:
        """Return that of the thread's first row."""
        x, height, width = params.x, self.scale_height, self.source.width
        scale_row = tile.matrix * ceil_udiv(x.rows, height) + udiv(tile.row, height)
        return (
            params.scales
            + (scale_row * ceil_udiv(x.columns, width) + udiv(tile.column, width)) * self.scale_bytes
        )

    @device
    def store_scale(self, x: Matrices, first: Int, tile: ThreadTile, row: Int, scale: Int) -> None:
        """Only the thread at a block's corner stores."""
        height, width, size = self.scale_height, self.source.width, self.scale_bytes
        past_corner = (tile.row + row) & (height - 1) | tile.column & (width - 1)
        store_if_less(size)(advanced(first, row * size, ceil_udiv(x.columns, width)), scale, past_corner, 1)


def block_shape(blocking: Blocking, recipe: Recipe) -> tuple[int, int] | None:
    """Return the block's height and width, if these kernels can handle it."""
    block = blocking.block
    if isinstance(block, str):
        shape = (1 if block == "row" else LARGEST, LARGEST)
        is_usual = blocking.format.scale is None
    else:
        shape = block if isinstance(block, tuple) else (1, block)
        is_usual = shape[0] in HEIGHTS and shape[1] in WIDTHS
    return shape if is_usual and (shape == (1, RUN) or not recipe.candidates) else None


def quantize(
    queue: Queue,
    stack: Stack,
    source: Source,
    writer: RunWriter,
    rounding: Rounding,
    amax: Amax | None,
    out: Packed,
) -> None:
    def params(amax: Amax) -> Params:
        return Params(stack.matrices, *out[1:], *amax, rounding.seed, rounding.offset)  # type: ignore[call-arg]

    dtype, columns = source.floats.dtype, stack.matrices.columns
    by_matrix = source.is_one_block or writer.recipe.format.has_global_scale
    if source.is_one_block or (source.height == 1 and columns % source.width == 0):
        stack = flattened(stack, dtype.itemsize, join_matrices=not by_matrix)
    if amax is None:
        amax = Amax(queue.temporary((stack.depth,), np.float32) if by_matrix else None)
        if amax.array is not None:
            queue.fill(amax.array, 0)
            queue.launch(Kernel(survey, source), _TILING.blocks(stack), params(amax))
    queue.launch(Kernel(quantize_tiles, QuantizeTiles(source, writer)), _TILING.blocks(stack), params(amax))
