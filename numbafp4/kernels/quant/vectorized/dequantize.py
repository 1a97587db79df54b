"""From codes and scales back to values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import int32

from numbafp4.arithmetic.floats import magnitude_bits
from numbafp4.arithmetic.hadamard import rotate_back
from numbafp4.arithmetic.primitives import Float, Int, float_of, i32, minimum, multiply
from numbafp4.arithmetic.scales import multiplier_for, safe_multiplier, scaled_value
from numbafp4.blocking import Blocking
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.convert import can_decode
from numbafp4.device.ptx.memory import load_integer
from numbafp4.device.ptx.warp import block_index
from numbafp4.device.specialise import device, unrolled
from numbafp4.formats import BlockFormat, packing_group
from numbafp4.kernels.quant.vectorized.codec import RunDecoder
from numbafp4.kernels.quant.vectorized.tiles import (
    ALIGNMENT,
    LARGEST,
    RUN,
    THREAD_ROWS,
    THREADS,
    TILE_COLUMNS,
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
from numbafp4.runtime.kernel import Address, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue

cuda = import_cuda()


class Params(NamedTuple):
    out: Matrices
    data: Address
    scales: Address
    global_scales: Address
    row_shift: int32  # the logarithms of the rows and columns that one stored scale covers
    column_shift: int32


@cuda.jit
def dequantize_tiles(spec: "Dequantize", params: Params) -> None:
    tile = spec.tiling.thread_tile(params.out, block_index())
    if is_inside(params.out, tile, 0):
        at = params.global_scales + 4 * tile.matrix
        global_scale = float_of(load_integer("int32")(at) if spec.format.has_global_scale else 0)
        rows = tuple(spec.load_row(params, tile, i) for i in unrolled(THREAD_ROWS))
        runs = tuple(spec.reader.values(rows[i][0], rows[i][1], global_scale) for i in unrolled(THREAD_ROWS))
        spec.target.store(params.out, tile, runs)


@dataclass(frozen=True)
class RunReader:
    format: BlockFormat
    hadamard: bool
    has_convert: bool
    run: int = RUN

    @property
    def decoder(self) -> RunDecoder:
        return RunDecoder(self.format.element, self.format.element.bits, self.run, self.has_convert)

    @device
    def values(self, quads: tuple, scale: Int, global_scale: Float) -> tuple:
        codes, multiplier = self.decoder.decode(quads), multiplier_for(self.format)(scale, global_scale)
        if magnitude_bits(multiplier) <= safe_multiplier(self.format.element):
            values = tuple(multiply(codes[i], multiplier) for i in unrolled(self.run))
            return rotate_back(values, False) if self.hadamard else values
        values = tuple(scaled_value(codes[i], multiplier) for i in unrolled(self.run))
        return rotate_back(values, True) if self.hadamard else values


@dataclass(frozen=True)
class Dequantize:
    format: BlockFormat
    dtype: np.dtype
    transposed: bool
    hadamard: bool
    has_convert: bool

    launch_config = LaunchConfig(THREADS)

    @property
    def run(self) -> int:
        """One 16-byte store where it can be, since longer runs write half a sector at a time."""
        shortest = max(ALIGNMENT // self.dtype.itemsize, packing_group(self.format.element)[0])
        return RUN if self.transposed or self.hadamard else shortest

    @property
    def tiling(self) -> Tiling:
        """A tall, narrow warp writes whole cache lines of a transposed result."""
        return Tiling(self.run, 2 if self.transposed else None)

    @property
    def codes(self) -> CodeRun:
        return CodeRun(self.format.element.bits, self.run)

    @property
    def reader(self) -> RunReader:
        return RunReader(self.format, self.hadamard, self.has_convert, self.run)

    @property
    def target(self) -> TileTransfer:
        return TileTransfer(self.dtype, self.transposed, self.run)

    @device
    def load_row(self, params: Params, tile: ThreadTile, i: Int) -> tuple[tuple, Int]:
        """Return a run's quads and its scale. A row past the last repeats it."""
        out, scale_size = params.out, 1 if self.format.scale else 4
        row = minimum(i, out.rows - 1 - tile.row)
        down = i32((i32(out.rows - 1) >> params.row_shift) + 1)
        across = i32((i32(out.columns - 1) >> params.column_shift) + 1)
        scale_row = tile.matrix * down + i32(i32(tile.row + row) >> params.row_shift)
        index = scale_row * across + i32(tile.column >> params.column_shift)
        scale = load_integer("uint8" if self.format.scale else "uint32")(params.scales + index * scale_size)
        return self.codes.load(params.data + self.codes.offset_of(position_of(out, tile, row))), i32(scale)


def scale_shifts(blocking: Blocking) -> tuple[int, int] | None:
    """Return the params' two shifts, if this kernel can handle the blocks."""
    height = LARGEST if blocking.scale_rows == 1 else blocking.rows_per_scale
    width = LARGEST if blocking.blocks_across == 1 else blocking.block_columns
    if height.bit_count() > 1 or width.bit_count() > 1 or width < RUN:
        return None
    return height.bit_length() - 1, width.bit_length() - 1


def dequantize(
    queue: Queue, q: Packed, shifts: tuple[int, int], stack: Stack, dtype: np.dtype, architecture: str
) -> None:
    blocking, format, width = q.blocking, q.blocking.format, 1 << shifts[1]
    if blocking.scale_rows == blocking.blocks_across == 1:
        stack = flattened(stack, dtype.itemsize, join_matrices=False)
    elif blocking.rows_per_scale == 1 and width <= TILE_COLUMNS and stack.matrices.columns % width == 0:
        stack = flattened(stack, dtype.itemsize, join_matrices=not format.has_global_scale)
        shifts = (0, shifts[1])
    has_convert = can_decode(format.element, architecture)
    spec = Dequantize(format, dtype, stack.transposed, blocking.hadamard, has_convert)
    params = Params(stack.matrices, q.data, q.scales, q.global_scale, *shifts)
    queue.launch(Kernel(dequantize_tiles, spec), spec.tiling.blocks(stack), params)
