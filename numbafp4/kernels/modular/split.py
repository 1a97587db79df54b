"""Writing a matrix's digits where a product reads them. Its columns lie along K, and a thread takes eight."""

import functools
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.digits import Alphabet, splitter
from numbafp4.arithmetic.modular import ZERO, modulus_of, residue, scale_and_add
from numbafp4.arithmetic.primitives import Int, i32, i64, u64
from numbafp4.compat import import_cuda, inline
from numbafp4.kernels.grid import THREADS, blocks_for, quotient
from numbafp4.kernels.slabs import SLAB_K, STRIP
from numbafp4.runtime.kernel import INT64, Items, Kernel, as_signed, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import Scheme
from numbafp4.unroll import collect, fold, map_values

cuda = import_cuda()

RUN = 8
# Rows of bytes, slabs of bytes, or rows of E2M1 codes for half of each digit.
ROWS, SLABS, NIBBLES = "rows", "slabs", "nibbles"
SLAB_RUNS = STRIP * SLAB_K // RUN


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
    along = quotient(index, rows * (SLAB_K // RUN))
    within = index - along * rows * (SLAB_K // RUN)
    channel = (within >> 7) * 16 + (within >> 3 & 7) * 2
    column = along * SLAB_K + (within >> 6 & 1) * 32 + (within & 1) * 16 + (within >> 1 & 3) * 4
    return i64(channel), i64(column), along * pitch + within


@inline
def _halved_code(digit: Int) -> Int:
    size = abs(digit)
    return (size if size <= 4 else size // 2 + 2) | (8 if digit < 0 else 0)


@functools.cache
def split_kernel(alphabet: Alphabet, layout: str, dtype: np.dtype) -> Kernel:
    (start, next_digit), base = splitter(alphabet), alphabet.base
    place, width = (_place_in_slabs, 4) if layout == SLABS else (_place_in_rows, RUN)
    code_of, bits = (_halved_code, 4) if layout == NIBBLES else (inline(lambda digit: digit & 0xFF), 8)

    @inline
    def load(i: int, context: Any) -> tuple:
        source, row, column, (rows, columns, row_stride, column_stride) = context
        exists = row + i // width < rows and column + i % width < columns
        at = row * row_stride + column * column_stride + (i // width * row_stride + i % width * column_stride)
        return (source[at] if exists else nothing,)

    nothing = dtype.type(0)
    load_all, reduce_all, start_all = collect(load, RUN), map_values(residue, RUN), map_values(start, RUN)
    shift_all = map_values(inline(lambda r, modulus: scale_and_add(r, base, 0, modulus)), RUN)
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
        modulus_bits: int,
    ) -> None:
        modulus, extent = modulus_of(modulus_bits), (rows, columns, row_stride, column_stride)
        for index in range(cuda.grid(1), padded_rows * padded_columns >> 3, cuda.gridsize(1)):
            row, column, at = place(index, padded_rows, padded_columns, pitch)
            residues = reduce_all(load_all((source, row, column, extent)), modulus)
            for shift in range(shifts):
                if base and shift:
                    residues = shift_all(residues, modulus)
                rests = start_all(residues, modulus)
                for digit in range(digits):
                    pairs = step_all(rests, digit)
                    target[at + shift * shift_step + digit * digit_step] = pack(ZERO, pairs)
                    rests = rests_of(pairs, 0)

    arrays = (pointer_to(dtype), pointer_to(f"u{bits}"))
    return Kernel(f"split {alphabet} {layout} {dtype}", split, (*arrays, *[INT64] * 12), THREADS)


def split(queue: Queue, matrix: DeviceArray, scheme: Scheme, planes: Planes, target: DeviceArray) -> None:
    strides = [stride // matrix.dtype.itemsize for stride in matrix.byte_strides]
    kernel = split_kernel(scheme.alphabet, planes.layout, matrix.dtype)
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
        as_signed(scheme.modulus),
    )
