"""PyTorch tensors."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from numbafp4.runtime.libraries.base import Library
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.recording import ALIGNMENT
from numbafp4.runtime.views import DeviceArray, View, contiguous_strides

# Two codes to an item, which ml_dtypes has no type for.
_PACKED_E2M1 = np.dtype([("float4_e2m1fn_x2", np.uint8)])
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}

# The public spelling builds a Stream object, which costs a fifth of a whole call.
_raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
# This is how Inductor's code allocates. It skips the dispatcher, which is most of what `torch.empty` costs.
_empty_here = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    return _PACKED_E2M1 if name == "float4_e2m1fn_x2" else np.dtype(getattr(ml_dtypes, name, name))


@functools.cache
def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)


class PyTorch(Library):
    name = "PyTorch"
    has_host_arrays = True

    def view(self, array: Any, name: str) -> View:
        if array.layout is not torch.strided:
            raise TypeError(f"{name} must be a dense tensor, not {array.layout}")
        if array.is_neg():
            raise ValueError(f"{name} is a lazily negated view: pass {name}.resolve_neg()")
        dtype = _numpy_dtype(array.dtype)
        if array.is_cuda:
            strides = None if array.is_contiguous() else tuple(s * dtype.itemsize for s in array.stride())
            return DeviceArray(
                array.data_ptr(), tuple(array.shape), dtype, array.get_device(), array, strides
            )
        if not array.is_cpu:
            raise ValueError(f"{name} is on the device {str(array.device)!r}; it must be on 'cpu' or 'cuda'")
        return array.detach().view(_SAME_SIZE[dtype.itemsize]).numpy().view(dtype)

    def identify(self, array: Any, values: list[Any]) -> Hashable:
        if not array.is_cuda or array.is_neg():
            return super().identify(array, values)
        values.append(address := array.data_ptr())  # A tensor that is not dense has none, and raises.
        return array.shape, array.dtype, array.stride(), array.get_device(), address % ALIGNMENT

    address = staticmethod(torch.Tensor.data_ptr)

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype, device: int) -> Callable[[], Any]:
        shape, kind = tuple(map(int, shape)), _torch_dtype(dtype)
        strides = contiguous_strides(tuple(max(size, 1) for size in shape), 1)
        if _empty_here and torch.cuda.device_count() == 1:
            return functools.partial(_empty_here, shape, strides, kind)

        def empty() -> Any:
            if _empty_here and _current_device() == device:
                return _empty_here(shape, strides, kind)
            return torch.empty(shape, dtype=kind, device=device)

        return empty

    def from_numpy(self, array: np.ndarray) -> Any:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_torch_dtype(array.dtype))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, queue: Queue) -> Any:
        device = queue.gpu.ordinal
        if queue.stream == _raw_stream(device):
            return torch.empty(shape, dtype=_torch_dtype(dtype), device=device)
        # The allocator reuses memory in the order of the stream that it was allocated on.
        stream = torch.cuda.ExternalStream(queue.stream, device) if queue.stream else None
        with torch.cuda.stream(stream or torch.cuda.default_stream(device)):
            return torch.empty(shape, dtype=_torch_dtype(dtype), device=device)

    def current_stream(self, array: Any, device: int) -> int:
        return _raw_stream(device)

    def as_bytes(self, array: Any) -> Any:
        return array.detach().view(torch.uint8)

    def mark_written(self, array: Any) -> None:
        """Make autograd refuse a backward pass that saved the old values."""
        torch.autograd.graph.increment_version(array)


ADAPTER = PyTorch()
