"""The custom operators. They take weights as a prepared buffer, or as parts if they are given scales too."""

from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.ops.weights import read_back
from numbafp4.torch import loans
from numbafp4.torch.layouts import Stored, as_weights, blocking_of


def weights_of(stored: Stored, layout: str, x: Tensor) -> Any:
    _check_device(stored.data, x)
    loans.settle(stored.data)
    return as_weights(stored, layout)


def _check_device(weights: Tensor, x: Tensor) -> None:
    if weights.device != x.device:
        raise ValueError(
            f"x is on {x.device} but the weights are on {weights.device}: move them to one device"
        )


def _empty(x: Tensor, layout: str, dtype: torch.dtype, transposed: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], blocking_of(layout).shape[-1 if transposed else -2]), dtype=dtype)


def _fake(x: Tensor, weights: Tensor, layout: str, dtype: torch.dtype, transposed: bool = False) -> Tensor:
    """This also runs for weights on the meta device, which must not pass for real ones."""
    _check_device(weights, x)
    return _empty(x, layout, dtype, transposed)


@torch.library.custom_op("numbafp4::decode_weights", mutates_args=())
def decode_weights(
    w: Tensor, scales: Tensor | None, global_scale: Tensor | None, layout: str, dtype: torch.dtype
) -> Tensor:
    weights = weights_of(Stored(w, scales, global_scale), layout, w)
    return nf.dequantize(read_back(weights) if scales is None else weights, dtype=dtype)


@torch.library.custom_op("numbafp4::linear", mutates_args=())
def linear(
    x: Tensor,
    w: Tensor,
    layout: str,
    bias: Tensor | None,
    dtype: torch.dtype,
    compute_dtype: torch.dtype,
    batch_invariant: bool = False,
    scales: Tensor | None = None,
    global_scale: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    weights = weights_of(Stored(w, scales, global_scale), layout, x)
    options = _options(x, layout, dtype, compute_dtype, batch_invariant, transposed)
    return nf.linear(x, weights, bias, transposed=transposed, **options)


@torch.library.custom_op("numbafp4::grouped_gemm", mutates_args=())
def grouped_gemm(
    x: Tensor,
    w: Tensor,
    layout: str,
    counts: Tensor | None,
    offsets: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    compute_dtype: torch.dtype,
    batch_invariant: bool = False,
    scales: Tensor | None = None,
    global_scale: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    weights = weights_of(Stored(w, scales, global_scale), layout, x)
    options = _options(x, layout, dtype, compute_dtype, batch_invariant, transposed)
    return nf.grouped_gemm(
        x, weights, counts=counts, offsets=offsets, bias=bias, transposed=transposed, **options
    )


@torch.library.custom_op("numbafp4::moe", mutates_args=())
def moe(
    x: Tensor,
    gate_up: Tensor,
    gate_up_layout: str,
    down: Tensor,
    layout: str,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    dtype: torch.dtype,
    compute_dtype: torch.dtype,
    batch_invariant: bool = False,
    gate_up_scales: Tensor | None = None,
    gate_up_global_scale: Tensor | None = None,
    down_scales: Tensor | None = None,
    down_global_scale: Tensor | None = None,
) -> Tensor:
    weights = (
        weights_of(Stored(gate_up, gate_up_scales, gate_up_global_scale), gate_up_layout, x),
        weights_of(Stored(down, down_scales, down_global_scale), layout, x),
    )
    options = {
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
        **_options(x, layout, dtype, compute_dtype, batch_invariant),
    }
    return nf.moe(x, *weights, expert_ids, expert_weights, activation=activation, **options)


def _options(
    x: Tensor,
    layout: str,
    dtype: torch.dtype,
    compute_dtype: torch.dtype,
    batch_invariant: bool,
    transposed: bool = False,
) -> dict[str, Any]:
    """A CPU tensor's product stays on the CPU, however large."""
    return {
        "dtype": dtype,
        "compute_dtype": compute_dtype,
        "batch_invariant": batch_invariant,
        "out": _empty(x, layout, dtype, transposed),
        "device": None if x.is_cuda else "cpu",
    }


decode_weights.register_fake(
    lambda w, _, __, layout, dtype: w.new_empty(blocking_of(layout).shape, dtype=dtype)
)
linear.register_fake(lambda x, w, layout, bias, dtype, *rest: _fake(x, w, layout, dtype, *rest[4:]))
grouped_gemm.register_fake(
    lambda x, w, layout, counts, offsets, bias, dtype, *rest: _fake(x, w, layout, dtype, *rest[4:])
)
moe.register_fake(lambda x, gate_up, gate_up_layout, down, layout, *rest: _fake(x, down, layout, rest[5]))
