"""The products on tensors. They go through their operators only if PyTorch has to see the call."""

from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.ops.placement import check_compute
from numbafp4.torch import operators
from numbafp4.torch.tracing import is_watched
from numbafp4.torch.weights import Weights


def linear(
    x: Tensor,
    w: Weights,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    compute_dtype: Any = torch.bfloat16,
    batch_invariant: bool = False,
) -> Tensor:
    """Do `numbafp4.linear` on tensors."""
    if is_watched(x, bias) or not _is_beside(w, x):
        arithmetic = _arithmetic(x, dtype, compute_dtype, batch_invariant)
        return operators.linear(x, *_operands(w, "w"), bias, *arithmetic)
    return nf.linear(
        x,
        w._ready,
        bias,
        dtype=dtype,
        compute_dtype=compute_dtype,
        batch_invariant=batch_invariant,
        device=w._pinned_to,
    )


def grouped_gemm(
    x: Tensor,
    w: Weights,
    *,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    compute_dtype: Any = torch.bfloat16,
    batch_invariant: bool = False,
) -> Tensor:
    """Do `numbafp4.grouped_gemm` on tensors."""
    if is_watched(x, counts, offsets, bias) or not _is_beside(w, x):
        arithmetic = _arithmetic(x, dtype, compute_dtype, batch_invariant)
        return operators.grouped_gemm(x, *_operands(w, "w"), counts, offsets, bias, *arithmetic)
    options = {"dtype": dtype, "compute_dtype": compute_dtype, "batch_invariant": batch_invariant}
    return nf.grouped_gemm(
        x, w._ready, counts=counts, offsets=offsets, bias=bias, device=w._pinned_to, **options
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
    if is_watched(x, *routing, *biases) or not (_is_beside(gate_up, x) and _is_beside(down, x)):
        weights = (*_operands(gate_up, "gate_up"), *_operands(down, "down"))
        arithmetic = _arithmetic(x, dtype, compute_dtype, batch_invariant)
        return operators.moe(x, *weights, *routing, activation, *biases, *arithmetic)
    return nf.moe(
        x,
        gate_up._ready,
        down._ready,
        *routing,
        activation=activation,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        dtype=dtype,
        compute_dtype=compute_dtype,
        batch_invariant=batch_invariant,
        device=down._pinned_to,
    )


def _is_beside(w: Weights, x: Tensor) -> bool:
    """Say whether it is on the same device. If not, the operator says what is wrong."""
    return isinstance(w, Weights) and w._device == x.device


def _operands(w: Weights, name: str) -> tuple[Tensor, str]:
    if not isinstance(w, Weights):
        raise TypeError(
            f"{name} must be numbafp4.torch.Weights, not {type(w).__name__}: wrap the QuantizedArray once"
        )
    return w._prepared, w._layout


def _arithmetic(x: Tensor, dtype: torch.dtype | None, compute_dtype: Any, batch_invariant: bool) -> tuple:
    """Return an operator's last three arguments."""
    dtype = dtype or (x.dtype if x.dtype in (torch.bfloat16, torch.float16) else torch.float32)
    is_torch = isinstance(compute_dtype, torch.dtype)
    return dtype, compute_dtype if is_torch else getattr(torch, _name_of(compute_dtype)), batch_invariant


@torch.compiler.assume_constant_result
def _name_of(compute_dtype: Any) -> str:
    return check_compute(compute_dtype, False).dtype.name
