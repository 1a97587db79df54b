"""From sums of digits' products to residues, and the small table that the product and the join read."""

import functools
from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.digits import Alphabet, crt_modulus, crt_weight, joiner
from numbafp4.arithmetic.modular import add, modulus_of
from numbafp4.arithmetic.primitives import i64, u64
from numbafp4.compat import import_cuda
from numbafp4.kernels.grid import THREADS, blocks_for, quotient
from numbafp4.runtime.kernel import INT64, Items, Kernel, as_signed, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import Scheme

cuda = import_cuda()

_WORDS = pointer_to(np.int64)


class Table(NamedTuple):
    """Made on the GPU, since a copy from the host could not be captured in a graph."""

    counts: DeviceArray  # of each product's rows
    moduli: DeviceArray  # each product's, under 2**32 over it
    weights: DeviceArray


@functools.cache
def table_kernel() -> Kernel:
    def fill_table(counts: Items, moduli: Items, weights: Items, rows: int, residues: int, bits: int) -> None:
        for index in range(cuda.grid(1), residues + 1, cuda.gridsize(1)):
            m = i64(crt_modulus(index)) if index < residues else i64(bits)
            counts[index], moduli[index] = rows, min((1 << 32) // m, (1 << 31) - 1) << 32 | m
            weights[index] = i64(crt_weight(index, residues, modulus_of(bits)))

    return Kernel("modular table", fill_table, (*[_WORDS] * 3, *[INT64] * 3), THREADS)


def fill_table(queue: Queue, scheme: Scheme, rows: int, table: Table) -> None:
    """Without residues, the one product's modulus is the scheme's own."""
    residues = scheme.digits * scheme.is_crt
    queue.launch(
        table_kernel(), blocks_for(residues + 1, queue.gpu), *table, rows, residues, as_signed(scheme.modulus)
    )


@functools.cache
def join_kernel(alphabet: Alphabet, sums_dtype: np.dtype, itemsize: int) -> Kernel:
    join = joiner(alphabet)

    def join_sums(
        sums: Items,
        weights: Items,
        out: Items,
        rows: int,
        columns: int,
        out_pitch: int,
        pitch: int,
        step: int,
        count: int,
        adds: int,
        modulus_bits: int,
    ) -> None:
        modulus = modulus_of(modulus_bits)
        for index in range(cuda.grid(1), rows * columns, cuda.gridsize(1)):
            row = quotient(index, columns)
            column = index - row * columns
            total, at = (
                join((sums, row * pitch + column, step), count, weights, modulus),
                row * out_pitch + column,
            )
            out[at] = add(total, u64(out[at]), modulus) if adds else total

    arrays = (pointer_to(sums_dtype), _WORDS, pointer_to(f"u{itemsize}"))
    return Kernel(f"join {alphabet} {sums_dtype} {itemsize}", join_sums, (*arrays, *[INT64] * 8), THREADS)


def join(queue: Queue, sums: DeviceArray, scheme: Scheme, table: Table, out: DeviceArray, adds: bool) -> None:
    """`sums` is `[rows, planes, columns and padding]`."""
    pitch, step, _ = (stride // sums.dtype.itemsize for stride in sums.byte_strides)
    sizes = (*out.shape, out.byte_strides[0] // out.dtype.itemsize, pitch, step, scheme.digits, adds)
    kernel = join_kernel(scheme.alphabet, sums.dtype, out.dtype.itemsize)
    queue.launch(
        kernel, blocks_for(out.size, queue.gpu), sums, table.weights, out, *sizes, as_signed(scheme.modulus)
    )
