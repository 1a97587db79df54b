"""The products on tensors. They go through their operators only if PyTorch has to see the call."""

from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.ops.placement import check_compute
from numbafp4.runtime import openmp
from numbafp4.torch import gradients, operators
from numbafp4.torch.layouts import Stored
from numbafp4.torch.tracing import is_watched, needs_only_a_gradient
from numbafp4.torch.weights import Ready, Weights

openmp.borrow(torch._C.__file__, torch.get_num_threads)
gradients.register()


def linear(
    x: Tensor | nf.QuantizedArray,
    w: Weights,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
    dtype: torch.dtype | None = None,
    compute_dtype: Any = torch.bfloat16,
    batch_invariant: bool = False,
) -> Tensor:
    """Do `numbafp4.linear` on tensors."""
    is_traced, dtype = is_watched(x, bias), dtype or autocast_dtype(x)
    is_eager = is_traced and not torch.compiler.is_compiling() and isinstance(w, Weights)
    if is_eager and needs_only_a_gradient(x, bias, *w._buffers.values()):
        return _EagerLinear.apply(x, w, bias, (transposed, dtype, compute_dtype, batch_invariant))
    stored, ready = _fetch(w, "w", x, is_traced)
    if ready is None:
        arithmetic = _arithmetic(x, dtype, compute_dtype, batch_invariant)
        return operators.linear(x, stored.data, w._layout, bias, *arithmetic, *stored[1:], transposed)
    return nf.linear(
        x,
        ready.weights,
        bias,
        transposed=transposed,
        dtype=dtype,
        compute_dtype=compute_dtype,
        batch_invariant=batch_invariant,
        device=ready.pinned_to,
    )


class _EagerLinear(torch.autograd.Function):
    """It gives the operator's gradient for `x`, in a fraction of the host's time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Weights, bias: Tensor | None, options: tuple) -> Tensor:
        transposed, dtype, compute_dtype, invariant = options
        y = linear(
            x,
            w,
            bias,
            transposed=transposed,
            dtype=dtype,
            compute_dtype=compute_dtype,
            batch_invariant=invariant,
        )
        ctx.call = w, transposed, x.dtype, check_compute(compute_dtype, invariant).for_gradients
        ctx.save_for_backward(w._stored().data)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (w, transposed, dtype, compute), _ = ctx.call, ctx.saved_tensors  # It raises if they have changed.
        options = {"compute_dtype": compute.dtype, "batch_invariant": compute.batch_invariant}
        return linear(dy, w, transposed=not transposed, dtype=dtype, **options), None, None, None


def grouped_gemm(
    x: Tensor | nf.QuantizedArray,
    w: Weights,
    *,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    transposed: bool = False,
    dtype: torch.dtype | None = None,
    compute_dtype: Any = torch.bfloat16,
    batch_invariant: bool = False,
) -> Tensor:
    """Do `numbafp4.grouped_gemm` on tensors."""
    stored, ready = _fetch(w, "w", x, is_watched(x, counts, offsets, bias))
    dtype = dtype or autocast_dtype(x)
    if ready is None:
        arithmetic = _arithmetic(x, dtype, compute_dtype, batch_invariant)
        return operators.grouped_gemm(
            x, stored.data, w._layout, counts, offsets, bias, *arithmetic, *stored[1:], transposed
        )
    options = {
        "transposed": transposed,
        "dtype": dtype,
        "compute_dtype": compute_dtype,
        "batch_invariant": batch_invariant,
    }
    return nf.grouped_gemm(
        x, ready.weights, counts=counts, offsets=offsets, bias=bias, device=ready.pinned_to, **options
    )


def moe(
    x: Tensor,
    gate_up: Weights,
    down: Weights,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    compute_dtype: Any = torch.bfloat16,
    batch_invariant: bool = False,
) -> Tensor:
    """Do `numbafp4.moe` on tensors."""
    routing, biases = (expert_ids, expert_weights), (gate_up_bias, down_bias)
    is_traced, dtype = is_watched(x, *routing, *biases), dtype or autocast_dtype(x)
    (first, first_ready), (second, second_ready) = (
        _fetch(gate_up, "gate_up", x, is_traced),
        _fetch(down, "down", x, is_traced),
    )
    if first_ready is None or second_ready is None:
        weights = first.data, gate_up._layout, second.data, down._layout
        arithmetic = _arithmetic(x, dtype, compute_dtype, batch_invariant)
        return operators.moe(x, *weights, *routing, activation, *biases, *arithmetic, *first[1:], *second[1:])
    return nf.moe(
        x,
        first_ready.weights,
        second_ready.weights,
        *routing,
        activation=activation,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        dtype=dtype,
        compute_dtype=compute_dtype,
        batch_invariant=batch_invariant,
        device=second_ready.pinned_to,
    )


def _fetch(w: Weights, name: str, x: Any, is_traced: bool) -> tuple[Stored, Ready | None]:
    """With no `Ready`, the call goes through its operator, which also says if the devices differ."""
    if not isinstance(w, Weights):
        raise TypeError(
            f"{name} must be numbafp4.torch.Weights, not {type(w).__name__}: wrap the QuantizedArray once"
        )
    if isinstance(x, nf.QuantizedArray):
        return _eagerly_fetch(w)
    stored, ready = w.forward(is_traced)
    return stored, ready if ready is not None and ready.device == x.device else None


@torch.compiler.disable
def _eagerly_fetch(w: Weights) -> tuple[Stored, Ready | None]:
    """The operators take no quantised `x`."""
    return w.forward()


def autocast_dtype(x: Any) -> torch.dtype | None:
    """Return the dtype that autocast would give `nn.Linear`'s result, if it applies."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(x, Tensor):
        return None
    applies = x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if applies else None


def _arithmetic(x: Tensor, dtype: torch.dtype | None, compute_dtype: Any, batch_invariant: bool) -> tuple:
    """Return an operator's last three arguments."""
    dtype = dtype or (x.dtype if x.dtype in (torch.bfloat16, torch.float16) else torch.float32)
    is_torch = isinstance(compute_dtype, torch.dtype)
    return dtype, compute_dtype if is_torch else getattr(torch, _name_of(compute_dtype)), batch_invariant


@torch.compiler.assume_constant_result
def _name_of(compute_dtype: Any) -> str:
    return check_compute(compute_dtype, False).dtype.name
