"""Where one call runs, and how its results get back to where its input was."""

from typing import Any, Self

import numpy as np

from numbafp4.runtime.devices import current_gpu, gpu_count, open_queue, parse_device, parse_stream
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


class Site:
    """A context manager for one call, whose results go where the first operand is.

    With `device=None` the work runs on the operands' GPU. If all are on the host it runs there,
    unless it is `worth_a_gpu` and there is one.
    """

    __slots__ = ("_synchronised", "home", "on_gpu", "operands", "queue")
    queue: Queue

    def __init__(self, operands: list[Operand], device: Any, stream: Any, worth_a_gpu: bool = False) -> None:
        self.operands, self.home = operands, operands[0]
        self._synchronised = False
        resident = None
        for operand in operands:
            if operand.device is not None:
                resident = resident or operand
                self._synchronised |= operand.library.is_immutable
                if operand.device != resident.device:
                    raise on_two_devices(resident, operand)
        gpu = resident.device if resident else None
        if device is not None:
            chosen = parse_device(device, nearby=gpu)
            if resident and chosen not in (None, gpu):
                raise ValueError(f"device is {device!r}, but {resident.name} is on {device_name(gpu)}")
            self.on_gpu = chosen is not None
            gpu = chosen if self.on_gpu else gpu
        else:
            if gpu is None and worth_a_gpu and gpu_count():
                gpu = current_gpu()
            self.on_gpu = gpu is not None
        handle = 0 if stream is None else parse_stream(stream)
        if gpu is not None:
            if stream is None and resident:
                handle = resident.library.current_stream(resident.array, gpu)
            self.queue = open_queue(gpu, handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if hasattr(self, "queue"):
            try:
                if self._synchronised:
                    self.queue.synchronize()
            finally:
                self.queue.close()

    def fetch(self, view: View) -> Any:
        """The array where the work runs."""
        return self.queue.resident(view) if self.on_gpu else self.on_host(view)

    def on_host(self, view: View) -> np.ndarray:
        return self.queue.download(view) if isinstance(view, DeviceArray) else view

    def result(self, shape: tuple[int, ...], dtype: np.dtype, out: Any = None) -> "Result":
        if out is not None:
            out = Operand(out, "out")
            self._check_usable(out, shape, dtype)
        return Result(self, shape, dtype, out)

    def _check_usable(self, out: Operand, shape: tuple[int, ...], dtype: np.dtype) -> None:
        array, view = out.array, out.view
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


class Result:
    """One output of a call: compute into the contiguous `view`, then `deliver()`."""

    __slots__ = ("_array", "_final", "_out", "_site", "view")

    def __init__(self, site: Site, shape: tuple[int, ...], dtype: np.dtype, out: Operand | None) -> None:
        self._site, self._out = site, out
        home = site.home
        self._final: Any
        if out is not None:
            self._array, self._final = out.array, out.view
        elif home.device is None:
            self._array, self._final = None, np.empty(shape, dtype)
        else:
            self._array = home.library.empty(shape, dtype, site.queue)
            self._final = home.library.view(self._array, "the result")
        self.view: Any = self._final
        if site.on_gpu != (home.device is not None):
            self.view = site.queue.temporary(shape, dtype) if site.on_gpu else np.empty(shape, dtype)

    def deliver(self) -> Any:
        site = self._site
        if self.view is not self._final:
            if site.on_gpu:
                site.queue.download(self.view, self._final)
            else:
                site.queue.upload(self._final, self.view)
        if self._out is not None:
            self._out.library.mark_written(self._array)
        return site.home.library.from_numpy(self._final) if self._array is None else self._array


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
    """The operand's values, after whatever its library has queued."""
    with Site([operand], "cpu", None) as site:
        return site.fetch(operand.view)


def from_host(values: np.ndarray, device: int | None, preferred: Library) -> Any:
    """`values` as an array of the preferred library on `device`. On the host it may share their memory."""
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
