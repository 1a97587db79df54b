"""A thread for each entry, with plain integer multiplies: the baseline, and the way with no tensor cores."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.modular import MOST_DOT_TERMS, PackedModulus, add, dot, pack_modulus, unpack_modulus
from numbafp4.arithmetic.primitives import u64
from numbafp4.compat import import_cuda
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.kernels.modular.split import Extent, extent_of
from numbafp4.runtime.kernel import Items, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import spans

cuda = import_cuda()


class Params(NamedTuple):
    a: Annotated[Items, "a_dtype"]
    b: Annotated[Items, "b_dtype"]
    out: Annotated[Items, "out_dtype"]
    a_extent: Extent
    b_extent: Extent
    adds: int64
    modulus: PackedModulus


@dataclass(frozen=True)
class Plain:
    a_dtype: np.dtype
    b_dtype: np.dtype
    out_dtype: np.dtype
    launch_config = LaunchConfig(THREADS)


@cuda.jit
def multiply_plainly(spec: Plain, params: Params) -> None:
    a, b, modulus = params.a_extent, params.b_extent, unpack_modulus(params.modulus)
    for index in range(cuda.grid(1), a.rows * b.columns, cuda.gridsize(1)):
        row = (params.a, index // b.columns * a.row_stride, a.column_stride)
        column = (params.b, index % b.columns * b.column_stride, b.row_stride)
        total = dot(row, column, a.columns, modulus)
        params.out[index] = add(total, u64(params.out[index]), modulus) if params.adds else total


def multiply(queue: Queue, a: DeviceArray, b: DeviceArray, out: DeviceArray, modulus: int) -> None:
    kernel = Kernel(multiply_plainly, Plain(a.dtype, b.dtype, np.dtype(f"u{out.dtype.itemsize}")))
    for terms in spans(b.shape[0], MOST_DOT_TERMS):
        left, right, adds = a[:, terms], b[terms, :], terms.start > 0
        params = Params(left, right, out, extent_of(left), extent_of(right), adds, pack_modulus(modulus))
        queue.launch(kernel, blocks_for(out.size, queue.gpu), params)
