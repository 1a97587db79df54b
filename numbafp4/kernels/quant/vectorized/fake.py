"""Quantising and decoding again in one pass, so that the codes never leave the registers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.primitives import bits_of
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.memory import store_words
from numbafp4.device.ptx.warp import block_index, thread_index
from numbafp4.device.ptx.words import advanced
from numbafp4.device.specialise import unrolled
from numbafp4.kernels.quant.amax import Amax
from numbafp4.kernels.quant.vectorized.codec import Draws
from numbafp4.kernels.quant.vectorized.dequantize import RunReader
from numbafp4.kernels.quant.vectorized.quantize import Tiles
from numbafp4.kernels.quant.vectorized.rows import Rows, row_address, threads_for
from numbafp4.kernels.quant.vectorized.source import Largest, largest_in
from numbafp4.kernels.quant.vectorized.tiles import (
    RUN,
    THREAD_ROWS,
    Matrices,
    Stack,
    is_inside,
    position_of,
)
from numbafp4.kernels.quant.vectorized.transfer import TileTransfer
from numbafp4.rounding import Rounding
from numbafp4.runtime.kernel import Address, Kernel
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_ONE = np.float32(1)


class Params(NamedTuple):
    x: Matrices
    out: Matrices
    draws: Draws
    amax: Largest
    global_scales: Address


@cuda.jit
def round_tiles(spec: "RoundTiles", params: Params) -> None:
    source, writer, x = spec.source, spec.writer, params.x
    source.overlap.wait()
    tile, offset = source.tiling.thread_tile(x, block_index()), writer.encoder.first_position(params.draws)
    runs = source.load(x, tile)
    largest = largest_in(params.amax, tile.matrix) if spec.needs_amax else params.amax.bits
    matrix, first, rounded = writer.recipe.matrix(largest), offset + position_of(x, tile, 0), runs
    if spec.keeps_global_scale_apart and tile.row | tile.column == 0:
        store_words("global", 1)(params.global_scales + 4 * tile.matrix, (bits_of(matrix.global_scale),))
    for row in unrolled(THREAD_ROWS):
        if not source.is_one_block:
            largest = source.maximum.of_row(runs, row, largest)
        if is_inside(x, tile, row):
            scale, factor = writer.choose(runs[row], largest, matrix)
            quads = writer.encode(runs[row], factor, advanced(first, row, x.columns), params.draws.seed)
            values = spec.reader.values(quads, scale, matrix.global_scale)
            if spec.target.transposed:
                rounded = rounded[1:] + (values,)  # noqa: RUF005, since Numba cannot unpack here
            else:
                spec.target.store_row(params.out, tile, row, values)
    if spec.target.transposed and is_inside(x, tile, 0):
        spec.target.store(params.out, tile, rounded)


@dataclass(frozen=True)
class RoundTiles(Tiles):
    """The `reader` may undo less than the `writer` did, for a product that does the rest."""

    reader: RunReader
    target: TileTransfer

    @property
    def keeps_global_scale_apart(self) -> bool:
        return self.writer.recipe.format.has_global_scale and not self.reader.format.has_global_scale


class RowParams(NamedTuple):
    x: Matrices
    out: Matrices
    draws: Draws


@cuda.jit
def round_rows(spec: "RoundRows", params: RowParams) -> None:
    spec.overlap.wait()
    x, writer, row = params.x, spec.writer, block_index()
    start, first = row_address(x, row), writer.encoder.first_position(params.draws) + row * x.columns
    (scale, factor), target = spec.choose(start, x.columns), row_address(params.out, row)
    for column in range(thread_index() * RUN, x.columns, spec.threads * RUN):
        quads = writer.encode(spec.load(start, column), factor, first + column, params.draws.seed)
        spec.floats.store(
            target + column * spec.floats.dtype.itemsize, spec.reader.values(quads, scale, _ONE)
        )


@dataclass(frozen=True)
class RoundRows(Rows):
    reader: RunReader


def by_tiles(
    queue: Queue,
    spec: RoundTiles,
    stacks: tuple[Stack, Stack],
    rounding: Rounding,
    amax: Amax | None,
    global_scales: DeviceArray | None = None,
) -> None:
    """The `stacks` are the input and the result."""
    x, out = spec.flattened(stacks[0], spec.source.floats.dtype), spec.flattened(stacks[1], spec.target.dtype)
    if (x.matrices.rows, x.depth) != (out.matrices.rows, out.depth):
        x, out = stacks
    params = Params(x.matrices, out.matrices, Draws.of(rounding), spec.largest(queue, x, amax), global_scales)
    queue.launch(Kernel(round_tiles, spec), spec.source.tiling.blocks(x), params)


def by_rows(queue: Queue, spec: RoundTiles, stacks: tuple[Stack, Stack], rounding: Rounding) -> None:
    """Do the same with a scale for each row. Neither stack is transposed, and they have one dtype."""
    (x, out), source = stacks, spec.source
    rows = RoundRows(
        source.run, source.hadamard, threads_for(x.matrices.columns), spec.writer, source.overlap, spec.reader
    )
    params = RowParams(x.matrices, out.matrices, Draws.of(rounding))
    queue.launch(Kernel(round_rows, rows), x.depth * x.matrices.rows, params)
