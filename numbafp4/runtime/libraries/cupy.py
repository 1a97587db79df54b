"""CuPy arrays."""

from typing import Any

import cupy
import numpy as np

from numbafp4.runtime.libraries.base import Library
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.recording import ALIGNMENT
from numbafp4.runtime.views import DeviceArray


class _Stream:
    """A raw handle, in the form that CuPy takes other libraries' streams in."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class CuPy(Library):
    name = "CuPy"

    def view(self, array: Any, name: str) -> DeviceArray:
        strides = None if array.flags.c_contiguous else array.strides
        return DeviceArray(array.data.ptr, array.shape, array.dtype, array.device.id, array, strides)

    def identify(self, array: Any, values: list[Any]) -> tuple:
        values.append(address := array.data.ptr)
        return self, array.shape, array.dtype, array.strides, array.data.device_id, address % ALIGNMENT

    def address(self, array: Any) -> int:
        return array.data.ptr

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, queue: Queue) -> Any:
        with cupy.cuda.Device(queue.gpu.ordinal):
            stream = cupy.cuda.get_current_stream()
            # The allocator reuses memory in the order of the stream that it was allocated on.
            if stream.ptr != queue.stream:
                wrap = getattr(cupy.cuda.Stream, "from_external", None)
                stream = wrap(_Stream(queue.stream)) if wrap else cupy.cuda.ExternalStream(queue.stream)
            with stream:
                return cupy.empty(shape, dtype)

    def current_stream(self, array: Any, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr


ADAPTER = CuPy()
