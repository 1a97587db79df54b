"""Checking weights, and preparing them for a device."""

import dataclasses
import math
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import FLOAT32
from numbafp4.blocking import Blocking
from numbafp4.operands import Packed, Weights
from numbafp4.ops.backends import kernels
from numbafp4.ops.checks import numbers
from numbafp4.quantized import PreparedWeights, QuantizedArray
from numbafp4.runtime.site import Site, library_on
from numbafp4.runtime.views import DeviceArray, View

# Kernels count rows, channels and K in 32 bits, with room to round them up.
SIZE_LIMIT = 1 << 30


def prepare(
    q: QuantizedArray | PreparedWeights, *, device: Any = None, stream: Any = None
) -> PreparedWeights:
    """Repack weights once for the device that will multiply by them.

    Products take a QuantizedArray too, but on a GPU they then repack it, and copy it there if it is on
    the host, in every call. One prepared copy serves every batch size. A GPU widens 6-bit codes to bytes.

    Args:
        q: Weights in any block format, `[N, K]` or `[E, N, K]`, blocked along K.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`; None is where `q` is.
        stream: The CUDA stream to work in; None is the current one of `q`'s library.
    """
    layer = Projection(q, "q")
    with Site(layer.operands, device, stream) as site:
        home = site.home
        if isinstance(q, PreparedWeights) and site.on_gpu == (home.device is not None):
            return q
        packed = layer.at(site).stored
        assert isinstance(packed, Packed)
        if not site.on_gpu:
            parts = [np.ascontiguousarray(part).reshape(-1) for part in packed[:0:-1] if part is not None]
            return PreparedWeights._wrap(
                q.shape, layer.blocking, np.concatenate([p.view(np.uint8) for p in parts])
            )
        repack, library = kernels("gemm.repack"), library_on(site.queue.gpu.ordinal, home.library)
        buffer = library.empty((repack.size_of(layer.blocking),), np.dtype(np.uint8), site.queue)
        prepared = PreparedWeights._wrap(q.shape, layer.blocking, buffer)
        repack.repack(site.queue, packed, prepared._buffer.view)
        if home.device is None:  # a host caller knows of no stream to wait for
            site.queue.synchronize()
        return prepared


class Projection:
    """A caller's weights and bias, checked. `blocking` always has an axis of experts."""

    def __init__(self, w: Any, name: str, bias: Any = None, bias_name: str = "bias") -> None:
        self.name, self.is_prepared = name, isinstance(w, PreparedWeights)
        self.blocking: Blocking = w._blocking if self.is_prepared else _checked_blocking(w, name)
        self.shape: tuple[int, ...] = w.shape
        self.parts = [w._buffer] if self.is_prepared else w._operands(name)
        self.bias = None if bias is None else numbers(bias, bias_name)
        self.operands = [*self.parts, self.bias] if self.bias else self.parts
        if self.bias and self.bias.view.shape not in (w.shape[-2:-1], w.shape[:-1]):
            raise ValueError(
                f"{bias_name} has shape {self.bias.view.shape}, "
                f"but {name} of shape {w.shape} needs {w.shape[:-1]}"
            )

    def at(self, site: Site) -> Weights:
        """For the CPU the arrays are fetched. A GPU gets them where they are, and stages them itself."""
        views, bias = [part.view for part in self.parts], self.bias and self.bias.view
        if self.is_prepared and isinstance(views[0], DeviceArray):
            if not site.on_gpu:
                raise ValueError(
                    f"{self.name} was prepared for cuda:{views[0].device}: the CPU needs its QuantizedArray"
                )
            return Weights(self.blocking, views[0], bias)
        if self.is_prepared:
            views = _split(views[0], self.blocking)
        elif len(self.shape) == 2:
            views = [_with_expert_axis(view) for view in views]
        if not site.on_gpu:
            views, bias = [site.fetch(view) for view in views], self.bias and site.fetch(self.bias.view)
        return Weights(self.blocking, Packed(self.blocking, *views), bias)


def _checked_blocking(w: Any, name: str) -> Blocking:
    if not isinstance(w, QuantizedArray):
        raise TypeError(
            f"{name} must be a QuantizedArray or PreparedWeights, not {type(w).__name__}: call quantize first"
        )
    if w.ndim not in (2, 3) or (w.ndim == 3 and not len(w)):
        raise ValueError(
            f"{name} has shape {w.shape}, but weights are [N, K], or [E, N, K] with E at least 1"
        )
    if w.axis != w.ndim - 1:
        raise ValueError(
            f"{name} is blocked along axis {w.axis}, but weights must be blocked along K, the last"
        )
    if max(w.shape) > SIZE_LIMIT:
        raise ValueError(f"{name} has shape {w.shape}, but no size may exceed {SIZE_LIMIT}")
    return dataclasses.replace(w._blocking, shape=(1, *w.shape)[-3:])


def prepared_size(blocking: Blocking, on_gpu: bool) -> int:
    if on_gpu:
        return kernels("gemm.repack").size_of(blocking)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in _host_layout(blocking))


def _host_layout(blocking: Blocking) -> list[tuple[tuple[int, ...], np.dtype]]:
    """The CPU's buffer holds the global scales, the scales and then the data, which keeps floats aligned."""
    format, byte = blocking.format, np.dtype(np.uint8)
    layout = [(blocking.scales_shape, byte if format.scale else FLOAT32), (blocking.data_shape, byte)]
    return [(blocking.shape[:1], FLOAT32)] * format.has_global_scale + layout


def _split(buffer: np.ndarray, blocking: Blocking) -> list[np.ndarray]:
    parts = []
    for shape, dtype in _host_layout(blocking):
        size = math.prod(shape) * dtype.itemsize
        parts.append(buffer[:size].view(dtype).reshape(shape))
        buffer = buffer[size:]
    return parts[::-1]


def _with_expert_axis(view: View) -> View:
    if isinstance(view, np.ndarray):
        return view[None]
    return DeviceArray(view.pointer, (1, *view.shape), view.dtype, view.device, view, (0, *view.byte_strides))
