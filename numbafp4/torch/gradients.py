"""The operators' gradients. The weights are frozen, and roundings count as the identity."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numbafp4.arithmetic.activations import GEGLU, GPT_OSS, RELU2
from numbafp4.ops.moe import moe_gradients
from numbafp4.torch import operators
from numbafp4.torch.layouts import Stored, blocking_of
from numbafp4.torch.routing import Routing, sum_in_order
from numbafp4.torch.tracing import is_watched

Gradients = dict[str, Tensor]


def _linear(call: Any, wanted: set[str], dy: Tensor) -> Gradients:
    gradients = {}
    if "x" in wanted:
        gradients["x"] = operators.linear(dy, call.w, call.layout, None, *_backward_arguments(call))
    if "bias" in wanted:
        gradients["bias"] = dy.reshape(-1, dy.shape[-1]).sum(0, dtype=torch.float32)
    return gradients


def _grouped_gemm(call: Any, wanted: set[str], dy: Tensor) -> Gradients:
    offsets = call.offsets if call.counts is None else functional.pad(call.counts.cumsum(0), (1, 0))
    offsets, gradients = offsets.to(dy.device).long().clamp(0, dy.shape[0]), {}
    if "x" in wanted:
        dx = operators.grouped_gemm(dy, call.w, call.layout, None, offsets, None, *_backward_arguments(call))
        rows = torch.arange(dy.shape[0], device=dy.device)[:, None]
        gradients["x"] = torch.where(
            (rows >= offsets[0]) & (rows < offsets[-1]), dx, 0
        )  # the rest is unwritten
    if "bias" in wanted:
        gradients["bias"] = _bias_gradient(dy, offsets, call.bias)
    return gradients


def _backward_arguments(call: Any) -> tuple:
    arithmetic = call.x.dtype, _precise(call.compute_dtype), call.batch_invariant
    return *arithmetic, call.scales, call.global_scale, not call.transposed


def _precise(compute_dtype: torch.dtype) -> torch.dtype:
    """Gradients are not rounded to FP8."""
    return torch.float32 if compute_dtype == torch.float32 else torch.bfloat16


def _bias_gradient(dy: Tensor, offsets: Tensor, bias: Tensor) -> Tensor:
    """`index_add` would sum in any order on a GPU."""
    sums = torch.segment_reduce(dy.float(), "sum", offsets=offsets, unsafe=True)
    return sums if bias.ndim == 2 else sums.sum(0)


def _moe(call: Any, wanted: set[str], dy: Tensor) -> Gradients:
    """Only the layer's inputs are kept, so the first product is done again. The second need not be."""
    is_plain = call.x.is_floating_point() and call.x.numel() and dy.numel() and call.expert_ids.numel()
    # Compilers, second derivatives and biases need the steps spelled out in PyTorch.
    if wanted <= {"x", "expert_weights"} and not is_watched(call.x, call.expert_weights, dy) and is_plain:
        return _fused_moe(call, dy)
    routing, held = (
        Routing.of(call.expert_ids, blocking_of(call.layout).shape[0]),
        _precise(call.compute_dtype),
    )
    first = call.gate_up, call.gate_up_layout, None, routing.offsets
    options = call.batch_invariant, call.gate_up_scales, call.gate_up_global_scale
    tokens, dy_rows = routing.rows_of_tokens(call.x), routing.rows_of_tokens(dy)
    hidden = operators.grouped_gemm(
        tokens, *first, call.gate_up_bias, torch.float32, call.compute_dtype, *options
    )
    activated, pull_back = torch.func.vjp(functools.partial(_activated, call.activation), hidden)
    unweighted = operators.grouped_gemm(
        *(dy_rows, call.down, call.layout, None, routing.offsets, None, torch.float32, held),
        *(call.batch_invariant, call.down_scales, call.down_global_scale, True),
    )
    shares, gradients = routing.rows_of_slots(call.expert_weights).float()[:, None], {}
    if "expert_weights" in wanted:
        terms = (unweighted * activated).sum(-1, keepdim=True)
        if (bias := call.down_bias) is not None:
            own = bias[routing.ids] if bias.ndim == 2 else bias
            terms = terms + (dy_rows.float() * own).sum(-1, keepdim=True)
        gradients["expert_weights"] = routing.slots_of(terms)[..., 0]
    if "down_bias" in wanted:
        gradients["down_bias"] = _bias_gradient(dy_rows * shares, routing.offsets, call.down_bias)
    (d_hidden,) = pull_back(unweighted * shares)
    if "gate_up_bias" in wanted:
        gradients["gate_up_bias"] = _bias_gradient(d_hidden, routing.offsets, call.gate_up_bias)
    if "x" in wanted:
        dx = operators.grouped_gemm(d_hidden.to(held), *first, None, held, held, *options, True)
        gradients["x"] = sum_in_order(routing.slots_of(dx))
    return gradients


