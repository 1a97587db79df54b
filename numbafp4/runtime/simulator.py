"""The queue of Numba's simulator, whose device memory is host memory."""

import ctypes
import threading
import types
from typing import Any

import numpy as np

from numbafp4.compat import import_cuda
from numbafp4.runtime.kernel import Kernel, Pointer
from numbafp4.runtime.queue import GPU, Queue
from numbafp4.runtime.views import DeviceArray

SIMULATOR = GPU(0, "Numba's simulator", "simulator", multiprocessors=1)

_POISON = 0xA5
_one_kernel_at_a_time = threading.Lock()


class SimulatorQueue(Queue):
    gpu = SIMULATOR
    stream = 0

    def close(self) -> None:
        pass

    def launch(self, kernel: Kernel, blocks: int, params: tuple, cluster: int = 1) -> None:
        if blocks:
            function, values = kernel.for_python(params, simulated_argument)
            with _one_kernel_at_a_time:
                import_cuda().jit(_quietly(function))[blocks, kernel.launch_config.threads](*values)

    def temporary(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        memory = np.empty(shape, dtype)
        memory.reshape(-1).view(np.uint8).fill(_POISON)
        return DeviceArray(memory.ctypes.data, shape, memory.dtype, 0, memory)

    def fill(self, array: DeviceArray, byte: int) -> None:
        ctypes.memset(array.pointer, byte, array.nbytes)

    def synchronize(self) -> None:
        pass

    def is_capturing(self) -> bool:
        return False

    def _upload(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    _download = _upload


def _quietly(function: Any) -> Any:
    """A GPU overflows without a word. The kernel keeps its module, in which the simulator patches `cuda`."""

    def run(*values: Any, function: Any = function, errstate: Any = np.errstate) -> None:
        with errstate(all="ignore"):
            function(*values)

    quiet = types.FunctionType(run.__code__, function.__globals__)
    quiet.__kwdefaults__ = run.__kwdefaults__
    return quiet


def simulated_argument(parameter: Any, value: Any) -> Any:
    if not isinstance(parameter, Pointer):
        return parameter.type(value).item()
    if value is None or not value.nbytes:
        return np.empty(0, parameter.items)
    # Exactly the array's own bytes, so that an access past its end raises.
    size = value.bounds()[1] - value.pointer
    return np.frombuffer((ctypes.c_char * size).from_address(value.pointer), parameter.items)
