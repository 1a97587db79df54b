"""Taking over the experts modules of transformers, whose settings and other parameters stay as they are."""

import copy

import numpy as np
import torch
from torch import Tensor

from numbafp4.arithmetic.activations import ACTIVATIONS, inputs_of
from numbafp4.cpu.moe import activated
from numbafp4.torch.decoded import decode
from numbafp4.torch.experts import Experts
from numbafp4.torch.weights import Weights

LLAMA_4 = "Llama4TextExperts"


def stacks_of(module: torch.nn.Module) -> dict[str, bool]:
    """If it is an experts module, name its two stacks, and say of each whether it is `[E, K, N]`."""
    if type(module).__name__ == LLAMA_4:
        names, is_transposed = ("gate_up_proj", "down_proj"), True
    elif hasattr(module, "_apply_gate") and hasattr(module, "has_gate"):
        names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        is_transposed = module.is_transposed
    else:
        return {}
    are_stacks = all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in names)
    return dict.fromkeys(names, is_transposed) if are_stacks else {}


class AdoptedExperts(Experts):
    """Its `activation` is None unless the model's own is one that a product can apply."""

    def __init__(self, original: torch.nn.Module, stacks: dict[str, Weights]) -> None:
        own = {
            name: value.copy() if isinstance(value, dict | set) else value
            for name, value in vars(original).items()
        }
        self.__dict__.update(
            {
                name: value
                for name, value in own.items()
                if name not in ("forward", "_old_forward", "_hf_hook")
            }
        )
        self._kind, self._first = type(original), next(iter(stacks))
        self._was_transposed = stacks_of(original)[self._first]
        for name, weights in stacks.items():
            del self._parameters[name]
            self.add_module(name, weights)
        self.num_experts, self.activation = self.down_proj.shape[0], self._fused_activation()  # type: ignore[assignment]

    def in_floats(self) -> torch.nn.Module:
        """Return a module of the model's own class, with these weights decoded."""
        plain = object.__new__(self._kind)
        vars(plain).update(
            {
                name: copy.copy(value) if isinstance(value, dict) else value
                for name, value in vars(self).items()
            }
        )
        for name in (self._first, "down_proj"):
            values = decode(plain._modules.pop(name))
            plain._parameters[name] = torch.nn.Parameter(
                values.mT.contiguous() if self._was_transposed else values, False
            )
        return plain

    def _activated(self, hidden: Tensor) -> Tensor:
        return self._kind._apply_gate(self, hidden) if self.has_gate else self.act_fn(hidden)

    def _finished(self, outputs: Tensor, ids: Tensor) -> Tensor:
        if getattr(self, "has_post_expert_norm", False):
            return self._kind._apply_post_expert_norm(self, outputs, ids)
        return outputs

    def _fused_activation(self) -> str | None:
        """Models spell the same function in many ways, and add limits to it, so it is told by its values."""
        others = [
            name for name, _ in (*self.named_parameters(), *self.named_buffers()) if "_proj" not in name
        ]
        if not hasattr(self, "has_gate") or getattr(self, "has_post_expert_norm", False) or others:
            return None
        width = self._modules[self._first].shape[1]  # type: ignore[union-attr]
        hidden = np.random.default_rng(0).standard_normal((8, width)) * 10.0 ** np.arange(-1, 7)[:, None]
        with torch.device("cpu"), np.errstate(all="ignore"):
            values = self._activated(torch.from_numpy(hidden)).numpy()
            for name in (name for name in ACTIVATIONS if width == inputs_of(name) * values.shape[1]):
                ours = activated(name, hidden.astype(np.float32))
                if np.allclose(values, ours, rtol=1e-4, atol=1e-5):
                    return name
        return None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, top_k_index, top_k_weights)


class Llama4Experts(AdoptedExperts):
    """Llama 4 hands every token to every expert, already multiplied by its weight."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        offsets = torch.arange(self.num_experts + 1, device=x.device) * (len(x) // self.num_experts)
        ids = torch.arange(len(x), device=x.device) // max(len(x) // self.num_experts, 1)
        gate, up = self._product("gate_up_proj", x, offsets, ids).chunk(2, dim=-1)
        return self._product("down_proj", up * self.act_fn(gate), offsets, ids)


def adopt(original: torch.nn.Module, stacks: dict[str, Weights]) -> AdoptedExperts:
    return (Llama4Experts if type(original).__name__ == LLAMA_4 else AdoptedExperts)(original, stacks)
