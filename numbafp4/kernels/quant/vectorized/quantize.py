"""Block quantisation in one pass over the input, after a survey where a scale depends on a whole matrix."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import is_nan
from numbafp4.arithmetic.primitives import Float, Int, add, bits_of
from numbafp4.arithmetic.recipes import Choice, Matrix, Recipe
from numbafp4.blocking import Blocking
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.memory import store_if_less, store_words
from numbafp4.device.ptx.warp import block_index
from numbafp4.device.ptx.words import advanced
from numbafp4.device.specialise import device, unrolled
from numbafp4.kernels.grid import ceil_udiv, udiv
from numbafp4.kernels.quant.amax import Amax
from numbafp4.kernels.quant.vectorized.codec import Draws, RunEncoder
from numbafp4.kernels.quant.vectorized.maxima import HEIGHTS, WIDTHS
from numbafp4.kernels.quant.vectorized.source import Largest, Source, largest_in, surveyed
from numbafp4.kernels.quant.vectorized.tiles import (
    LARGEST,
    RUN,
    THREAD_ROWS,
    Matrices,
    Stack,
    ThreadTile,
    flattened,
    is_inside,
    position_of,
)
from numbafp4.kernels.quant.vectorized.transfer import CodeRun
from numbafp4.operands import Packed
from numbafp4.rounding import Rounding
from numbafp4.runtime.kernel import Address, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue

cuda = import_cuda()

_ZERO_QUADS = (np.int32(0),) * 4


class Params(NamedTuple):
    x: Matrices
    data: Address
    scales: Address
    global_scales: Address
    amax: Largest
    draws: Draws


@cuda.jit
def quantize_tiles(spec: "QuantizeTiles", params: Params) -> None:
    source, writer = spec.source, spec.writer
    source.overlap.wait()
    tile, offset = (
        source.tiling.thread_tile(params.x, block_index()),
        writer.encoder.first_position(params.draws),
    )
    runs = source.load(params.x, tile)
    largest = largest_in(params.amax, tile.matrix) if spec.needs_amax else params.amax.bits
    matrix = writer.recipe.matrix(largest)
    if writer.recipe.format.has_global_scale and tile.row | tile.column == 0:
        store_words("global", 1)(params.global_scales + 4 * tile.matrix, (bits_of(matrix.global_scale),))
    first, scales = position_of(params.x, tile, 0), spec.scale_address(params, tile)
    for row in unrolled(THREAD_ROWS):
        if not source.is_one_block:
            largest = source.maximum.of_row(runs, row, largest)
        if is_inside(params.x, tile, row):
            scale, factor = writer.choose(runs[row], largest, matrix)
            position = advanced(first, row, params.x.columns)
            quads = writer.encode(runs[row], factor, offset + position, params.draws.seed)
            writer.store(params.data, position, quads)
            spec.store_scale(params.x, scales, tile, row, scale)


@dataclass(frozen=True)
class RunWriter:
    recipe: Recipe
    encoder: RunEncoder

    @property
    def codes(self) -> CodeRun:
        return CodeRun(self.recipe.format.element.bits)

    @device
    def choose(self, values: tuple, amax_bits: Int, matrix: Matrix) -> Choice:
        """A recipe with candidates must have an estimate, and blocks of one run."""
        count = self.recipe.candidates
        if not count:
            return self.recipe.choose(amax_bits, matrix, ())
        errors, are_enough = self.recipe.estimate(values, amax_bits, matrix)
        if not are_enough:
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
class Tiles:
    """The start of a spec for a kernel that quantises thread tiles."""

    source: Source
    writer: RunWriter

    @property
    def launch_config(self) -> LaunchConfig:
        return self.source.launch_config

    @property
    def needs_amax(self) -> bool:
        return self.source.is_one_block or self.writer.recipe.format.has_global_scale

    def flattened(self, stack: Stack, dtype: np.dtype) -> Stack:
        """Recast the matrices as `tiles.flattened` does, if that keeps their blocks."""
        source = self.source
        is_free = source.is_one_block or (source.height == 1 and stack.matrices.columns % source.width == 0)
        return flattened(stack, dtype.itemsize, join_matrices=not self.needs_amax) if is_free else stack

    def largest(self, queue: Queue, stack: Stack, given: Amax | None) -> Largest:
        return Largest(*(given or (surveyed(queue, stack, self.source) if self.needs_amax else Amax(None))))


class QuantizeTiles(Tiles):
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
    return shape if is_usual and (not recipe.candidates or (recipe.estimate and shape == (1, RUN))) else None


def quantize(
    queue: Queue,
    stack: Stack,
    source: Source,
    writer: RunWriter,
    rounding: Rounding,
    amax: Amax | None,
    out: Packed,
) -> None:
    spec = QuantizeTiles(source, writer)
    stack = spec.flattened(stack, source.floats.dtype)
    arrays = stack.matrices, out.data, out.scales, out.global_scale
    params = Params(*arrays, spec.largest(queue, stack, amax), Draws.of(rounding))
    queue.launch(Kernel(quantize_tiles, spec), source.tiling.blocks(stack), params)
