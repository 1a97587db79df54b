"""A GPU of any architecture, made of the instructions' Python models."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from numbafp4.device.ptx.machine import Block, run_cluster
from numbafp4.runtime.devices import substituted
from numbafp4.runtime.kernel import Kernel, Pointer, TensorMap
from numbafp4.runtime.queue import GPU
from numbafp4.runtime.simulator import SimulatorQueue, simulated_argument
from numbafp4.runtime.views import DeviceArray

_ONE_THREAD = SimpleNamespace(grid=lambda _: 0, gridsize=lambda _: 1)


class ModelQueue(SimulatorQueue):
    """Generic kernels, which stride over their work, run as one thread if they are allowed at all."""

    def __init__(self, architecture: str, allows_generic: bool = False, multiprocessors: int = 1) -> None:
        self.gpu = GPU(0, "instruction models", architecture, multiprocessors)
        self.allows_generic = allows_generic
        self.arrays: list[DeviceArray] = []
        self.kernels: list[Kernel] = []

    @property
    def launched(self) -> list[str]:
        return [kernel.name for kernel in self.kernels]

    def temporary(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        self.arrays.append(super().temporary(shape, dtype))
        return self.arrays[-1]

    @np.errstate(all="ignore")
    def launch(self, kernel: Kernel, blocks: int, params: tuple, cluster: int = 1) -> None:
        if not blocks:
            return
        self.kernels.append(kernel)
        if any(isinstance(parameter, Pointer) and parameter.items for parameter in kernel.parameters):
            assert self.allows_generic, f"{kernel.name} is generic"
            function, values = kernel.for_python(params, simulated_argument)
            with mock.patch.dict(function.__globals__, cuda=_ONE_THREAD):
                function(*values)
            return
        function, values = kernel.for_python(params, _modelled_argument)
        config, bounds = kernel.launch_config, [array.bounds() for array in self.arrays]
        for first in range(0, blocks, cluster):
            indices = range(first, first + cluster)
            together = [
                Block(index, blocks, config.threads, config.shared_bytes, bounds) for index in indices
            ]
            run_cluster(together, function, *values)


def _modelled_argument(parameter: Any, value: Any) -> Any:
    if parameter is TensorMap:
        return value
    if isinstance(parameter, Pointer):
        return np.int64(getattr(value, "pointer", value or 0))
    return parameter.type(value) if parameter.kind == "f" else np.int64(value or 0)


@contextlib.contextmanager
def modelled(
    architecture: str, allows_generic: bool = False, multiprocessors: int = 1
) -> Iterator[ModelQueue]:
    """Inside, `device="cuda"` with host arrays runs on the models."""
    queue = ModelQueue(architecture, allows_generic, multiprocessors)
    with substituted(queue):
        yield queue
