"""Numba's device arrays, which are also what host data becomes on a GPU."""

import math
from typing import Any

import numpy as np

from numbafp4 import compat
from numbafp4.runtime.devices import current_gpu, parse_stream
from numbafp4.runtime.libraries.base import Library
from numbafp4.runtime.queue import Queue, out_of_memory
from numbafp4.runtime.views import DeviceArray

cuda = compat.import_cuda()


class Numba(Library):
    name = "Numba"

    def view(self, array: Any, name: str) -> DeviceArray:
        from numbafp4.runtime import driver

        pointer = array.device_ctypes_pointer.value or 0
        device = driver.device_holding(pointer) if array.size else current_gpu()
        return DeviceArray(pointer, tuple(array.shape), array.dtype, device, array, tuple(array.strides))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, queue: Queue) -> Any:
        try:
            return cuda.device_array(
                shape, dtype, stream=cuda.external_stream(queue.stream) if queue.stream else 0
            )
        except Exception as error:  # its class depends on Numba's version
            if "OUT_OF_MEMORY" not in str(error):
                raise
            raise out_of_memory(queue.gpu.ordinal, math.prod(shape) * dtype.itemsize) from None

    def current_stream(self, array: Any, device: int) -> int:
        return parse_stream(getattr(array, "stream", None) or 0)


class SimulatedNumba(Library):
    name = "Numba"

    def view(self, array: Any, name: str) -> DeviceArray:
        memory = compat.simulated_memory(array)
        return DeviceArray(memory.ctypes.data, memory.shape, memory.dtype, 0, array, memory.strides)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, queue: Queue) -> Any:
        return cuda.to_device(queue.temporary(shape, dtype).owner)

    def as_bytes(self, array: Any) -> Any:
        return cuda.to_device(compat.simulated_memory(array).view(np.uint8))


ADAPTER = SimulatedNumba() if compat.SIMULATED else Numba()
