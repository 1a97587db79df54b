"""Layers with quantised weights."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.ops.placement import check_compute
from numbafp4.torch.decoded import FROZEN, DecodedWeight, decode
from numbafp4.torch.functional import linear
from numbafp4.torch.shortcuts import repeated_linear
from numbafp4.torch.weights import Weights


class Layer(torch.nn.Module):
    """Its `compute_dtype` and `batch_invariant` go to its products, and may be changed at any time."""

    compute_dtype: Any = torch.bfloat16
    batch_invariant = False
    _was_transposed = False  # in the layer that it replaced
    _is_hf_initialized = True  # so transformers does not try to fill it

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """PEFT calls this before it adapts a model, whichever library was imported first."""
        if "peft.tuners.lora" in sys.modules and not torch.compiler.is_compiling():
            from numbafp4.torch import lora

            lora.install()
        return super().named_modules(*arguments, **options)

    def _arithmetic(self) -> dict[str, Any]:
        return {"compute_dtype": self.compute_dtype, "batch_invariant": self.batch_invariant}

    def _set_arithmetic(self, compute_dtype: Any, batch_invariant: bool) -> None:
        compute = check_compute(compute_dtype, batch_invariant)
        self.compute_dtype, self.batch_invariant = getattr(torch, compute.dtype.name), compute.batch_invariant


def as_module(weight: nf.QuantizedArray | Weights, device: Any) -> Weights:
    if isinstance(weight, Weights):
        return weight if device is None else weight.to(device)
    return Weights(weight, device=device)


def frozen(bias: Tensor | None, device: torch.device) -> torch.nn.Parameter | None:
    if bias is None:
        return None
    return torch.nn.Parameter(torch.asarray(bias, device=device, copy=True, requires_grad=False), False)


class Linear(Layer, torch.nn.Linear):
    """An `nn.Linear` with quantised weights. `Linear.from_linear(layer, "nvfp4")` converts one.

    Args:
        weight: `[N, K]`.
        bias: `[N]`. It is copied, and frozen.
        device: Where to hold them. None is where `weight` is.
        compute_dtype, batch_invariant: As for `numbafp4.linear`.
    """

    def __init__(
        self,
        weight: nf.QuantizedArray | Weights,
        bias: Tensor | None = None,
        *,
        device: Any = None,
        compute_dtype: Any = torch.bfloat16,
        batch_invariant: bool = False,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.weights = as_module(weight, device)
        shape = tuple(self.weights.shape)
        if len(shape) != 2 or (bias is not None and tuple(bias.shape) != shape[:1]):
            raise ValueError(f"weight has shape {shape}, but it must be [N, K], with any bias [N]")
        self.out_features, self.in_features = shape
        self.register_parameter("bias", frozen(bias, self.weights.device))
        self._set_arithmetic(compute_dtype, batch_invariant)

    @classmethod
    def from_linear(
        cls,
        layer: torch.nn.Linear,
        format: Any,
        *,
        compute_dtype: Any = torch.bfloat16,
        batch_invariant: bool = False,
        **options: Any,
    ) -> "Linear":
        """Quantise a layer, on its own device. The other options are those of `numbafp4.quantize`."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"layer must be a torch.nn.Linear, not {type(layer).__name__}")
        weights = Weights._quantizing(layer.weight, format, options)
        return cls(weights, layer.bias, compute_dtype=compute_dtype, batch_invariant=batch_invariant)

    @property
    def weight(self) -> Tensor:
        """The decoded weights, which cannot be changed."""
        return decode(self.weights) if torch.compiler.is_compiling() else DecodedWeight(self)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        if not (isinstance(value, DecodedWeight) and value._layer is self):
            raise RuntimeError(FROZEN)

    def forward(self, x: Tensor) -> Tensor:
        # Looking a child up as an attribute would cost a tenth of the whole call.
        weights, bias = self._modules["weights"], self._parameters["bias"]
        return repeated_linear(x, weights, bias, self.compute_dtype, self.batch_invariant)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, self.weights, bias, **self._arithmetic())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "bias" in self._buffers:  # as version 0.1.0 held it
            self.register_parameter("bias", frozen(self._buffers.pop("bias"), self.weights.device))
