"""The largest magnitudes of blocks and matrices, as float32 bits, by rounds of small reductions."""

import functools

import numpy as np

from numbafp4.arithmetic.floats import INFINITY, magnitude_bits, reader
from numbafp4.arithmetic.primitives import i32, maximum
from numbafp4.blocking import Blocking
from numbafp4.compat import import_cuda
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_SEGMENT = 32


@functools.cache
def maxima_kernel(dtype: np.dtype) -> OldKernel:
    read = reader(dtype)

    def segment_maxima(
        source: Items,
        maxima: Items,
        count: int,
        length: int,
        inner: int,
        size: int,
        groups: int,
        segments: int,
        finite_only: int,
    ) -> None:
        """From `[outer, length, inner]` to `[outer, groups, segments, inner]`."""
        for index in range(cuda.grid(1), count, cuda.gridsize(1)):
            group, segment = divmod(index // inner, segments)
            outer, start = group // groups, group % groups * size
            largest, first = i32(0), start + segment * _SEGMENT
            for at in range(first, min(first + _SEGMENT, start + size, length)):
                bits = magnitude_bits(read(source[(outer * length + at) * inner + index % inner]))
                if bits < INFINITY or not finite_only:
                    largest = maximum(largest, bits)
            maxima[index] = largest

    return OldKernel(
        f"maxima {dtype}", segment_maxima, (pointer_to(dtype), pointer_to(np.int32), *[INT64] * 7), THREADS
    )


def _group_maxima(
    queue: Queue, source: DeviceArray, size: int, groups: int, finite_only: bool = False
) -> DeviceArray:
    """Over each `size` along the middle axis of `[outer, length, inner]`. An empty group gives zero."""
    outer, length, inner = source.shape
    segments = max(-(-size // _SEGMENT), 1)
    maxima = queue.temporary((outer * groups, segments, inner), np.float32)
    sizes = (maxima.size, length, inner, size, groups, segments, finite_only)
    queue.launch(maxima_kernel(source.dtype), blocks_for(maxima.size, queue.gpu), source, maxima, *sizes)
    return _group_maxima(queue, maxima, segments, 1) if segments > 1 else maxima


def block_maxima(queue: Queue, x: DeviceArray, blocking: Blocking) -> DeviceArray:
    """In the order `[matrices, blocks down, blocks across]`. `x` is contiguous."""
    rows = x.reinterpret((blocking.matrices * blocking.rows, blocking.columns, 1))
    maxima = _group_maxima(queue, rows, blocking.block_columns, blocking.blocks_across)
    if blocking.blocks_down == blocking.rows:
        return maxima
    matrices = maxima.reinterpret((blocking.matrices, blocking.rows, blocking.blocks_across))
    return _group_maxima(queue, matrices, blocking.block_rows, blocking.blocks_down)


def matrix_maxima(queue: Queue, maxima: DeviceArray, blocking: Blocking) -> DeviceArray:
    """Over the finite blocks of each matrix."""
    blocks = blocking.blocks_down * blocking.blocks_across
    return _group_maxima(
        queue, maxima.reinterpret((blocking.matrices, blocks, 1)), blocks, 1, finite_only=True
    )
