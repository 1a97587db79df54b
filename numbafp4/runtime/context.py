"""Where one call runs, and how its results get back to where its input was."""

from typing import Any, Self

import numpy as np

from numbafp4.runtime.devices import open_queue, parse_device, parse_stream
from numbafp4.runtime.libraries import NUMPY, Library, library_of, numba_library
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray, View, device_name, is_contiguous, overlap


class Operand:
    """A caller's array, with its library and our view of it. `device` is None on the host."""

    __slots__ = ("array", "device", "library", "name", "view")

    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name = array, name
        self.library = library_of(array)
        self.view: View = self.library.view(array, name)
        self.device = self.view.device if isinstance(self.view, DeviceArray) else None


class CallContext:
    """A context manager for one call. With `device=None` the work runs on the operands' GPU, or the CPU.

    The results go where the first operand is, unless the call `stays` where the work runs.
    """

    # It exists if the work or an operand is on a GPU. The `work_queue` is None if the CPU does the work.
    queue: Queue

    def __init__(self, operands: list[Operand], device: Any, stream: Any, stays: bool = False) -> None:
        self.operands, self.home = operands, operands[0]
        residents = [operand for operand in operands if operand.device is not None]
        for operand in residents:
            if operand.device != residents[0].device:
                raise on_two_devices(residents[0], operand)
        held_by = residents[0].device if residents else None
        self.gpu = held_by if device is None else parse_device(device, nearby=held_by)
        if residents and self.gpu not in (None, held_by):
            raise ValueError(f"device is {device!r}, but {residents[0].name} is on {device_name(held_by)}")
        handle = 0 if stream is None else parse_stream(stream)
        if stream is None and held_by is not None:
            handle = residents[0].library.current_stream(residents[0].array, held_by)
        if (gpu := self.gpu if held_by is None else held_by) is not None:
            self.queue = open_queue(gpu, handle)
        self.work_queue = None if self.gpu is None else self.queue
        self.result_device = self.gpu if stays else self.home.device
        self.library = library_on(self.result_device, self.home.library)
        # A host caller knows of no stream to wait for, and neither does JAX.
        self.is_synchronised = self.home.device is None and self.result_device is not None
        self.is_synchronised |= any(operand.library.is_immutable for operand in residents)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if hasattr(self, "queue"):
            with self.queue:
                if self.is_synchronised:
                    self.queue.synchronize()

    def fetch(self, view: View) -> Any:
        """Return the array where the work runs."""
        return self.on_host(view) if self.gpu is None else self.queue.resident(view)

    def on_host(self, view: View) -> np.ndarray:
        return self.queue.download(view) if isinstance(view, DeviceArray) else view

    def checked_out(self, array: Any, shape: tuple[int, ...], dtype: np.dtype) -> Operand | None:
        """Return the `out=` argument, if there is one and it can hold the result."""
        if array is None:
            return None
        out = Operand(array, "out")
        view = out.view
        if out.library is NUMPY and not isinstance(array, np.ndarray):
            raise TypeError(f"out must be an array, not a {type(array).__name__}")
        if out.library.is_immutable or self.home.library.is_immutable:
            raise TypeError("out cannot be used with JAX arrays, which are immutable")
        if out.device != self.home.device:
            raise on_two_devices(self.home, out)
        if view.shape != shape:
            raise ValueError(f"out has shape {view.shape}, but the result has shape {shape}")
        if view.dtype != dtype:
            raise TypeError(f"out has dtype {view.dtype}, but the result has dtype {dtype}")
        if not is_contiguous(view):
            raise ValueError("out must be C-contiguous")
        if isinstance(view, np.ndarray) and not view.flags.writeable:
            raise ValueError("out is read-only")
        if (view.ctypes.data if isinstance(view, np.ndarray) else view.pointer) % dtype.itemsize:
            raise ValueError(f"out must be aligned to its {dtype.itemsize}-byte items")
        if getattr(array, "requires_grad", False):
            raise ValueError("out requires a gradient, and numbafp4 computes none")
        for operand in self.operands:
            if overlap(view, operand.view):
                raise ValueError(f"out shares memory with {operand.name}")
        return out


class Result:
    """One output of a call: compute into the contiguous `view`, then `deliver()`."""

    def __init__(
        self, context: CallContext, shape: tuple[int, ...], dtype: np.dtype, out: Operand | None
    ) -> None:
        self._context, self._out = context, out
        self._final: Any
        if out is not None:
            self._array, self._final = out.array, out.view
        elif context.result_device is None:
            self._array, self._final = None, np.empty(shape, dtype)
        else:
            self._array = context.library.empty(shape, dtype, context.queue)
            self._final = Operand(self._array, "the result").view
        self.view: Any = self._final
        if context.gpu != context.result_device:
            self.view = (
                np.empty(shape, dtype) if context.gpu is None else context.queue.temporary(shape, dtype)
            )

    def deliver(self) -> Any:
        context = self._context
        if self.view is not self._final:
            if context.gpu is None:
                context.queue.upload(self._final, self.view)
            else:
                context.queue.download(self.view, self._final)
        if self._out is not None:
            self._out.library.mark_written(self._array)
        return context.library.from_numpy(self._final) if self._array is None else self._array


def on_two_devices(first: Operand, second: Operand) -> ValueError:
    return ValueError(
        f"{first.name} is on {device_name(first.device)} but {second.name} is on "
        f"{device_name(second.device)}: move them to one device"
    )


def library_on(device: int | None, preferred: Library) -> Library:
    """The preferred library if it has arrays on that device; otherwise NumPy or Numba."""
    if device is None:
        return preferred if preferred.has_host_arrays else NUMPY
    return preferred if preferred.has_device_arrays else numba_library()


def to_host(operand: Operand) -> np.ndarray:
    """Return the operand's values, after whatever its library has queued."""
    with CallContext([operand], "cpu", None) as context:
        return context.fetch(operand.view)


def from_host(values: np.ndarray, device: int | None, preferred: Library) -> Any:
    """Return `values` as an array of the preferred library on `device`.

    On the host it may share their memory.
    """
    if device is None:
        return library_on(None, preferred).from_numpy(values)
    open_queue(device).close()  # says why there is no GPU, before a library tries to
    library = library_on(device, preferred)
    with open_queue(device, library.current_stream(None, device)) as queue:
        array = library.empty(values.shape, values.dtype, queue)
        target = library.view(array, "the copy")
        assert isinstance(target, DeviceArray)
        queue.upload(target, values)
        queue.synchronize()
    return array
