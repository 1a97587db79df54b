"""How a stack of matrices is shared out among threads.

A block of threads takes a tile 128 columns wide. Each thread holds a *patch*: four neighbouring rows
of one *run* of neighbouring columns. With runs of 16:

            columns 0-15   16-31   ...   112-127
    rows 0-3    thread 0       1               7        warp 0 holds rows 0 to 15,
    rows 4-7           8       9              15        and the block 128 rows
    ...

So the loads of a warp fill whole sectors whether the rows or the columns are contiguous.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx.warp import block_index, thread_index
from numbafp4.device.specialise import inline
from numbafp4.kernels.grid import pieces, quotient
from numbafp4.kernels.quant.convert import merged_axes
from numbafp4.runtime.kernel import ADDRESS, INT32, INT64
from numbafp4.runtime.views import DeviceArray

THREADS = 256
TILE_COLUMNS = 128
PATCH_ROWS = 4
RUN = 16
ALIGNMENT = 16
DTYPES = (BFLOAT16, FLOAT16, FLOAT32)
# Rows and columns are counted in 32 bits. A block this long is a whole row or matrix.
LARGEST = 1 << 30


class Planes(NamedTuple):
    """Float matrices in memory. `pitch` is the bytes between rows, or between columns if `transposed`."""

    address: int
    matrix_pitch: int
    pitch: int
    rows: int
    columns: int
    matrices: int
    transposed: bool

    @property
    def arguments(self) -> tuple[int, ...]:
        """For a kernel's first `PLANE_PARAMETERS`."""
        return self[:5]

    def tiles(self, run: int) -> int:
        return self.matrices * -(-self.rows // tile_rows(run)) * -(-self.columns // TILE_COLUMNS)


PLANE_PARAMETERS = (ADDRESS, INT64, INT64, INT32, INT32)


class Patch(NamedTuple):
    """It may lie past the edges of its matrix, which has `rows` and `columns`."""

    matrix: Int
    row: Int
    column: Int
    rows: Int
    columns: Int


def tile_rows(run: int) -> int:
    return THREADS * run // TILE_COLUMNS * PATCH_ROWS


@functools.cache
def patch_finder(run: int, warp_runs: int | None = None) -> Callable[[Int, Int], Patch]:
    """A warp is as wide as its tile, unless it is narrowed to `warp_runs` and made taller."""
    height, warp_runs = tile_rows(run), warp_runs or TILE_COLUMNS // run
    threads_down = height // PATCH_ROWS

    @inline
    def find_patch(rows: Int, columns: Int) -> Patch:
        across, down = pieces(columns, TILE_COLUMNS), pieces(rows, height)
        band, thread = quotient(block_index(), across), thread_index() & THREADS - 1
        matrix, stripe = quotient(band, down), quotient(thread, warp_runs * threads_down)
        row = (band - matrix * down) * height + (quotient(thread, warp_runs) & threads_down - 1) * PATCH_ROWS
        column = (block_index() - band * across) * TILE_COLUMNS + (
            stripe * warp_runs + (thread & warp_runs - 1)
        ) * run
        return Patch(matrix, i32(row), i32(column), rows, columns)

    return find_patch


def planes_of(view: DeviceArray) -> Planes | None:
    """`[..., rows, columns]` or one row, if its dtype, sizes and strides suit the kernels."""
    *leading, (rows, row_stride), (columns, column_stride) = (
        (1, 0),
        *zip(view.shape, view.byte_strides, strict=True),
    )
    *outer, (matrices, matrix_pitch) = merged_axes(leading) or [(1, 0)]
    size = view.dtype.itemsize
    if view.dtype not in DTYPES or outer or columns % RUN or not view.size:
        return None
    if column_stride == size:
        planes, alignment = (
            Planes(view.pointer, matrix_pitch, row_stride, rows, columns, matrices, False),
            ALIGNMENT,
        )
    elif row_stride == size and rows % PATCH_ROWS == 0:
        planes = Planes(view.pointer, matrix_pitch, column_stride, rows, columns, matrices, True)
        alignment = PATCH_ROWS * size
    else:
        return None
    is_aligned = not (planes.address | planes.matrix_pitch | planes.pitch) % alignment
    return planes if is_aligned and max(rows, columns, planes.tiles(4)) < LARGEST else None


def flattened(planes: Planes, itemsize: int, join_matrices: bool) -> Planes:
    """Contiguous matrices as rows one tile wide, so that each tile is one stretch of memory."""
    _, matrix_pitch, pitch, rows, columns, matrices, transposed = planes
    if transposed or (rows > 1 and pitch != columns * itemsize):
        return planes
    size = rows * columns
    if join_matrices and matrix_pitch == size * itemsize:
        size, matrices = size * matrices, 1
    if size % TILE_COLUMNS or size // TILE_COLUMNS >= LARGEST:
        return planes
    shape = (size // TILE_COLUMNS, TILE_COLUMNS, matrices)
    return Planes(planes.address, matrix_pitch, TILE_COLUMNS * itemsize, *shape, False)


@inline
def is_inside(patch: Patch, row: Int) -> bool:
    """Of one of a patch's four rows."""
    return i32(patch.row + row) < patch.rows and patch.column < patch.columns


@inline
def position_of(patch: Patch, row: Int) -> Int:
    """Of a run's first value, in C order through all the matrices."""
    return (patch.matrix * patch.rows + patch.row) * patch.columns + patch.column + row * patch.columns
