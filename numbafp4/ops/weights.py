"""Checking weights, and preparing them for a device."""

import math
from typing import Any

import numpy as np

from numbafp4.formats import MXFP4
from numbafp4.ops.backends import kernels
from numbafp4.quantized import PreparedWeights, QuantizedArray
from numbafp4.runtime.site import Operand, Site, library_on
from numbafp4.runtime.views import DeviceArray, View

Weights = QuantizedArray | PreparedWeights

# Kernels count rows, channels and K in 32 bits, with room to round them up.
SIZE_LIMIT = 1 << 30


def prepare(q: Weights, *, device: Any = None, stream: Any = None) -> PreparedWeights:
    """Repack weights once for the device that will multiply by them.

    Products take a QuantizedArray too, but on a GPU they then repack it, and copy it there if it is on
    the host, in every call. One prepared copy serves every batch size.

    Args:
        q: MXFP4 weights, `[N, K]` or `[E, N, K]`, blocked along K.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`; None is where `q` is.
        stream: The CUDA stream to work in; None is the current one of `q`'s library.
    """
    operands = check_weights(q, "q")
    with Site(operands, device, stream) as site:
        home = operands[0]
        if isinstance(q, PreparedWeights) and site.on_gpu == (home.device is not None):
            return q
        data, scales = packed_parts(q, operands)
        if not site.on_gpu:
            buffer = np.concatenate([site.fetch(part).reshape(-1) for part in (data, scales)])
            return PreparedWeights._wrap(q.format, q.shape, buffer)
        repack = kernels("repack")
        library, k = library_on(site.queue.gpu.ordinal, home.library), q.shape[-1]
        buffer = library.empty((repack.size_of(data, k),), np.dtype(np.uint8), site.queue)
        prepared = PreparedWeights._wrap(q.format, q.shape, buffer)
        assert isinstance(prepared._buffer.view, DeviceArray)
        repack.repack(site.queue, data, scales, k, prepared._buffer.view)
        if home.device is None:  # a host caller knows of no stream to wait for
            site.queue.synchronize()
        return prepared


def check_weights(w: Any, name: str) -> list[Operand]:
    """The arrays that hold the weights."""
    if isinstance(w, PreparedWeights):
        return [w._buffer]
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
    if (w.format, w.block, w.hadamard) != (MXFP4, MXFP4.block, False):
        raise ValueError(
            f"{name} is {w.format.name} with block={w.block!r} and hadamard={w.hadamard}, "
            "but products take mxfp4 with block=32 and hadamard=False"
        )
    if max(w.shape) > SIZE_LIMIT:
        raise ValueError(f"{name} has shape {w.shape}, but no size may exceed {SIZE_LIMIT}")
    return w._operands(name)


def packed_parts(w: Weights, operands: list[Operand]) -> tuple[View, View]:
    """The data and scales, each `[E, N, bytes]`, of any weights but those prepared for a GPU."""
    if isinstance(w, QuantizedArray):
        data, scales = (_with_expert_axis(operand.view) for operand in operands)
        return data, scales
    buffer, (*leading, k) = operands[0].view, (1, *w.shape)[-3:]
    if isinstance(buffer, DeviceArray):
        raise ValueError(f"the weights were prepared for {w.device}: the CPU needs their QuantizedArray")
    split = math.prod(leading) * -(-k // 2)
    return buffer[:split].reshape(*leading, -(-k // 2)), buffer[split:].reshape(*leading, -(-k // 32))


def _with_expert_axis(view: View) -> View:
    if view.ndim == 3:
        return view
    if isinstance(view, np.ndarray):
        return view[None]
    return DeviceArray(view.pointer, (1, *view.shape), view.dtype, view.device, view, (0, *view.byte_strides))
