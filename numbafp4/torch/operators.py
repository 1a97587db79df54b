"""The custom operators, which take prepared weights as a buffer and a description of it."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.blocking import Blocking, check_block
from numbafp4.calls.plan import prepared_size
from numbafp4.formats import block_format


@functools.lru_cache(maxsize=4096)
def _parsed(layout: str) -> tuple[tuple[int, ...], Blocking]:
    record = json.loads(layout)
    format, shape = block_format(record["format"]), tuple(record["shape"])
    return shape, Blocking(format, (1, *shape)[-3:], check_block(record["block"], format), record["hadamard"])


def _prepared(buffer: Tensor, layout: str, x: Tensor) -> nf.PreparedWeights:
    shape, blocking = _parsed(layout)
    if buffer.device != x.device:
        raise ValueError(
            f"x is on {x.device} but the weights are on {buffer.device}: move them to one device"
        )
    if (
        buffer.shape != (prepared_size(blocking, buffer.device.index if buffer.is_cuda else None),)
        or buffer.dtype != torch.uint8
    ):
        raise ValueError(
            f"the buffer does not hold weights of {layout} that were prepared on {buffer.device}"
        )
    return nf.PreparedWeights._wrap(shape, blocking, buffer)


def _empty(x: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], _parsed(layout)[0][-2]), dtype=dtype)


@torch.library.custom_op("numbafp4::linear", mutates_args=())
def linear(
    x: Tensor,
    w: Tensor,
    layout: str,
    bias: Tensor | None,
    dtype: torch.dtype,
    compute_dtype: torch.dtype,
    batch_invariant: bool = False,
) -> Tensor:
    return nf.linear(
        x, _prepared(w, layout, x), bias, **_options(x, layout, dtype, compute_dtype, batch_invariant)
    )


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
) -> Tensor:
    options = _options(x, layout, dtype, compute_dtype, batch_invariant)
    return nf.grouped_gemm(x, _prepared(w, layout, x), counts=counts, offsets=offsets, bias=bias, **options)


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
) -> Tensor:
    weights = _prepared(gate_up, gate_up_layout, x), _prepared(down, layout, x)
    options = {
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
        **_options(x, layout, dtype, compute_dtype, batch_invariant),
    }
    return nf.moe(x, *weights, expert_ids, expert_weights, activation=activation, **options)


def _options(
    x: Tensor, layout: str, dtype: torch.dtype, compute_dtype: torch.dtype, batch_invariant: bool
) -> dict[str, Any]:
    """A CPU tensor's product stays on the CPU, however large."""
    return {
        "dtype": dtype,
        "compute_dtype": compute_dtype,
        "batch_invariant": batch_invariant,
        "out": _empty(x, layout, dtype),
        "device": None if x.is_cuda else "cpu",
    }


@torch.library.custom_op("numbafp4::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    """This is an operator, so that compiling traces it and only a real backward pass raises."""
    raise RuntimeError(
        "numbafp4's operators have no gradient: call them under torch.no_grad(), or detach their inputs"
    )


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(
        *[value if isinstance(value, Tensor) and value.requires_grad else None for value in inputs]
    )


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(None if value is None else _no_gradient(gradient, value) for value in ctx.saved_tensors)


_no_gradient.register_fake(lambda gradient, like: torch.empty_like(like))
linear.register_fake(lambda x, w, layout, bias, dtype, *_: _empty(x, layout, dtype))
grouped_gemm.register_fake(lambda x, w, layout, counts, offsets, bias, dtype, *_: _empty(x, layout, dtype))
moe.register_fake(lambda x, gate_up, gate_up_layout, down, layout, *rest: _empty(x, layout, rest[5]))
for _operator in (linear, grouped_gemm, moe):
    _operator.register_autograd(_backward, setup_context=_remember_inputs)
