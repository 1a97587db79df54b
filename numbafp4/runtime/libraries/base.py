"""What the runtime asks of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from numbafp4.runtime.queue import Queue
from numbafp4.runtime.recording import ALIGNMENT
from numbafp4.runtime.views import View


class Library(ABC):
    name: str
    has_host_arrays = False
    has_device_arrays = True
    # Its arrays cannot be written to, and carry no stream: calls are synchronised and take no `out=`.
    is_immutable = False

    @abstractmethod
    def view(self, array: Any, name: str) -> View:
        """Return the array's memory, not copied. `name` is the argument, for errors."""

    def identify(self, array: Any, values: list[Any]) -> Hashable:
        """Return all that a plan may depend on, and add to `values` the view of a host array or an address.

        An array that is not valid may raise, with any message.
        """
        view = self.view(array, "")
        if isinstance(view, np.ndarray):
            values.append(view)
            return self, view.shape, view.dtype
        values.append(view.pointer)
        return self, view.shape, view.dtype, view.strides, view.device, view.pointer % ALIGNMENT

    def address(self, array: Any) -> int:
        """Return where a GPU array that `empty` made starts."""
        return self.view(array, "").pointer  # type: ignore[union-attr]

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype, device: int) -> Callable[[], Any] | None:
        """Return a quick `empty` for the library's current stream, if it has one that needs no queue."""
        return None

    def from_numpy(self, array: np.ndarray) -> Any:
        """Return a host array of this library."""
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, queue: Queue) -> Any:
        """Return a GPU array of this library, safe to write in the queue's stream."""
        raise NotImplementedError

    def current_stream(self, array: Any, device: int) -> int:
        return 0

    def as_bytes(self, array: Any) -> Any:
        """Return an array of one-byte items as uint8."""
        return array.view(np.uint8)

    def mark_written(self, array: Any) -> None:
        """Called for an `out=` array, which the library cannot see being changed."""
        return
