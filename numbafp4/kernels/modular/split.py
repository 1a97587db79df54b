"""Writing a matrix's digits where a product reads them.

The matrix's columns lie along K. A thread takes a *run* of eight entries, and stores a word for each digit.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic import modular
from numbafp4.arithmetic.digits import Alphabet
from numbafp4.arithmetic.modular import NARROW, ZERO, Modulus, PackedModulus
from numbafp4.arithmetic.primitives import Int, i32, i64, u64
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import device, registers, unrolled
from numbafp4.kernels.gemm.layout import ATOM_K, ATOM_N
from numbafp4.kernels.grid import THREADS, blocks_for, udiv
from numbafp4.runtime.kernel import Items, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import Scheme

cuda = import_cuda()

RUN = 8
ATOM_RUNS = ATOM_N * ATOM_K // RUN
_NARROW_MASK = np.uint64(NARROW - 1)


class Extent(NamedTuple):
    """A matrix's shape, and its strides in items."""

    rows: int64
    columns: int64
    row_stride: int64
    column_stride: int64


def extent_of(matrix: DeviceArray) -> Extent:
    return Extent(*matrix.shape, *[stride // matrix.dtype.itemsize for stride in matrix.byte_strides])


class Planes(NamedTuple):
    """Each digit of each multiple has a plane of `rows` by `columns`, zero-padded. Steps are in runs."""

    rows: int64
    columns: int64
    pitch: int64  # to the next row, or to the next atom along K
    digit_step: int64
    shifts: int64 = 1
    shift_step: int64 = 0


@dataclass(frozen=True)
class ByteRows:
    """A plane's layout: rows with a byte for each digit."""

    bits = 8

    @property
    def word(self) -> np.dtype:
        return np.dtype(f"u{RUN * self.bits // 8}")

    @device
    def place(self, run: Int, planes: Planes) -> tuple[Int, Int, Int]:
        """Return the row and the column at which a run starts, and its word in a plane."""
        row = udiv(run, planes.columns >> 3)
        within = run - row * (planes.columns >> 3)
        return i64(row), i64(RUN * within), row * planes.pitch + within

    @device
    def code(self, digit: Int) -> Int:
        return digit & 0xFF


class NibbleRows(ByteRows):
    """Rows with the E2M1 code for half of each digit."""

    bits = 4

    @device
    def code(self, digit: Int) -> Int:
        size = abs(digit)
        return (size if size <= 4 else size // 2 + 2) | (8 if digit < 0 else 0)


class ByteAtoms(ByteRows):
    """The atoms of prepared weights."""

    @device
    def place(self, run: Int, planes: Planes) -> tuple[Int, Int, Int]:
        k_atom = udiv(run, planes.rows * (ATOM_K // RUN))
        within = run - k_atom * planes.rows * (ATOM_K // RUN)
        channel = (within >> 7) * 16 + (within >> 1 & 7) * 2 + (within >> 6 & 1)
        column = k_atom * ATOM_K + (within >> 4 & 3) * 16 + (within & 1) * RUN
        return i64(channel), i64(column), k_atom * planes.pitch + within


class Params(NamedTuple):
    source: Annotated[Items, "dtype"]
    target: Annotated[Items, "layout.word"]
    extent: Extent
    planes: Planes
    digits: int64
    modulus: PackedModulus


@dataclass(frozen=True)
class Split:
    alphabet: Alphabet
    layout: ByteRows
    dtype: np.dtype
    is_narrow: bool
    launch_config = LaunchConfig(THREADS, resident_blocks=4)

    @property
    def largest_item(self) -> np.uint64:
        """A negative item reads as more than this."""
        return np.uint64(np.iinfo(self.dtype).max)

    @device
    def load(self, params: Params, row: Int, column: Int, modulus: Modulus, residues: Items) -> None:
        """Read a run's residues. Most runs are whole and already reduced, and need no check of each entry."""
        rows, columns, row_stride, column_stride = params.extent
        first = row * row_stride + column * column_stride
        if row < rows and column + RUN <= columns:
            largest = ZERO
            for i in unrolled(RUN):
                residues[i] = u64(params.source[first + i * column_stride])
                largest = max(largest, residues[i])
            if largest <= min(modulus.p - np.uint64(1), self.largest_item):
                return
        for i in unrolled(RUN):
            is_inside = row < rows and i < columns - column
            item = params.source[first + i * column_stride] if is_inside else self.dtype.type(0)
            residues[i] = modular.residue(item, modulus)


@cuda.jit
def split_digits(spec: Split, params: Params) -> None:
    alphabet, layout = spec.alphabet, spec.layout
    scale = modular.scale_and_add_narrow if spec.is_narrow else modular.scale_and_add
    planes, modulus = params.planes, modular.unpack_modulus(params.modulus)
    residues, rests = registers(RUN, np.uint64), registers(RUN, np.int64)
    for run in range(cuda.grid(1), planes.rows * planes.columns >> 3, cuda.gridsize(1)):
        row, column, at = layout.place(run, planes)
        spec.load(params, row, column, modulus, residues)
        if spec.is_narrow:
            for i in unrolled(RUN):
                residues[i] &= _NARROW_MASK  # this changes nothing, and lets the compiler keep to 32 bits
        for shift in range(planes.shifts):
            if alphabet.base and shift:
                for i in unrolled(RUN):
                    residues[i] = scale(residues[i], alphabet.base, 0, modulus)
            for i in unrolled(RUN):
                rests[i] = alphabet.first_rest(residues[i], modulus)
            for index in range(params.digits):
                word = ZERO
                for i in unrolled(RUN):
                    digit, rests[i] = alphabet.next_digit(rests[i], index)
                    word |= u64(layout.code(i32(digit))) << u64(layout.bits * i)
                params.target[at + shift * planes.shift_step + index * planes.digit_step] = word


def split(
    queue: Queue, matrix: DeviceArray, scheme: Scheme, layout: ByteRows, planes: Planes, target: DeviceArray
) -> None:
    kernel = Kernel(split_digits, Split(scheme.alphabet, layout, matrix.dtype, scheme.modulus <= NARROW))
    modulus = modular.pack_modulus(scheme.modulus)
    params = Params(matrix, target, extent_of(matrix), planes, scheme.digits, modulus)
    queue.launch(kernel, blocks_for(planes.rows * planes.columns // RUN, queue.gpu), params)
