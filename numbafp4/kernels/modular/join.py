"""From sums of digits' products to residues, and the small table that the product and the join read."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.digits import Join, Joiner, crt_modulus, crt_weight, joiner_for
from numbafp4.arithmetic.modular import NARROW, PackedModulus, add, pack_modulus, unpack_modulus
from numbafp4.arithmetic.primitives import Int, ceil_div, i64, u64
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import device, unrolled
from numbafp4.kernels.grid import THREADS, blocks_for, udiv
from numbafp4.kernels.modular.split import Extent, extent_of
from numbafp4.runtime.kernel import Items, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import Scheme

cuda = import_cuda()

# A thread joins this many rows, so that it has several loads in flight.
_ROWS = 4


class Table(NamedTuple):
    """It is made on the GPU, since a copy from the host could not be captured in a graph."""

    counts: Annotated[Items, np.int64]  # of each product's rows
    moduli: Annotated[Items, np.int64]  # each product's, under 2**32 over it
    weights: Annotated[Items, np.int64]


class TableParams(NamedTuple):
    table: Table
    rows: int64
    residues: int64
    modulus: PackedModulus


@dataclass(frozen=True)
class TableSpec:
    launch_config = LaunchConfig(THREADS)


@cuda.jit
def make_table(spec: TableSpec, params: TableParams) -> None:
    table, rows, residues, modulus = params
    for index in range(cuda.grid(1), residues + 1, cuda.gridsize(1)):
        m = i64(crt_modulus(index) if index < residues else modulus.bits)
        table.counts[index] = rows
        table.moduli[index] = ((1 << 32) // m if index < residues else modulus.fixed_reciprocal) << 32 | m
        table.weights[index] = i64(crt_weight(index, residues, unpack_modulus(modulus)))


def fill_table(queue: Queue, scheme: Scheme, rows: int, table: Table) -> None:
    """Describe each residue's product. Without residues, the one product's modulus is the scheme's own."""
    params = TableParams(table, rows, scheme.digits * scheme.is_crt, pack_modulus(scheme.modulus))
    queue.launch(Kernel(make_table, TableSpec()), blocks_for(params.residues + 1, queue.gpu), params)


class Params(NamedTuple):
    sums: Annotated[Items, "sums_dtype"]
    weights: Annotated[Items, np.int64]
    out: Annotated[Items, "out_dtype"]
    planes: Extent  # of the sums for one column: rows by planes
    extent: Extent  # of `out`
    adds: int64
    modulus: PackedModulus


@dataclass(frozen=True)
class JoinSpec:
    joiner: Joiner
    sums_dtype: np.dtype
    out_dtype: np.dtype
    launch_config = LaunchConfig(THREADS, resident_blocks=4)

    @device
    def store(self, params: Params, at: Int, state: Any, join: Join, exists: bool) -> None:
        if exists:
            total = self.joiner.finish(state, join)
            params.out[at] = add(total, u64(params.out[at]), join.modulus) if params.adds else total


@cuda.jit
def join_sums(spec: JoinSpec, params: Params) -> None:
    (rows, columns, out_stride, _), (_, planes, row_stride, plane_stride) = params.extent, params.planes
    join = Join(planes, params.weights, unpack_modulus(params.modulus))
    for index in range(cuda.grid(1), udiv(rows + _ROWS - 1, _ROWS) * columns, cuda.gridsize(1)):
        m_block = udiv(index, columns)
        row, column = m_block * _ROWS, index - m_block * columns
        states = tuple(spec.joiner.start for _ in unrolled(_ROWS))
        for plane in range(planes - 1, -1, -1):
            first, last = row * row_stride + column + plane * plane_stride, rows - row - 1
            sums = tuple(i64(params.sums[first + min(i, last) * row_stride]) for i in unrolled(_ROWS))
            states = tuple(spec.joiner.absorb(states[i], sums[i], plane, join) for i in unrolled(_ROWS))
        # A tuple writes the stores out, where a loop would be compiled twice: with `adds`, and without.
        at, height = row * out_stride + column, rows - row
        tuple(spec.store(params, at + i * out_stride, states[i], join, i < height) for i in unrolled(_ROWS))


def join(queue: Queue, sums: DeviceArray, scheme: Scheme, table: Table, out: DeviceArray, adds: bool) -> None:
    """Write or add the residues of `sums`, which is `[rows, planes, columns and padding]`."""
    joiner = joiner_for(scheme.alphabet, scheme.modulus <= NARROW)
    kernel = Kernel(join_sums, JoinSpec(joiner, sums.dtype, np.dtype(f"u{out.dtype.itemsize}")))
    modulus = pack_modulus(scheme.modulus)
    params = Params(sums, table.weights, out, extent_of(sums[:, :, 0]), extent_of(out), adds, modulus)
    queue.launch(kernel, blocks_for(ceil_div(out.shape[0], _ROWS) * out.shape[1], queue.gpu), params)
