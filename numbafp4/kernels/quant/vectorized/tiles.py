"""How a stack of matrices is shared out among threads.

A block of threads takes a tile 128 columns wide. Each thread holds a *thread tile*: four neighbouring rows
of one *run* of neighbouring columns. With runs of 16:

            columns 0-15   16-31   ...   112-127
    rows 0-3    thread 0       1               7        warp 0 holds rows 0 to 15,
    rows 4-7           8       9              15        and the block 128 rows
    ...

So the loads of a warp fill whole sectors whether the rows or the columns are contiguous.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numba import int32, int64

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import Int, ceil_div, i32
from numbafp4.device.ptx.warp import thread_index
from numbafp4.device.specialise import device, inline
from numbafp4.kernels.grid import ceil_udiv, udiv
from numbafp4.kernels.quant.convert import merged_axes
from numbafp4.runtime.kernel import Address
from numbafp4.runtime.views import DeviceArray

THREADS = 256
TILE_COLUMNS = 128
THREAD_ROWS = 4
RUN = 16
ALIGNMENT = 16
DTYPES = (BFLOAT16, FLOAT16, FLOAT32)
# Rows and columns are counted in 32 bits. A block this long is a whole row or matrix.
LARGEST = 1 << 30


class Matrices(NamedTuple):
    """Float matrices in memory. `pitch` is the bytes between rows, or between transposed columns."""

    address: Address
    matrix_pitch: int64
    pitch: int64
    rows: int32
    columns: int32


class Stack(NamedTuple):
    matrices: Matrices
    depth: int
    transposed: bool


class ThreadTile(NamedTuple):
    """It may lie past the edges of its matrix."""

    matrix: Int
    row: Int
    column: Int


@dataclass(frozen=True)
class Tiling:
    """A warp is as wide as its tile, unless it is narrowed to `narrow_runs` and made taller."""

    run: int = RUN
    narrow_runs: int | None = None

    @property
    def height(self) -> int:
        return THREADS * self.run // TILE_COLUMNS * THREAD_ROWS

    def blocks(self, stack: Stack) -> int:
        return stack.depth * self.tiles_of(stack.matrices)

    def tiles_of(self, x: Matrices) -> int:
        """Count those of one matrix."""
        return ceil_div(x.rows, self.height) * ceil_div(x.columns, TILE_COLUMNS)

    @device
    def thread_tile(self, x: Matrices, index: Int) -> ThreadTile:
        """Return this thread's part of a tile. Tiles are numbered in C order, through all the matrices."""
        warp_runs, threads_down = self.narrow_runs or TILE_COLUMNS // self.run, self.height // THREAD_ROWS
        across, down = ceil_udiv(x.columns, TILE_COLUMNS), ceil_udiv(x.rows, self.height)
        m_block, thread = udiv(index, across), thread_index() & THREADS - 1
        matrix, stripe = udiv(m_block, down), udiv(thread, warp_runs * threads_down)
        own_row = (udiv(thread, warp_runs) & threads_down - 1) * THREAD_ROWS
        own_column = (stripe * warp_runs + (thread & warp_runs - 1)) * self.run
        row, column = (m_block - matrix * down) * self.height, (index - m_block * across) * TILE_COLUMNS
        return ThreadTile(matrix, i32(row + own_row), i32(column + own_column))


def stack_of(view: DeviceArray) -> Stack | None:
    """Describe `[..., rows, columns]` or one row, if its dtype, sizes and strides suit the kernels."""
    axes = [(1, 0), *zip(view.shape, view.byte_strides, strict=True)]
    *leading, (rows, row_stride), (columns, column_stride) = axes
    *outer, (depth, matrix_pitch) = merged_axes(leading) or [(1, 0)]
    size = view.dtype.itemsize
    transposed = column_stride != size
    if view.dtype not in DTYPES or outer or columns % RUN or not view.size:
        return None
    if transposed and (row_stride != size or rows % THREAD_ROWS):
        return None
    pitch, alignment = (column_stride, THREAD_ROWS * size) if transposed else (row_stride, ALIGNMENT)
    stack = Stack(Matrices(view.pointer, matrix_pitch, pitch, rows, columns), depth, transposed)
    is_aligned = not (view.pointer | matrix_pitch | pitch) % alignment
    return stack if is_aligned and max(rows, columns, Tiling(4).blocks(stack)) < LARGEST else None


def flattened(stack: Stack, itemsize: int, join_matrices: bool) -> Stack:
    """Recast contiguous matrices as rows one tile wide, so that each tile is one stretch of memory."""
    (address, matrix_pitch, pitch, rows, columns), depth, transposed = stack
    if transposed or (rows > 1 and pitch != columns * itemsize):
        return stack
    size = rows * columns
    if join_matrices and matrix_pitch == size * itemsize:
        size, depth = size * depth, 1
    if size % TILE_COLUMNS or size // TILE_COLUMNS >= LARGEST:
        return stack
    matrices = Matrices(address, matrix_pitch, TILE_COLUMNS * itemsize, size // TILE_COLUMNS, TILE_COLUMNS)
    return Stack(matrices, depth, False)


@inline
def is_inside(x: Matrices, tile: ThreadTile, row: Int) -> bool:
    """Say whether that one of the thread's four rows exists."""
    return i32(tile.row + row) < x.rows and tile.column < x.columns


@inline
def position_of(x: Matrices, tile: ThreadTile, row: Int) -> Int:
    """Return the place of a run's first value, in C order through all the matrices."""
    return (tile.matrix * x.rows + tile.row) * x.columns + tile.column + row * x.columns
