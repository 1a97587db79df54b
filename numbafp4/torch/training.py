"""Training with quantised products. Layers keep their classes and parameters, and only `forward` changes."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

import numbafp4 as nf
from numbafp4.blocking import HADAMARD_SIZE
from numbafp4.ops.quantizer import read_options
from numbafp4.ops.rounded_product import rounded_product
from numbafp4.torch.adopted import LLAMA_4
from numbafp4.torch.fake import draw_place, rank, readable
from numbafp4.torch.functional import autocast_dtype
from numbafp4.torch.recipes import Recipe
from numbafp4.torch.routing import Routing
from numbafp4.torch.surgery import Survey
from numbafp4.torch.tracing import is_watched

# For each of the three products, its two operands as JSON, since an operator takes no records.
Products = tuple[str, ...]


def _multiplied(a: Tensor, b: Tensor, place: Tensor | None, operands: str, dtype: torch.dtype) -> Tensor:
    """Return `a @ b.T`. Two quantised operands are multiplied as they are, with no further rounding."""
    if not (a.numel() and b.numel()):
        return a.new_zeros((len(a), len(b)), dtype=dtype)
    if excess := a.shape[1] % HADAMARD_SIZE:  # zeros change no scale or sum, and the fast casts need them
        a, b = (functional.pad(values, (0, HADAMARD_SIZE - excess)) for values in (a, b))
    if all(options := read_options(operands)):
        return rounded_product(readable(a), readable(b), operands, dtype, rank(), place)
    draws = {} if place is None else {"seed": rank(), "_skip": place}
    a, b = (
        nf.fake_quantize(readable(values).float(), **own, **draws) if own else values.float()
        for values, own in zip((a, b), options, strict=True)
    )
    with torch.autocast(a.device.type, enabled=False):
        return (a @ b.T).to(dtype)


_operator = torch.library.custom_op("numbafp4::recipe_product", _multiplied, mutates_args=())
_operator.register_fake(lambda a, b, _, __, dtype: a.new_empty((a.shape[0], b.shape[0]), dtype=dtype))


def _product(a: Tensor, b: Tensor, operands: str, dtype: torch.dtype) -> Tensor:
    place = draw_place(a) if '"rounding": "stochastic' in operands else None
    return (_operator if is_watched(a, b) else _multiplied)(a, b, place, operands, dtype)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, products: Products) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.products = products
        return _product(x, w, products[0], x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, w), (_, dgrad, wgrad) = ctx.saved_tensors, ctx.products
        dy = dy.contiguous()
        dx = _product(dy, w.T, dgrad, x.dtype) if ctx.needs_input_grad[0] else None
        dw = _product(dy.T, x.T, wgrad, w.dtype) if ctx.needs_input_grad[1] else None
        return dx, dw, None


def _affine(x: Tensor, w: Tensor, bias: Tensor | None, products: Products) -> Tensor:
    rows = x.to(autocast_dtype(x) or x.dtype).reshape(-1, x.shape[-1])
    y = _Multiply.apply(rows, w, products).reshape(*x.shape[:-1], w.shape[0])
    return y if bias is None else y + bias.to(y.dtype)


# Pickles of converted models name the next three functions.
def _linear(layer: Any, products: Products, is_transposed: bool, input: Tensor) -> Tensor:
    return _affine(input, layer.weight.T if is_transposed else layer.weight, layer.bias, products)


def _experts(
    layer: Any,
    products: Products,
    is_transposed: bool,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    routing = Routing.of(top_k_index, len(layer.down_proj))
    multiply = partial(_by_expert, layer, products, is_transposed, routing.offsets.diff().tolist())
    hidden = multiply("gate_up_proj" if layer.has_gate else "up_proj", routing.rows_of_tokens(hidden_states))
    outputs = multiply("down_proj", layer._apply_gate(hidden) if layer.has_gate else layer.act_fn(hidden))
    if getattr(layer, "has_post_expert_norm", False):
        outputs = layer._apply_post_expert_norm(outputs, routing.ids)
    return routing.weighted_sum(outputs, top_k_weights)


def _llama_4_experts(layer: Any, products: Products, is_transposed: bool, hidden_states: Tensor) -> Tensor:
    x, experts = hidden_states.reshape(-1, hidden_states.shape[-1]), len(layer.down_proj)
    multiply = partial(_by_expert, layer, products, is_transposed, [len(x) // experts] * experts)
    gate, up = multiply("gate_up_proj", x).chunk(2, dim=-1)
    return multiply("down_proj", up * layer.act_fn(gate))


def _by_expert(
    layer: Any, products: Products, is_transposed: bool, counts: list[int], name: str, rows: Tensor
) -> Tensor:
    """Each expert is a layer of its own, so no block or global scale spans two experts' tokens."""
    stack, biases = getattr(layer, name), getattr(layer, f"{name}_bias", None)
    parts = rows.split(counts), stack.mT if is_transposed else stack
    each = zip(*parts, [None] * len(counts) if biases is None else biases, strict=True)
    return torch.cat([_affine(x, w, bias, products) for x, w, bias in each])


def convert_for_training(
    model: torch.nn.Module, recipe: Recipe | str = "nvfp4", *, ignore: Iterable[str] = ()
) -> list[str]:
    """Quantise the three products of each layer that `quantize_model` would convert, in place.

    The parameters stay as they are, and are rounded anew in every step. A later call changes the recipe.

    Args:
        model: On any device.
        recipe: A `Recipe`, or the name of a built-in one.
        ignore: As for `quantize_model`.

    Returns:
        The names of the converted modules.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    operands = list(asdict(recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)).values())
    products, survey = tuple(json.dumps(operands[i : i + 2], default=int) for i in (0, 2, 4)), Survey(model)
    survey.leave([ignore] if isinstance(ignore, str) else list(ignore))
    targets = {target.module: target for target in survey.targets.values()}
    if not targets:
        raise ValueError("the model has no Linear layer or experts with float weights to convert")
    for name, target in targets.items():
        layer = model.get_submodule(name)
        of_experts = _llama_4_experts if type(layer).__name__ == LLAMA_4 else _experts
        forward: Any = _linear if target.parameter == "weight" else of_experts
        # Accelerate's hook takes the place of `forward`, and calls the other name.
        attribute = "_old_forward" if hasattr(layer, "_old_forward") else "forward"
        setattr(layer, attribute, partial(forward, layer, products, target.is_transposed))
    return list(targets)
