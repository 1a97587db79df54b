"""PEFT's LoRA on quantised layers. PEFT has no registry for others' layers, so `install` wraps it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from numbafp4.torch.adopted import AdoptedExperts
from numbafp4.torch.decoded import decode
from numbafp4.torch.modules import Linear
from numbafp4.torch.weights import Weights


class LinearLora(lora.Linear):
    """Merging decodes the layer for good. Rounding it again would erase most of what was learnt."""

    base_layer: Any

    def merge(self, *arguments: Any, **options: Any) -> None:
        if isinstance(layer := self.base_layer, Linear):
            self.base_layer, self.fan_in_fan_out = _float_linear(layer), layer._was_transposed
        super().merge(*arguments, **options)


class ExpertsLora(lora.ParamWrapper):
    """PEFT would add the update to every expert's weights in each call. Here it multiplies the rows."""

    def get_param(self) -> Tensor:
        experts, held = self.get_base_layer(), super().get_param()
        return _stand_in(held, experts._was_transposed) if isinstance(held, Weights) else held

    @contextlib.contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        if not isinstance(experts := self.get_base_layer(), AdoptedExperts):
            with super()._activate_lora(active_adapters):
                yield
            return
        before, updates = experts._updates, []
        for left, right, scaling in (
            self.get_delta_factors(name) for name in active_adapters if name in self.lora_A
        ):
            down, up = (left, right) if experts._was_transposed else (right.mT, left.mT)
            updates.append((self.parameter_name, down, up * scaling))
        experts._updates = (*before, *updates)
        try:
            yield
        finally:
            experts._updates = before

    def merge(self, *arguments: Any, **options: Any) -> None:
        innermost: Any = self
        while isinstance(innermost.base_layer, lora.ParamWrapper):
            innermost = innermost.base_layer
        if isinstance(innermost.base_layer, AdoptedExperts):
            innermost.base_layer = innermost.base_layer.in_floats()
        super().merge(*arguments, **options)

    def unload_and_optionally_merge_module(self, *arguments: Any, **options: Any) -> torch.nn.Module:
        super().unload_and_optionally_merge_module(*arguments, **options)
        return self.get_base_layer()


# PEFT tells its wrappers of parameters by this name.
ExpertsLora.__name__ = lora.ParamWrapper.__name__


def _float_linear(layer: Linear) -> torch.nn.Module:
    weight, plain = (
        decode(layer.weights),
        torch.nn.Linear(layer.in_features, layer.out_features, device="meta"),
    )
    if layer._was_transposed:
        from transformers.pytorch_utils import Conv1D

        with torch.device("meta"):
            weight, plain = weight.T.contiguous(), Conv1D(layer.out_features, layer.in_features)
    plain.weight, plain.bias = torch.nn.Parameter(weight, False), layer.bias
    return plain.train(layer.training)


def _stand_in(weights: Weights, is_transposed: bool) -> torch.nn.Parameter:
    """Return a parameter like the one that the model had, but with no memory."""
    like = torch.empty((), dtype=weights.dtype, device=weights.device).expand(weights.shape)
    return torch.nn.Parameter(like.mT if is_transposed else like, False)


@contextlib.contextmanager
def _with_plain_stacks(experts: AdoptedExperts) -> Iterator[None]:
    """PEFT looks for stacks of experts among parameters, and would take a module of that name for a layer."""
    modules, parameters = dict(experts._modules), dict(experts._parameters)
    for name, weights in modules.items():
        if isinstance(weights, Weights):
            del experts._modules[name]
            experts._parameters[name] = _stand_in(weights, experts._was_transposed)
    try:
        yield
    finally:
        experts._modules, experts._parameters = modules | experts._modules, parameters


@functools.cache
def install() -> None:
    create, inject = lora.LoraModel._create_new_module, lora.LoraModel.inject_adapter

    def create_new_module(*arguments: Any, **options: Any) -> torch.nn.Module:
        wrapper = create(*arguments, **options)
        for theirs, base, ours in (
            (lora.Linear, Linear, LinearLora),
            (lora.ParamWrapper, AdoptedExperts, ExpertsLora),
        ):
            if type(wrapper) is theirs and isinstance(wrapper.get_base_layer(), base):
                wrapper.__class__ = ours
        return wrapper

    def inject_adapter(self: Any, model: torch.nn.Module, *arguments: Any, **options: Any) -> None:
        with contextlib.ExitStack() as stack:
            for experts in [module for module in model.modules() if isinstance(module, AdoptedExperts)]:
                stack.enter_context(_with_plain_stacks(experts))
            inject(self, model, *arguments, **options)

    lora.LoraModel._create_new_module = staticmethod(create_new_module)  # type: ignore[method-assign]
    lora.LoraModel.inject_adapter = inject_adapter  # type: ignore[method-assign]
