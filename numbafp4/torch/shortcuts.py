"""Repeating a layer's last product with the least Python.

Generating makes the same call for every token. In a model the caches are cold by each layer's turn, and the
checks of an ordinary call then take longer than a small product does.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numbafp4.calls.run import bound_to
from numbafp4.cpu.gemm import as_one_call
from numbafp4.ops.placement import check_compute
from numbafp4.ops.products import _plan_linear
from numbafp4.runtime import plan_cache
from numbafp4.runtime.libraries.torch import ADAPTER
from numbafp4.runtime.recording import ALIGNMENT
from numbafp4.torch import loans
from numbafp4.torch.functional import linear
from numbafp4.torch.tracing import is_watched
from numbafp4.torch.weights import Ready, Weights

# It takes the address of `x`.
Shortcut = Callable[[int], Tensor]

_MOST_STAGED_BYTES = 1 << 17
_address, _is_autocast = Tensor.data_ptr, torch._C._is_any_autocast_enabled
_empty_on_host = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cpu",
    lambda *sizes: torch.empty_strided(*sizes[:2], dtype=sizes[2]),
)


def repeated_linear(x: Any, w: Weights, bias: Tensor | None, compute_dtype: Any, invariant: bool) -> Tensor:
    """Do `linear`. From the third like call in a row, it goes straight to the compiled code."""
    if is_watched(x, bias) or _is_autocast() or loans.OPEN or not w._ready or not x.is_contiguous():
        return linear(x, w, bias, compute_dtype=compute_dtype, batch_invariant=invariant)
    ready, address = w._ready[0], _address(x)
    key = (
        (x.shape, x.dtype, x.device, x.is_neg(), address % ALIGNMENT, compute_dtype, invariant),
        [*map(_address, w._parameters.values()), *map(_address, w._buffers.values())],
        bias is None or (_address(bias), bias.dtype, bias.shape, bias.stride()),
        ready.layout is None or (ready.layout.tobytes(), torch.get_num_threads()),
        plan_cache.current.get() is plan_cache.SHARED,
    )
    last_key, shortcut = ready.last[0]
    if shortcut and key == last_key:
        return shortcut(address)
    y = linear(x, w, bias, compute_dtype=compute_dtype, batch_invariant=invariant)
    if key != last_key:
        ready.last[0] = key, None
    elif shortcut is None and key[-1] and w._ready and w._ready[0] is ready:
        make = _on_gpu if x.is_cuda else _on_cpu
        ready.last[0] = key, make(x, ready, bias, y, compute_dtype, invariant) or False
    return y


def _on_gpu(x: Tensor, ready: Ready, bias: Tensor | None, _: Tensor, *arithmetic: Any) -> Shortcut | None:
    arrays = {"x": x, "w": ready.weights, "bias": bias}
    return bound_to(_plan_linear, arrays, (False, None, *arithmetic, None))


def _on_cpu(x: Tensor, ready: Ready, bias: Tensor | None, y: Tensor, *arithmetic: Any) -> Shortcut | None:
    """The values pass through arrays of its own, since making NumPy's view of a tensor costs more."""
    if not 0 < max(x.nbytes, y.nbytes) <= _MOST_STAGED_BYTES or x.is_neg():
        return None
    source, target = (np.empty_like(ADAPTER.view(values, "x")) for values in (x, y))
    own_bias = None if bias is None else ADAPTER.view(bias, "bias")
    packed = ready.weights._assembled([part.view for part in ready.weights._operands("w")])
    multiply = as_one_call(source, packed, own_bias, target, check_compute(*arithmetic))  # type: ignore[arg-type]
    if multiply is None:
        return None
    result, sizes = (tuple(y.shape), y.stride(), y.dtype), (x.nbytes, y.nbytes)
    inward, outward, lock = source.ctypes.data, target.ctypes.data, threading.Lock()

    def shortcut(address: int) -> Tensor:
        y = _empty_on_host(*result)
        with lock:
            ctypes.memmove(inward, address, sizes[0])
            multiply()
            ctypes.memmove(_address(y), outward, sizes[1])
        return y

    return shortcut
