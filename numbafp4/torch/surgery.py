"""Finding the layers of a model that can be quantised, and putting ours in their place."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from numbafp4.checkpoints.selection import is_router, matches
from numbafp4.torch.adopted import adopt, stacks_of
from numbafp4.torch.modules import Layer, Linear
from numbafp4.torch.tracing import PLAIN
from numbafp4.torch.weights import Weights

# Transformers' layers that do what `nn.Linear` does, and whether each holds its weight as [K, N].
_LIKE_LINEAR = {"Conv1D": True, "FalconLinear": False}
_HOOKS = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
)


class Target(NamedTuple):
    """A parameter that can be quantised. Its `shape` is `[..., N, K]`, whichever way the model holds it."""

    module: str
    parameter: str
    shape: tuple[int, ...]
    is_transposed: bool

    @property
    def name(self) -> str:
        return f"{self.module}.{self.parameter}"

    @property
    def holder(self) -> str:
        """The name of the Weights that will stand for it."""
        return f"{self.module}.weights" if self.parameter == "weight" else self.name


class Survey:
    """`targets` are by their parameters' names. `skipped` says why other modules keep their matrices."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.targets, self.skipped = model, dict[str, Target](), dict[str, str]()
        self._aliases: dict[str, list[str]] = {}
        names, owners = defaultdict(list), defaultdict(set)
        for name, module in model.named_modules(remove_duplicate=False):
            names[module].append(name)
            for parameter in module.parameters(recurse=False):
                owners[parameter].add(id(module))
        # On the meta device, transformers has not tied them yet.
        declared = getattr(model, "all_tied_weights_keys", None) or {}
        tied = {name.rpartition(".")[0] for name in (*declared, *declared.values())}
        is_rwkv = getattr(getattr(model, "config", None), "model_type", None) == "rwkv"
        for module, (name, *_) in names.items():
            self._aliases[name] = names[module]
            is_tied = name in tied or any(len(owners[p]) > 1 for p in _matrices(module))
            is_rescaled = is_rwkv and name.endswith(("attention.output", "feed_forward.value"))
            if reason := "rescaled in place by the model" if is_rescaled else _obstacle(module, is_tied):
                self.skipped[name] = reason
                continue
            for parameter, is_transposed in _weights_of(module).items():
                weight = getattr(module, parameter)
                target = Target(
                    name, parameter, tuple((weight.mT if is_transposed else weight).shape), is_transposed
                )
                self.targets[target.name] = target

    def leave(self, ignore: Iterable[str]) -> None:
        """Leave routers, and the modules that match a pattern."""
        for pattern in ignore:
            if not any(matches(name, pattern) for names in self._aliases.values() for name in names):
                raise ValueError(f"no module matches the pattern {pattern!r} to ignore")
        for module in {target.module for target in self.targets.values()} | self.skipped.keys():
            if any(matches(name, pattern) for name in self._aliases[module] for pattern in ignore):
                self.skip(module, "ignored")
            elif is_router(module):
                self.skip(module, "a router")

    def skip(self, module: str, reason: str) -> None:
        self.skipped[module] = reason
        for target in self.of(module):
            del self.targets[target.name]

    def of(self, module: str) -> list[Target]:
        names = (f"{module}.{parameter}" for parameter in ("weight", "gate_up_proj", "up_proj", "down_proj"))
        return [self.targets[name] for name in names if name in self.targets]

    def build(self, module: str, weights: dict[str, Weights], arithmetic: dict[str, Any]) -> Any:
        """Return our layer for it. `weights` has one for each of its targets, by the parameter's name."""
        old, targets = self.model.get_submodule(module), self.of(module)
        new: Any
        if "weight" in weights:
            new = Linear(weights["weight"])
            new.bias, new.training, new._was_transposed = old.bias, old.training, targets[0].is_transposed
            vars(new).update({name: vars(old)[name] for name in _HOOKS})
        else:
            new = adopt(old, {target.parameter: weights[target.parameter] for target in targets})
        new._set_arithmetic(**arithmetic)
        return new

    def replace(self, module: str, weights: dict[str, Weights], arithmetic: dict[str, Any]) -> None:
        old, new = self.model.get_submodule(module), self.build(module, weights, arithmetic)
        if hook := vars(old).get("_hf_hook"):
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(new, hook)
        for name in self._aliases[module]:
            self.model.set_submodule(name, new)


def _matrices(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    return (parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1)


def _weights_of(module: torch.nn.Module) -> dict[str, bool]:
    """Name the weights that it multiplies by, and say of each whether it is transposed."""
    kind, weight = type(module), module._parameters.get("weight")
    if kind.forward is torch.nn.Linear.forward or kind.__name__ in _LIKE_LINEAR:
        return {"weight": _LIKE_LINEAR.get(kind.__name__, False)} if getattr(weight, "ndim", 0) == 2 else {}
    return stacks_of(module)


def _obstacle(module: torch.nn.Module, is_tied: bool) -> str | None:
    """Return None for a module that can be quantised, or that has nothing to quantise."""
    weights = [getattr(module, name) for name in _weights_of(module)]
    if isinstance(module, Layer | Weights):
        return "quantised already" if isinstance(module, Layer) else None
    if isinstance(module, torch.nn.Embedding):
        return "an embedding"
    if not weights:
        has_matrix = isinstance(module, torch.nn.Linear) or any(True for _ in _matrices(module))
        return f"not a plain Linear layer or experts ({type(module).__name__})" if has_matrix else None
    if is_tied:
        return "tied to another weight"
    if getattr(vars(module).get("_hf_hook"), "offload", False):
        return "offloaded"
    if any(
        type(weight) not in PLAIN or not weight.is_floating_point() or weight.itemsize < 2
        for weight in weights
    ):
        return "its weight is not a plain tensor of floats"
    return None if all(weight.numel() for weight in weights) else "empty"
