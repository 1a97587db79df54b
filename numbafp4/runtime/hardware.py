"""The queue of a real GPU."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from numbafp4.device.ptx.architectures import architecture_of
from numbafp4.runtime import driver, staging, toolchain
from numbafp4.runtime.kernel import TensorMap, flattened
from numbafp4.runtime.queue import GPU, Launch, Queue
from numbafp4.runtime.views import DeviceArray

_loading = threading.Lock()


@functools.cache
def open_gpu(ordinal: int) -> tuple[GPU, driver.Context]:
    context = driver.Context(ordinal)
    major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    multiprocessors = context.attribute("MULTIPROCESSOR_COUNT")
    return GPU(ordinal, context.name, architecture_of(major, minor), multiprocessors), context


@functools.cache
def _launcher(gpu: GPU, kernel: Any) -> driver.Launcher:
    with _loading:  # threads that need a kernel at the same moment compile it once
        return _load(gpu, kernel)


@functools.cache
def _load(gpu: GPU, kernel: Any) -> driver.Launcher:
    cubin = toolchain.build(kernel, gpu.architecture)
    function = driver.load_function(cubin, toolchain.ENTRY, kernel.launch_config.shared_bytes)
    return driver.Launcher(function, kernel)


def _raw(argument: Any) -> Any:
    if type(argument) is TensorMap:
        return (argument.array.pointer, *argument[1:])
    return argument.pointer if type(argument) is DeviceArray else 0 if argument is None else argument


class HardwareQueue(Queue):
    def __init__(self, ordinal: int, stream: int) -> None:
        self.gpu, self._context = open_gpu(ordinal)
        self.stream = stream
        self._temporaries: list[int] = []
        self._steps: list[tuple | None] = []  # None is anything but a launch
        self._displaced = self._context.enter()

    def close(self) -> None:
        try:
            while self._temporaries:
                driver.free(self._temporaries.pop(), self.stream)
        finally:
            if self._displaced:
                self._context.leave()

    def launch(self, kernel: Any, blocks: int, *arguments: Any) -> None:
        if blocks:
            launcher, arguments = _launcher(self.gpu, kernel), flattened(arguments)
            launcher.launch(blocks, self.stream, [_raw(argument) for argument in arguments])
            self._steps.append((launcher, blocks, arguments))

    @contextlib.contextmanager
    def aside(self) -> Iterator[Queue]:
        with (
            driver.outside_capture(),
            driver.own_stream() as stream,
            HardwareQueue(self.gpu.ordinal, stream) as other,
        ):
            yield other

    def only_launch(self) -> Launch | None:
        if len(self._steps) != 1 or self._steps[0] is None or self._temporaries:
            return None
        context, (launcher, blocks, arguments) = self._context, self._steps[0]

        def repeat(stream: int, values: list[Any]) -> None:
            displaced = context.enter()
            try:
                launcher.launch(blocks, stream, values)
            finally:
                if displaced:
                    context.leave()

        return Launch(self.gpu.ordinal, arguments, repeat)

    def temporary(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        array = DeviceArray(0, shape, np.dtype(dtype), self.gpu.ordinal, None)
        if array.nbytes:
            array.pointer = self._context.allocate(array.nbytes, self.stream)
            self._temporaries.append(array.pointer)
        return array

    def fill(self, array: DeviceArray, byte: int) -> None:
        if array.nbytes:
            self._steps.append(None)
            driver.fill(array.pointer, byte, array.nbytes, self.stream)

    def synchronize(self) -> None:
        driver.synchronize(self.stream)

    def is_capturing(self) -> bool:
        return driver.is_capturing(self.stream)

    def _upload(self, target: int, source: int, size: int) -> None:
        self._steps.append(None)
        is_pinned = driver.is_pinned(source)
        if size >= staging.LEAST_BYTES and not is_pinned:
            staging.upload(self._context, target, source, size, self.stream)
            return
        driver.copy(target, source, size, self.stream)
        if is_pinned:  # only pageable memory has been read by now
            self.synchronize()

    def _download(self, target: int, source: int, size: int) -> None:
        self._steps.append(None)
        if size >= staging.LEAST_BYTES and not driver.is_pinned(target):
            staging.download(self._context, target, source, size, self.stream)
        else:
            driver.copy(target, source, size, self.stream)
            self.synchronize()
