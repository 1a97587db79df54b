"""Layers with quantised weights."""

from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.torch.functional import linear
from numbafp4.torch.weights import Weights


class Linear(torch.nn.Module):
    """An `nn.Linear` with quantised weights. `Linear.from_linear(layer, "nvfp4")` converts one."""

    def __init__(self, weight: nf.QuantizedArray, bias: Tensor | None = None, *, device: Any = None) -> None:
        super().__init__()
        self.weights = Weights(weight, device=device)
        if weight.ndim != 2 or (bias is not None and tuple(bias.shape) != weight.shape[:1]):
            raise ValueError(f"weight has shape {weight.shape}, but it must be [N, K], with any bias [N]")
        self.out_features, self.in_features = weight.shape
        own = (
            None
            if bias is None
            else torch.asarray(bias, device=self.weights._prepared.device, copy=True, requires_grad=False)
        )
        self.register_buffer("bias", own)

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, format: Any, **options: Any) -> "Linear":
        """Quantise a layer, on its own device. The options are those of `numbafp4.quantize`."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"layer must be a torch.nn.Linear, not {type(layer).__name__}")
        return cls(nf.quantize(layer.weight, format, **options), layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        # Looking a child up as an attribute would cost a tenth of the whole call.
        return linear(x, self._modules["weights"], self._buffers["bias"])
