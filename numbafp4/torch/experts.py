"""A mixture's experts as a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.arithmetic.activations import inputs_of
from numbafp4.ops.moe import check_activation
from numbafp4.torch.functional import grouped_gemm, moe
from numbafp4.torch.modules import Layer, as_module, frozen
from numbafp4.torch.routing import Routing
from numbafp4.torch.weights import Weights


class Experts(Layer):
    """`experts(x, expert_ids, expert_weights)` is `numbafp4.moe`, with any activation.

    An id of -1, or past the last expert, is skipped.

    Args:
        gate_up: `[E, 2 * I, K]`, or `[E, I, K]` for experts with no gate.
        down: `[E, N, I]`.
        activation: One of `moe`'s, which run inside the first product. Or else a function from
            that product's rows to the second's, such as `torch.nn.GELU()` for experts with no gate.
        gate_up_bias, down_bias: A row for each expert. They are copied, and frozen.
        device, compute_dtype, batch_invariant: As for `Linear`.
    """

    _first = "gate_up_proj"
    # LoRA's, during a call: a stack's name, and factors of `[E, K, rank]` and `[E, rank, N]`.
    _updates: tuple[tuple[str, Tensor, Tensor], ...] = ()

    def __init__(
        self,
        gate_up: nf.QuantizedArray | Weights,
        down: nf.QuantizedArray | Weights,
        *,
        activation: str | Callable[[Tensor], Tensor],
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        device: Any = None,
        compute_dtype: Any = torch.bfloat16,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        self.activation = activation if callable(activation) else check_activation(activation)
        first, second = as_module(gate_up, device), as_module(down, device)
        shapes = tuple(first.shape), tuple(second.shape)
        widths = (1, 2) if callable(activation) else (inputs_of(activation),)
        if {*map(len, shapes)} != {3} or shapes[0][:2] not in [
            (shapes[1][0], i * shapes[1][2]) for i in widths
        ]:
            raise ValueError(
                f"gate_up and down have shapes {shapes}, but they must be [E, 2 * I, K], or with no gate "
                "[E, I, K], and [E, N, I]"
            )
        self.gate_up_proj, self.down_proj, self.num_experts = first, second, shapes[0][0]
        self.register_parameter("gate_up_proj_bias", frozen(gate_up_bias, first.device))
        self.register_parameter("down_proj_bias", frozen(down_bias, second.device))
        self._set_arithmetic(compute_dtype, batch_invariant)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        first, second = self._modules[self._first], self._modules["down_proj"]
        biases = self._parameters.get(f"{self._first}_bias"), self._parameters.get("down_proj_bias")
        options = self._arithmetic()
        if isinstance(self.activation, str) and not self._updates:
            # A GPU skips such ids by itself.
            ids = expert_ids if x.is_cuda else expert_ids.masked_fill(expert_ids >= self.num_experts, -1)
            options |= {"activation": self.activation, "gate_up_bias": biases[0], "down_bias": biases[1]}
            return moe(x, first, second, ids, expert_weights, **options)

        if expert_ids.shape != expert_weights.shape or expert_ids.shape[:-1] != x.shape[:-1]:
            shapes = [tuple(array.shape) for array in (x, expert_ids, expert_weights)]
            raise ValueError(
                f"x and its routing have shapes {shapes}, but they must be [..., K] and [..., top_k]"
            )
        routing = Routing.of(expert_ids, self.num_experts)
        hidden = self._activated(
            self._product(self._first, routing.rows_of_tokens(x), routing.offsets, routing.ids)
        )
        outputs = self._finished(
            self._product("down_proj", hidden, routing.offsets, routing.ids), routing.ids
        )
        return routing.weighted_sum(outputs, expert_weights)

    def _product(self, name: str, rows: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
        """An update multiplies a row by every expert's narrow factor, and keeps its own expert's result."""
        weights, bias = self._modules[name], self._parameters.get(f"{name}_bias")
        y = grouped_gemm(rows, weights, offsets=offsets, bias=bias, **self._arithmetic())
        for _, down, up in (update for update in self._updates if update[0] == name):
            is_own = (ids[:, None] == torch.arange(self.num_experts, device=ids.device))[..., None]
            narrow = torch.where(is_own, torch.einsum("tk,ekr->ter", rows.to(down.dtype), down), 0)
            y = y + (narrow.flatten(1) @ up.flatten(0, 1)).to(y.dtype)
        return y

    def _activated(self, hidden: Tensor) -> Tensor:
        return self.activation(hidden)  # type: ignore[operator]

    def _finished(self, outputs: Tensor, ids: Tensor) -> Tensor:
        return outputs

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}" if isinstance(self.activation, str) else ""
