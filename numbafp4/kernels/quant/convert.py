"""Copying an array of any strides into contiguous rows, with a change of dtype if asked."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.floats import reader, writer
from numbafp4.compat import import_cuda
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_ROW_AXES = 3


class Params(NamedTuple):
    """The source's axes, from the innermost out. Strides count items."""

    source: Annotated[Items, "source"]
    target: Annotated[Items, "target"]
    start: int64
    total: int64
    pitch: int64
    columns: int64
    column_stride: int64
    inner: int64
    inner_stride: int64
    middle: int64
    middle_stride: int64
    outer_stride: int64


@dataclass(frozen=True)
class Convert(Strided):
    source: np.dtype
    target: np.dtype


@cuda.jit
def convert_items(spec: Convert, params: Params) -> None:
    for index in range(cuda.grid(1), params.total, cuda.gridsize(1)):
        row, column = divmod(index, params.columns)
        plane, inner = divmod(row, params.inner)
        outer, middle = divmod(plane, params.middle)
        at = inner * params.inner_stride + middle * params.middle_stride + outer * params.outer_stride
        item = params.source[params.start + at + column * params.column_stride]
        is_same = spec.source == spec.target
        params.target[row * params.pitch + column] = (
            item if is_same else writer(spec.target)(reader(spec.source)(item))
        )


def contiguous(queue: Queue, source: DeviceArray, dtype: np.dtype | None = None) -> DeviceArray:
    """Return `source` itself if it is contiguous and of that dtype, or else a temporary that is."""
    dtype = source.dtype if dtype is None else dtype
    if source.strides is None and source.dtype == dtype:
        return source
    target = queue.temporary(source.shape, dtype)
    copy(queue, source, target)
    return target


def copy(queue: Queue, source: DeviceArray, target: DeviceArray) -> None:
    """Rows of `target` may be longer than those of `source`; their ends are left alone.

    A change of dtype passes through float32.
    """
    if not source.nbytes:
        return
    itemsize = source.dtype.itemsize
    if any(value % itemsize for value in (source.pointer, *source.byte_strides)):
        raise ValueError(f"a GPU array of {source.dtype} must be aligned to its {itemsize}-byte items")
    sizes_and_strides = zip(source.shape, source.byte_strides, strict=True)
    *row_axes, (columns, column_stride) = [(n, stride // itemsize) for n, stride in sizes_and_strides] or [
        (1, 1)
    ]
    row_axes = merged_axes(row_axes)
    looped, row_axes = row_axes[:-_ROW_AXES], ([(1, 0)] * _ROW_AXES + row_axes)[-_ROW_AXES:]
    (outer, outer_stride), (middle, middle_stride), (inner, inner_stride) = row_axes
    rows, pitch = outer * middle * inner, target.shape[-1] if target.shape else 1

    # Where the dtype stays only its size matters, so one kernel serves many.
    dtypes = [np.dtype(f"u{itemsize}")] * 2 if source.dtype == target.dtype else [source.dtype, target.dtype]
    low, high = source.bounds()
    span = source.reinterpret(((high - low) // itemsize,), offset=low - source.pointer)
    for piece, index in enumerate(np.ndindex(*[n for n, _ in looped])):
        start = (source.pointer - low) // itemsize + sum(
            i * s for i, (_, s) in zip(index, looped, strict=True)
        )
        part = target.reinterpret((rows, pitch), offset=piece * rows * pitch * target.dtype.itemsize)
        axes = (columns, column_stride, inner, inner_stride, middle, middle_stride, outer_stride)
        params = Params(span, part, start, rows * columns, pitch, *axes)
        launch_strided(queue, convert_items, Convert(*dtypes), params.total, params)


def merged_axes(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the same (size, stride) axes, with neighbours joined where one stride can walk both."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return merged
