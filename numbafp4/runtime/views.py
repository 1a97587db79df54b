"""The library's own view of an array: a NumPy array on the host, a DeviceArray on a GPU."""

import math
from typing import Any

import numpy as np


class DeviceArray:
    """Says where an array lies on a GPU. `strides` are in bytes, and None if it is C-contiguous."""

    __slots__ = ("device", "dtype", "nbytes", "owner", "pointer", "shape", "strides")

    def __init__(
        self,
        pointer: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        device: int,
        owner: Any,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.pointer, self.shape, self.dtype, self.device, self.owner = pointer, shape, dtype, device, owner
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.strides = None if strides is None or self._is_dense(strides) else strides

    def _is_dense(self, strides: tuple[int, ...]) -> bool:
        dense = contiguous_strides(self.shape, self.dtype.itemsize)
        return not self.nbytes or all(
            n == 1 or a == b for n, a, b in zip(self.shape, strides, dense, strict=True)
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.nbytes // self.dtype.itemsize

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return self.strides or contiguous_strides(self.shape, self.dtype.itemsize)

    def bounds(self) -> tuple[int, int]:
        """Return the lowest address of the array, and the one just past its highest."""
        if self.strides is None:
            return self.pointer, self.pointer + self.nbytes
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.pointer + low, self.pointer + high + self.dtype.itemsize

    def at(self, pointer: Any) -> "DeviceArray":
        """Return an array like this one at another address."""
        return DeviceArray(pointer, self.shape, self.dtype, self.device, None, self.strides)

    def view(self, dtype: Any) -> "DeviceArray":
        """Return the same items as another dtype of their size."""
        return DeviceArray(self.pointer, self.shape, np.dtype(dtype), self.device, self, self.strides)

    def reinterpret(self, shape: tuple[int, ...], dtype: Any = None, offset: int = 0) -> "DeviceArray":
        """Return a contiguous array over the same memory, `offset` bytes in."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        return DeviceArray(self.pointer + offset, shape, dtype, self.device, self)

    def __getitem__(self, key: tuple[int | slice | None, ...]) -> "DeviceArray":
        """Index as NumPy does, with integers that are not negative and slices that have no step."""
        axes, pointer, kept = list(zip(self.shape, self.byte_strides, strict=True)), self.pointer, []
        for index in key:
            size, stride = (1, 0) if index is None else axes.pop(0)
            if isinstance(index, int):
                pointer += index * stride
            else:
                start, stop, _ = (index or slice(None)).indices(size)
                pointer += start * stride
                kept.append((stop - start, stride))
        shape, strides = (tuple(axis[i] for axis in kept + axes) for i in (0, 1))
        return DeviceArray(pointer, shape, self.dtype, self.device, self, strides)

    def broadcast_to(self, shape: tuple[int, ...]) -> "DeviceArray":
        """Any of its own axes that `shape` lacks must have one item."""
        own = [stride * (size > 1) for size, stride in zip(self.shape, self.byte_strides, strict=True)]
        strides = ([0] * len(shape) + own)[self.ndim :]
        return DeviceArray(self.pointer, shape, self.dtype, self.device, self, tuple(strides))

    def transpose(self, axes: tuple[int, ...]) -> "DeviceArray":
        shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.byte_strides))
        return DeviceArray(self.pointer, shape, self.dtype, self.device, self, strides)


View = np.ndarray | DeviceArray


def contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def device_name(device: int | None) -> str:
    return "cpu" if device is None else f"cuda:{device}"


def is_contiguous(view: View) -> bool:
    return view.strides is None if isinstance(view, DeviceArray) else view.flags.c_contiguous


def overlap(a: View, b: View) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        (a_low, a_high), (b_low, b_high) = a.bounds(), b.bounds()
        return max(a_low, b_low) < min(a_high, b_high)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
