"""One call's work on one GPU, real or simulated, in stream order."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from numbafp4.runtime.kernel import Kernel
from numbafp4.runtime.views import DeviceArray, View


@dataclass(frozen=True, eq=False)
class GPU:
    """The facts that kernels and tiles are chosen by."""

    ordinal: int
    name: str
    architecture: str
    multiprocessors: int


def out_of_memory(ordinal: int, size: int) -> MemoryError:
    return MemoryError(f"cuda:{ordinal} is out of memory: the call needs another {math.ceil(size / 1e6)} MB")


class Queue(ABC):
    """A context manager. Temporaries last until it exits, and kernels already queued may still use them."""

    gpu: GPU
    stream: int
    # A queue that only describes a GPU can run no first-use check.
    can_run = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def launch(self, kernel: Kernel, blocks: int, params: tuple, cluster: int = 1) -> None:
        """Queue a kernel with its `params` record, in which pointers are DeviceArrays or None.

        Each `cluster` of neighbouring blocks runs together, and they can reach each other's shared memory.
        """

    @abstractmethod
    def temporary(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray: ...

    @abstractmethod
    def fill(self, array: DeviceArray, byte: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def is_capturing(self) -> bool:
        """Say whether work is being recorded in a CUDA graph."""

    @abstractmethod
    def _upload(self, target: int, source: int, size: int) -> None:
        """It returns once the source has been read."""

    @abstractmethod
    def _download(self, target: int, source: int, size: int) -> None:
        """It returns once the target has been written."""

    def load(self, kernel: Kernel, cubin: bytes | None) -> None:
        """Get a kernel ready for its first launch, from `cubin` if that is given."""
        return

    def aside(self) -> contextlib.AbstractContextManager["Queue"]:
        """A queue on the same GPU that may copy and wait, even while this one is being captured."""
        return contextlib.nullcontext(self)

    def program(self, steps: Sequence[Any]) -> Callable[[int, list[Any]], None]:
        """Return `run(stream, values)`, which queues recorded steps with values for their symbols."""

        def run(stream: int, values: list[Any]) -> None:
            for step in steps:
                step.replay(self, values)

        return run

    def resident(self, view: View) -> DeviceArray:
        """Return the array on this GPU: itself, or a contiguous temporary copy."""
        if isinstance(view, DeviceArray):
            return view
        copy = self.temporary(view.shape, view.dtype.newbyteorder("="))
        self.upload(copy, view)
        return copy

    def upload(self, target: DeviceArray, source: np.ndarray) -> None:
        self._refuse_capture()
        source = np.asarray(source, target.dtype, order="C")
        if source.size:
            self._upload(target.pointer, source.ctypes.data, source.nbytes)

    def download(self, source: DeviceArray, target: np.ndarray | None = None) -> np.ndarray:
        """Return a host copy, in the contiguous `target` if one is given."""
        self._refuse_capture()
        if target is None:
            target = np.empty(source.shape, source.dtype)
        if source.strides is not None:
            low, high = source.bounds()
            span = self.download(source.reinterpret((high - low,), np.uint8, low - source.pointer))
            target[...] = np.ndarray(source.shape, source.dtype, span, source.pointer - low, source.strides)
        elif source.nbytes:
            self._download(target.ctypes.data, source.pointer, source.nbytes)
        return target

    def _refuse_capture(self) -> None:
        if self.is_capturing():
            raise ValueError(
                "a call that is captured in a CUDA graph cannot copy to or from the host: "
                "put every array on the GPU, counts and offsets included"
            )
