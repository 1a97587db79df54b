"""Checking weights, and preparing them for a device."""

import dataclasses
import functools
from typing import Any

import numpy as np

from numbafp4.blocking import Blocking
from numbafp4.calls.plan import Plan, prepared_size
from numbafp4.calls.run import run
from numbafp4.operands import Packed, Weights
from numbafp4.ops.checks import numbers, type_name
from numbafp4.quantized import PreparedWeights, QuantizedArray
from numbafp4.runtime.context import CallContext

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
    with CallContext(layer.operands, device, stream) as context:
        held_by, gpu = context.home.device, context.gpu
    if isinstance(q, PreparedWeights) and held_by is not None:
        check_not_for_cpu("q", held_by, gpu)
    if isinstance(q, PreparedWeights) and held_by == gpu:
        return q
    return run(_plan_prepare, {"q": q}, (gpu,), None, device, stream)


def _plan_prepare(q: Any, gpu: int | None) -> Plan:
    blocking = Projection(q, "q").blocking
    return Plan(
        [((prepared_size(blocking, gpu),), np.dtype(np.uint8))],
        lambda backend, q, out: backend.prepare(Weights(blocking, q, None), out),
        functools.partial(PreparedWeights._wrap, q.shape, blocking),
        stays=True,
    )


def can_read_back(blocking: Blocking) -> bool:
    return (blocking.has_scales_in_atoms or not blocking.format.scale) and 0 not in blocking.shape


def read_back(w: PreparedWeights) -> QuantizedArray:
    """Return weights of the same values, on the same device. Their blocking must `can_read_back`."""
    return run(_plan_read_back, {"w": w}, (), None, None, None)


def _plan_read_back(w: PreparedWeights) -> Plan:
    stacked, blocking = w._blocking, dataclasses.replace(w._blocking, shape=w.shape)
    return Plan(
        blocking.parts,
        lambda backend, w, *parts: backend.read_back(w, Packed(stacked, *parts)),
        QuantizedArray._maker(blocking, len(w.shape) - 1),
    )


def check_not_for_cpu(name: str, prepared_for: int, gpu: int | None) -> None:
    if gpu is None:
        raise ValueError(f"{name} was prepared for cuda:{prepared_for}: the CPU needs its QuantizedArray")


class Projection:
    """A caller's weights and bias, checked. `blocking` always has an axis of experts."""

    def __init__(self, w: Any, name: str, bias: Any = None, bias_name: str = "bias") -> None:
        self.name, self.is_prepared = name, isinstance(w, PreparedWeights)
        self.blocking: Blocking = w._blocking if self.is_prepared else _checked_blocking(w, name)
        self.shape: tuple[int, ...] = w.shape
        self.operands = w._operands(name)
        if bias is not None:
            self.operands.append(bias := numbers(bias, bias_name))
            if bias.view.shape not in (w.shape[-2:-1], w.shape[:-1]):
                raise ValueError(
                    f"{bias_name} has shape {bias.view.shape}, "
                    f"but {name} of shape {w.shape} needs {w.shape[:-1]}"
                )


def _checked_blocking(w: Any, name: str) -> Blocking:
    if not isinstance(w, QuantizedArray):
        raise TypeError(
            f"{name} must be a QuantizedArray or PreparedWeights, not {type_name(w)}: call quantize first"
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
