"""Copying an array of any strides into contiguous rows, with a change of dtype if asked."""

import functools

import numpy as np

from numbafp4.arithmetic.floats import reader, unchanged, writer
from numbafp4.compat import import_cuda
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_ROW_AXES = 3


@functools.cache
def convert_kernel(source_dtype: np.dtype, target_dtype: np.dtype) -> OldKernel:
    same = source_dtype == target_dtype
    read, write = (unchanged, unchanged) if same else (reader(source_dtype), writer(target_dtype))

    def convert(
        source: Items,
        target: Items,
        start: int,
        count: int,
        pitch: int,
        columns: int,
        column_stride: int,
        inner: int,
        inner_stride: int,
        middle: int,
        middle_stride: int,
        outer_stride: int,
    ) -> None:
        for index in range(cuda.grid(1), count, cuda.gridsize(1)):
            row, column = index // columns, index % columns
            plane = row // inner
            at = row % inner * inner_stride + plane % middle * middle_stride + plane // middle * outer_stride
            target[row * pitch + column] = write(read(source[start + at + column * column_stride]))

    parameters = (pointer_to(source_dtype), pointer_to(target_dtype), *[INT64] * 10)
    return OldKernel(f"convert {source_dtype} {target_dtype}", convert, parameters, THREADS)


def contiguous(queue: Queue, source: DeviceArray, dtype: np.dtype | None = None) -> DeviceArray:
    """`source` itself if it is contiguous and of that dtype, or else a temporary that is."""
    dtype = source.dtype if dtype is None else dtype
    if source.strides is None and source.dtype == dtype:
        return source
    target = queue.temporary(source.shape, dtype)
    copy(queue, source, target)
    return target


def copy(queue: Queue, source: DeviceArray, target: DeviceArray) -> None:
    """Rows of `target` may be longer than those of `source`; their ends are left alone.

    A change of dtype passes through float32, and the target must then be a float.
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

    if source.dtype == target.dtype:  # only the size matters, so one kernel serves many dtypes
        kernel = convert_kernel(np.dtype(f"u{itemsize}"), np.dtype(f"u{itemsize}"))
    else:
        kernel = convert_kernel(source.dtype, target.dtype)
    low, high = source.bounds()
    span = source.reinterpret(((high - low) // itemsize,), offset=low - source.pointer)
    for piece, index in enumerate(np.ndindex(*[n for n, _ in looped])):
        start = (source.pointer - low) // itemsize + sum(
            i * s for i, (_, s) in zip(index, looped, strict=True)
        )
        part = target.reinterpret((rows, pitch), offset=piece * rows * pitch * target.dtype.itemsize)
        axes = (columns, column_stride, inner, inner_stride, middle, middle_stride, outer_stride)
        queue.launch(
            kernel, blocks_for(rows * columns, queue.gpu), span, part, start, rows * columns, pitch, *axes
        )


def merged_axes(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The same (size, stride) axes, with neighbours joined where one stride can walk both."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return merged
