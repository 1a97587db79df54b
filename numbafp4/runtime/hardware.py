"""The queue of a real GPU."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from numbafp4.device.ptx.architectures import architecture_of
from numbafp4.runtime import driver, staging, toolchain
from numbafp4.runtime.kernel import Kernel, flattened
from numbafp4.runtime.queue import GPU, Queue
from numbafp4.runtime.recording import Fill, Launch
from numbafp4.runtime.views import DeviceArray

_loading = threading.Lock()
_functions: dict[tuple[GPU, Kernel], driver.Function] = {}


@functools.cache
def open_gpu(ordinal: int) -> tuple[GPU, driver.Context]:
    context = driver.Context(ordinal)
    major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    multiprocessors = context.attribute("MULTIPROCESSOR_COUNT")
    return GPU(ordinal, context.name, architecture_of(major, minor), multiprocessors), context


@functools.cache
def why_unusable(gpu: GPU) -> str:
    return toolchain.find_toolchain().why_unfit(gpu.architecture, driver.version())


def _function(gpu: GPU, kernel: Kernel, cubin: bytes | None = None) -> driver.Function:
    if (function := _functions.get((gpu, kernel))) is not None:
        return function
    if reason := why_unusable(gpu):
        raise RuntimeError(f"cuda:{gpu.ordinal} cannot be used: {reason}")
    with _loading:  # threads that need a kernel at the same moment compile it once
        if (gpu, kernel) not in _functions:
            cubin = cubin or toolchain.build(kernel, gpu.architecture)
            _functions[gpu, kernel] = driver.Function(cubin, toolchain.ENTRY, kernel)
    return _functions[gpu, kernel]


def _prebuilt(gpu: GPU, step: Launch | Fill) -> driver.Step:
    if isinstance(step, Fill):
        return driver.prebuilt_fill(step.array.pointer, step.byte, step.array.nbytes)
    return _function(gpu, step.kernel).prebuilt_launch(step.blocks, step.cluster, flattened(step.params))


class HardwareQueue(Queue):
    def __init__(self, ordinal: int, stream: int) -> None:
        self.gpu, self._context = open_gpu(ordinal)
        self.stream = stream
        self._temporaries: list[int] = []
        self._displaced = self._context.enter()

    def close(self) -> None:
        try:
            while self._temporaries:
                driver.free(self._temporaries.pop(), self.stream)
        finally:
            if self._displaced:
                self._context.leave()

    def launch(self, kernel: Kernel, blocks: int, params: tuple, cluster: int = 1) -> None:
        if blocks:
            _prebuilt(self.gpu, Launch(kernel, blocks, params, cluster))(self.stream, [])

    def load(self, kernel: Kernel, cubin: bytes | None) -> None:
        _function(self.gpu, kernel, cubin)

    @contextlib.contextmanager
    def aside(self) -> Iterator[Queue]:
        with (
            driver.outside_capture(),
            driver.own_stream() as stream,
            HardwareQueue(self.gpu.ordinal, stream) as other,
        ):
            yield other

    def program(self, steps: Sequence[Any]) -> Callable[[int, list[Any]], None]:
        gpu, context = self.gpu, self._context
        # A launch writes into its argument buffer, so threads that run at the same time each take a copy.
        idle = [[_prebuilt(gpu, step) for step in steps]]

        def run(stream: int, values: list[Any]) -> None:
            displaced = context.enter()
            try:
                try:
                    own = idle.pop()
                except IndexError:
                    own = [_prebuilt(gpu, step) for step in steps]
                for step in own:
                    step(stream, values)
                idle.append(own)
            finally:
                if displaced:
                    context.leave()

        return run

    def temporary(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        array = DeviceArray(0, shape, np.dtype(dtype), self.gpu.ordinal, None)
        if array.nbytes:
            array.pointer = self._context.allocate(array.nbytes, self.stream)
            self._temporaries.append(array.pointer)
        return array

    def fill(self, array: DeviceArray, byte: int) -> None:
        if array.nbytes:
            driver.fill(array.pointer, byte, array.nbytes, self.stream)

    def synchronize(self) -> None:
        driver.synchronize(self.stream)

    def is_capturing(self) -> bool:
        return driver.is_capturing(self.stream)

    def _upload(self, target: int, source: int, size: int) -> None:
        is_pinned = driver.is_pinned(source)
        if size >= staging.LEAST_BYTES and not is_pinned:
            staging.upload(self._context, target, source, size, self.stream)
            return
        driver.copy(target, source, size, self.stream)
        if is_pinned:  # only pageable memory has been read by now
            self.synchronize()

    def _download(self, target: int, source: int, size: int) -> None:
        if size >= staging.LEAST_BYTES and not driver.is_pinned(target):
            staging.download(self._context, target, source, size, self.stream)
        else:
            driver.copy(target, source, size, self.stream)
            self.synchronize()
