"""Writing a matrix's digits where a product reads them. Its columns lie along K, and a thread takes eight."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.digits import Alphabet, splitter
from numbafp4.arithmetic.modular import (
    NARROW,
    ZERO,
    described,
    modulus_of,
    residue,
    scale_and_add,
    scale_and_add_narrow,
)
from numbafp4.arithmetic.primitives import Int, i32, i64, u64
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import ATOM_K, ATOM_N
from numbafp4.kernels.grid import THREADS, blocks_for, quotient
from numbafp4.kernels.modular import MODULUS
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import Scheme
from numbafp4.unroll import collect, fold, map_values, reduce_values

cuda = import_cuda()

RUN = 8
# Rows of bytes, slabs of bytes, or rows of E2M1 codes for half of each digit.
ROWS, SLABS, NIBBLES = "rows", "slabs", "nibbles"
SLAB_RUNS = ATOM_N * ATOM_K // RUN


class Planes(NamedTuple):
    """Each digit of each multiple has a plane of `rows` by `columns`, zero-padded. Steps are in runs."""

    layout: str
    rows: int
    columns: int
    pitch: int  # to the next row, or to the next slab along K
    digit_step: int
    shifts: int = 1
    shift_step: int = 0


@inline
def _place_in_rows(index: Int, rows: Int, columns: Int, pitch: Int) -> tuple[Int, Int, Int]:
    row = quotient(index, columns >> 3)
    run = index - row * (columns >> 3)
    return i64(row), i64(RUN * run), row * pitch + run


@inline
def _place_in_slabs(index: Int, rows: Int, columns: Int, pitch: Int) -> tuple[Int, Int, Int]:
    """A run is four of K for each of two channels, which is half of a lane's registers."""
    along = quotient(index, rows * (ATOM_K // RUN))
    within = index - along * rows * (ATOM_K // RUN)
    channel = (within >> 7) * 16 + (within >> 3 & 7) * 2
    column = along * ATOM_K + (within >> 6 & 1) * 32 + (within & 1) * 16 + (within >> 1 & 3) * 4
    return i64(channel), i64(column), along * pitch + within


@inline
def _halved_code(digit: Int) -> Int:
    size = abs(digit)
    return (size if size <= 4 else size // 2 + 2) | (8 if digit < 0 else 0)


def _loader(dtype: np.dtype, width: int) -> Callable[..., tuple]:
    """`residues = load(source, row, column, extent, modulus)`, of a run in rows of `width`."""
    nothing, height = dtype.type(0), RUN // width

    @inline
    def item(i: int, context: Any) -> Any:
        source, at, row_stride, column_stride = context
        return source[at + (i // width * row_stride + i % width * column_stride)]

    @inline
    def checked_residue(i: int, context: Any) -> tuple:
        place, rows, columns, modulus = context
        return (residue(item(i, place) if i // width < rows and i % width < columns else nothing, modulus),)

    load_checked, load_all = (
        collect(checked_residue, RUN),
        collect(inline(lambda i, c: (u64(item(i, c)),)), RUN),
    )
    largest = reduce_values(inline(lambda a, b: max(a, b)), RUN)
    most = np.uint64(np.iinfo(dtype).max)  # a negative item reads as more

    @inline
    def load(source: Any, row: Int, column: Int, extent: Any, modulus: Any) -> tuple:
        rows, columns, row_stride, column_stride = extent
        place = (source, row * row_stride + column * column_stride, row_stride, column_stride)
        if row + height <= rows and column + width <= columns:
            values = load_all(place)
            if largest(ZERO, values) <= min(modulus.p - np.uint64(1), most):
                return values
        return load_checked((place, rows - row, columns - column, modulus))

    return load


@functools.cache
def split_kernel(alphabet: Alphabet, layout: str, dtype: np.dtype, is_narrow: bool) -> OldKernel:
    (start, next_digit), base = splitter(alphabet), alphabet.base
    place, width = (_place_in_slabs, 4) if layout == SLABS else (_place_in_rows, RUN)
    code_of, bits = (_halved_code, 4) if layout == NIBBLES else (inline(lambda digit: digit & 0xFF), 8)

    load, start_all = _loader(dtype, width), map_values(start, RUN)
    scale = scale_and_add_narrow if is_narrow else scale_and_add
    shift_all = map_values(inline(lambda r, modulus: scale(r, base, 0, modulus)), RUN)
    # A mask that changes nothing lets the compiler keep to 32 bits.
    mask = np.uint64(NARROW - 1 if is_narrow else 2**64 - 1)
    mask_all = map_values(inline(lambda r, _: r & mask), RUN)
    step_all, rests_of = map_values(next_digit, RUN), map_values(inline(lambda pair, _: pair[1]), RUN)
    pack = fold(inline(lambda i, word, pairs: word | u64(code_of(i32(pairs[i][0]))) << u64(bits * i)), RUN)

    def split(
        source: Items,
        target: Items,
        rows: int,
        columns: int,
        row_stride: int,
        column_stride: int,
        padded_rows: int,
        padded_columns: int,
        pitch: int,
        digit_step: int,
        shifts: int,
        shift_step: int,
        digits: int,
        p: int,
        reciprocal: float,
        fixed_reciprocal: int,
    ) -> None:
        modulus, extent = (
            modulus_of(p, reciprocal, fixed_reciprocal),
            (rows, columns, row_stride, column_stride),
        )
        for index in range(cuda.grid(1), padded_rows * padded_columns >> 3, cuda.gridsize(1)):
            row, column, at = place(index, padded_rows, padded_columns, pitch)
            residues = mask_all(load(source, row, column, extent, modulus), 0)
            for shift in range(shifts):
                if base and shift:
                    residues = shift_all(residues, modulus)
                rests = start_all(residues, modulus)
                for digit in range(digits):
                    pairs = step_all(rests, digit)
                    target[at + shift * shift_step + digit * digit_step] = pack(ZERO, pairs)
                    rests = rests_of(pairs, 0)

    arrays = (pointer_to(dtype), pointer_to(f"u{bits}"))
    return OldKernel(
        f"split {alphabet} {layout} {dtype} {is_narrow}",
        split,
        (*arrays, *[INT64] * 11, *MODULUS),
        THREADS,
        resident_blocks=4,
    )


def split(queue: Queue, matrix: DeviceArray, scheme: Scheme, planes: Planes, target: DeviceArray) -> None:
    strides = [stride // matrix.dtype.itemsize for stride in matrix.byte_strides]
    kernel = split_kernel(scheme.alphabet, planes.layout, matrix.dtype, scheme.modulus <= NARROW)
    blocks = blocks_for(planes.rows * planes.columns // RUN, queue.gpu)
    queue.launch(
        kernel,
        blocks,
        matrix,
        target,
        *matrix.shape,
        *strides,
        *planes[1:],
        scheme.digits,
        *described(scheme.modulus),
    )
