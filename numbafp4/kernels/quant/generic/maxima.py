"""The largest magnitudes of blocks and matrices, as float32 bits, by rounds of small reductions."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.floats import INFINITY, magnitude_bits, reader
from numbafp4.arithmetic.primitives import ceil_div, i32, maximum
from numbafp4.blocking import Blocking
from numbafp4.compat import import_cuda
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_SEGMENT = 32


class Params(NamedTuple):
    source: Annotated[Items, "dtype"]  # [outer, length, inner]
    maxima: Annotated[Items, np.int32]  # [outer, groups, segments, inner]
    total: int64
    length: int64
    inner: int64
    group_size: int64
    groups: int64
    segments: int64
    finite_only: int64


@dataclass(frozen=True)
class Maxima(Strided):
    dtype: np.dtype


@cuda.jit
def segment_maxima(spec: Maxima, params: Params) -> None:
    source, maxima, total, length, inner, group_size, groups, segments, finite_only = params
    for index in range(cuda.grid(1), total, cuda.gridsize(1)):
        group, segment = divmod(index // inner, segments)
        outer, start = group // groups, group % groups * group_size
        largest, first = i32(0), start + segment * _SEGMENT
        for at in range(first, min(first + _SEGMENT, start + group_size, length)):
            bits = magnitude_bits(reader(spec.dtype)(source[(outer * length + at) * inner + index % inner]))
            if bits < INFINITY or not finite_only:
                largest = maximum(largest, bits)
        maxima[index] = largest


def _group_maxima(
    queue: Queue, source: DeviceArray, size: int, groups: int, finite_only: bool = False
) -> DeviceArray:
    """Reduce each `size` along the middle axis of `[outer, length, inner]`. An empty group gives zero."""
    outer, length, inner = source.shape
    segments = max(ceil_div(size, _SEGMENT), 1)
    maxima = queue.temporary((outer * groups, segments, inner), np.float32)
    params = Params(source, maxima, maxima.size, length, inner, size, groups, segments, finite_only)
    launch_strided(queue, segment_maxima, Maxima(source.dtype), maxima.size, params)
    return _group_maxima(queue, maxima, segments, 1) if segments > 1 else maxima


def block_maxima(queue: Queue, x: DeviceArray, blocking: Blocking) -> DeviceArray:
    """Return them in the order `[matrices, blocks down, blocks across]`. `x` is contiguous."""
    rows = x.reinterpret((blocking.matrices * blocking.rows, blocking.columns, 1))
    maxima = _group_maxima(queue, rows, blocking.block_columns, blocking.blocks_across)
    if blocking.blocks_down == blocking.rows:
        return maxima
    matrices = maxima.reinterpret((blocking.matrices, blocking.rows, blocking.blocks_across))
    return _group_maxima(queue, matrices, blocking.block_rows, blocking.blocks_down)


def matrix_maxima(queue: Queue, maxima: DeviceArray, blocking: Blocking) -> DeviceArray:
    """Reduce the finite blocks of each matrix."""
    blocks = blocking.blocks_down * blocking.blocks_across
    return _group_maxima(
        queue, maxima.reinterpret((blocking.matrices, blocks, 1)), blocks, 1, finite_only=True
    )
