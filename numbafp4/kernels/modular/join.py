"""From sums of digits' products to residues, and the small table that the product and the join read."""

import functools
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.digits import Alphabet, crt_modulus, crt_weight, joiner
from numbafp4.arithmetic.modular import NARROW, add, described, modulus_of
from numbafp4.arithmetic.primitives import i64, u64
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import inline
from numbafp4.kernels.grid import THREADS, blocks_for, pieces, quotient
from numbafp4.kernels.modular import MODULUS
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import Scheme
from numbafp4.unroll import collect, for_each_group, map_groups

cuda = import_cuda()

_WORDS = pointer_to(np.int64)
# That a thread joins, so that it has several loads in flight.
_ROWS = 4


class Table(NamedTuple):
    """Made on the GPU, since a copy from the host could not be captured in a graph."""

    counts: DeviceArray  # of each product's rows
    moduli: DeviceArray  # each product's, under 2**32 over it
    weights: DeviceArray


@functools.cache
def table_kernel() -> OldKernel:
    def fill_table(
        counts: Items,
        moduli: Items,
        weights: Items,
        rows: int,
        residues: int,
        p: int,
        reciprocal: float,
        fixed_reciprocal: int,
    ) -> None:
        for index in range(cuda.grid(1), residues + 1, cuda.gridsize(1)):
            m = i64(crt_modulus(index)) if index < residues else i64(p)
            counts[index], moduli[index] = (
                rows,
                ((1 << 32) // m if index < residues else fixed_reciprocal) << 32 | m,
            )
            weights[index] = i64(crt_weight(index, residues, modulus_of(p, reciprocal, fixed_reciprocal)))

    return OldKernel("modular table", fill_table, (*[_WORDS] * 3, *[INT64] * 2, *MODULUS), THREADS)


def fill_table(queue: Queue, scheme: Scheme, rows: int, table: Table) -> None:
    """Without residues, the one product's modulus is the scheme's own."""
    residues = scheme.digits * scheme.is_crt
    queue.launch(
        table_kernel(),
        blocks_for(residues + 1, queue.gpu),
        *table,
        rows,
        residues,
        *described(scheme.modulus),
    )


@functools.cache
def join_kernel(alphabet: Alphabet, sums_dtype: np.dtype, itemsize: int, is_narrow: bool) -> OldKernel:
    start, absorb, finish = joiner(alphabet, is_narrow)

    @inline
    def store(i: int, state: tuple, context: Any) -> None:
        out, at, pitch, height, adds, join = context
        if i < height:
            total = finish(state[0], join)
            out[at + i * pitch] = add(total, u64(out[at + i * pitch]), join[2]) if adds else total

    load_all = collect(inline(lambda i, c: (i64(c[0][c[1] + min(i, c[3] - 1) * c[2]]),)), _ROWS)
    absorb_all = map_groups(inline(lambda i, state, c: (absorb(state[0], c[0][i], c[1], c[2]),)), 1, _ROWS)
    starts, store_all = (start,) * _ROWS, for_each_group(store, 1, _ROWS)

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
        p: int,
        reciprocal: float,
        fixed_reciprocal: int,
    ) -> None:
        join = (count, weights, modulus_of(p, reciprocal, fixed_reciprocal))
        for index in range(cuda.grid(1), pieces(rows, _ROWS) * columns, cuda.gridsize(1)):
            band = quotient(index, columns)
            row, column, states = band * _ROWS, index - band * columns, starts
            for plane in range(count - 1, -1, -1):
                values = load_all((sums, row * pitch + column + plane * step, pitch, rows - row))
                states = absorb_all(states, (values, plane, join))
            store_all(states, (out, row * out_pitch + column, out_pitch, rows - row, adds, join))

    arrays = (pointer_to(sums_dtype), _WORDS, pointer_to(f"u{itemsize}"))
    return OldKernel(
        f"join {alphabet} {sums_dtype} {itemsize} {is_narrow}",
        join_sums,
        (*arrays, *[INT64] * 7, *MODULUS),
        THREADS,
        resident_blocks=4,
    )


def join(queue: Queue, sums: DeviceArray, scheme: Scheme, table: Table, out: DeviceArray, adds: bool) -> None:
    """`sums` is `[rows, planes, columns and padding]`."""
    pitch, step, _ = (stride // sums.dtype.itemsize for stride in sums.byte_strides)
    sizes = (*out.shape, out.byte_strides[0] // out.dtype.itemsize, pitch, step, scheme.digits, adds)
    kernel = join_kernel(
        scheme.alphabet, sums.dtype, out.dtype.itemsize, scheme.modulus <= NARROW and not scheme.is_crt
    )
    queue.launch(
        kernel,
        blocks_for(-(-out.shape[0] // _ROWS) * out.shape[1], queue.gpu),
        sums,
        table.weights,
        out,
        *sizes,
        *described(scheme.modulus),
    )