def _fused_moe(call: Any, dy: Tensor) -> Gradients:
    first = Stored(call.gate_up, call.gate_up_scales, call.gate_up_global_scale), call.gate_up_layout
    second = Stored(call.down, call.down_scales, call.down_global_scale), call.layout
    x, *others = (
        each.reshape(-1, each.shape[-1]) for each in (call.x, call.expert_ids, call.expert_weights, dy)
    )
    arrays = {"x": x, "gate_up": operators.weights_of(*first, x), "gate_up_bias": call.gate_up_bias}
    arrays |= {"down": operators.weights_of(*second, x), "down_bias": call.down_bias}
    arrays |= dict(zip(("expert_ids", "expert_weights", "dy"), others, strict=True))
    dx, terms = moe_gradients(arrays, call.activation, call.compute_dtype, call.batch_invariant)
    return {"x": dx.view(call.x.shape), "expert_weights": terms.sum(1).view(call.expert_weights.shape)}


def _activated(name: str, hidden: Tensor) -> Tensor:
    if name == RELU2:
        return functional.relu(hidden).square()
    if name == GPT_OSS:
        gate, up = hidden[:, ::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = hidden.chunk(2, dim=-1)
    return (functional.gelu(gate, approximate="tanh") if name == GEGLU else functional.silu(gate)) * up


@torch.library.custom_op("numbafp4::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    """This is an operator, so that compiling traces it and only a real backward pass raises."""
    raise RuntimeError("quantised weights and their scales have no gradient: they are frozen")


def _register(
    operator: Any, formula: Callable[[Any, set[str], Tensor], Gradients], reads_x: bool = False
) -> None:
    """Give the formula the call's arguments by name, and the names of those that want a gradient."""
    names = [argument.name for argument in operator._opoverload._schema.arguments]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        arguments = dict(zip(names, inputs, strict=True))
        if not reads_x:  # its dtype is enough, and keeping it would keep every layer's input
            arguments["x"] = SimpleNamespace(dtype=arguments["x"].dtype)
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        ctx.saved_names, ctx.others = (
            list(tensors),
            {name: arguments[name] for name in names if name not in tensors},
        )
        ctx.save_for_backward(*tensors.values())

    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        arguments = ctx.others | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        needs = list(zip(names, ctx.needs_input_grad, strict=False))
        gradients = formula(SimpleNamespace(**arguments), {name for name, wants in needs if wants}, dy)
        return tuple(
            None if not wants else gradients[name] if name in gradients else _no_gradient(dy, arguments[name])
            for name, wants in needs
        )

    operator.register_autograd(backward, setup_context=remember)


def register() -> None:
    _no_gradient.register_fake(lambda gradient, like: torch.empty_like(like))
    _register(operators.linear, _linear)
    _register(operators.grouped_gemm, _grouped_gemm)
    _register(operators.moe, _moe, reads_x=True)
