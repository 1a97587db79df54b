"""A thread for each entry, with plain integer multiplies: the baseline, and the way with no tensor cores."""

import functools

import numpy as np

from numbafp4.arithmetic.modular import (
    MOST_DOT_TERMS,
    add,
    described,
    dot,
    modulus_of,
)
from numbafp4.arithmetic.primitives import u64
from numbafp4.compat import import_cuda
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.kernels.modular import MODULUS
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import spans

cuda = import_cuda()


@functools.cache
def plain_kernel(a_dtype: np.dtype, b_dtype: np.dtype, itemsize: int) -> OldKernel:
    def multiply_plainly(
        a: Items,
        b: Items,
        out: Items,
        count: int,
        n: int,
        k: int,
        a_pitch: int,
        a_step: int,
        b_step: int,
        b_pitch: int,
        adds: int,
        p: int,
        reciprocal: float,
        fixed_reciprocal: int,
    ) -> None:
        modulus = modulus_of(p, reciprocal, fixed_reciprocal)
        for index in range(cuda.grid(1), count, cuda.gridsize(1)):
            total = dot((a, index // n * a_pitch, a_step), (b, index % n * b_pitch, b_step), k, modulus)
            out[index] = add(total, u64(out[index]), modulus) if adds else total

    arrays = [pointer_to(dtype) for dtype in (a_dtype, b_dtype, f"u{itemsize}")]
    return OldKernel(
        f"plain {a_dtype} {b_dtype} {itemsize}", multiply_plainly, (*arrays, *[INT64] * 8, *MODULUS), THREADS
    )


def multiply(queue: Queue, a: DeviceArray, b: DeviceArray, out: DeviceArray, modulus: int) -> None:
    kernel = plain_kernel(a.dtype, b.dtype, out.dtype.itemsize)
    strides = [stride // matrix.dtype.itemsize for matrix in (a, b) for stride in matrix.byte_strides]
    for terms in spans(b.shape[0], MOST_DOT_TERMS):
        sizes = (
            out.size,
            b.shape[1],
            terms.stop - terms.start,
            *strides,
            terms.start > 0,
            *described(modulus),
        )
        queue.launch(kernel, blocks_for(out.size, queue.gpu), a[:, terms], b[terms, :], out, *sizes)
