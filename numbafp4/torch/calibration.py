"""Quantising each layer for the inputs that it gets from some batches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.checkpoints.fusion import fused_groups
from numbafp4.ops.gptq import HESSIAN_OPTIONS
from numbafp4.progress import progress_bar
from numbafp4.torch.adopted import LLAMA_4
from numbafp4.torch.lockstep import Call, run_in_lockstep
from numbafp4.torch.surgery import Survey, Target
from numbafp4.torch.weights import Weights

METHODS = ("nearest", "search", "gptq")
# As in `gptq`, a share of the mean importance goes to every input, since the batches may never have used it.
_DAMPING = 0.01


class Calibration:
    """`run` fills `weights`, by module and parameter, and leaves the model as it was."""

    def __init__(
        self, survey: Survey, format: Any, method: str, options: dict[str, Any], arithmetic: dict
    ) -> None:
        self._survey, self._format, self._method, self._arithmetic = survey, format, method, arithmetic
        self._options, self.weights = {"recipe": "search"} | options, dict[str, dict[str, Weights]]()
        self._amax: dict[str, float] = {}
        self._latest: tuple[list[Tensor], Any] = [], None
        if format.has_global_scale and not {"amax", "global_scale"} & options.keys():
            linears = {t.module: name for name, t in survey.targets.items() if t.parameter == "weight"}
            for group in fused_groups(linears):  # so that servers can join them
                amax = max(float(survey.model.get_parameter(name).detach().abs().max()) for name in group)
                self._amax |= dict.fromkeys(group, amax)

    def run(self, batches: Sequence[Any], shows_progress: bool) -> list[str]:
        """Return the modules that no batch reached. They get the same recipe, with no weighting."""
        modules = list(dict.fromkeys(target.module for target in self._survey.targets.values()))
        with progress_bar("Quantising", shows_progress) as progress, torch.no_grad():
            task = progress.add_task("", total=len(modules))

            def replacement(module: str, calls: list[Call]) -> Any:
                self._quantize(module, calls)
                progress.advance(task)
                return self._survey.build(module, self.weights[module], self._arithmetic)

            if batches:
                run_in_lockstep(self._survey.model, batches, modules, replacement)
            unreached = [module for module in modules if module not in self.weights]
            for module in unreached:
                replacement(module, [])
        return unreached

    def _quantize(self, module: str, calls: list[Call]) -> None:
        targets = self._survey.of(module)
        if targets[0].parameter == "weight":
            inputs, (seen, statistics) = [call.arguments[0] for call in calls], self._latest
            # Attention's three projections have the same inputs, and so have a gate and its partner.
            if len(inputs) != len(seen) or any(a is not b for a, b in zip(inputs, seen, strict=True)):
                statistics = self._statistics(module, (_real_rows(call, call.arguments[0]) for call in calls))
            self._latest = inputs, statistics
            arrays = [self._rounded(targets[0], self._weight(targets[0]), statistics)]
        else:
            each = [self._expert(targets, expert, calls) for expert in range(targets[0].shape[0])]
            arrays = [nf.stack(stack) for stack in zip(*each, strict=True)]
        self.weights[module] = {}
        for target, q in zip(targets, arrays, strict=True):
            self.weights[module][target.parameter] = held = Weights(q)
            held.dtype = self._weight(target).dtype

    def _expert(self, targets: list[Target], expert: int, calls: list[Call]) -> list[nf.QuantizedArray]:
        """A token counts by its routing weight, as its error does."""
        (first, second), layer = targets, self._survey.model.get_submodule(targets[0].module)
        routed, up = [_routed(layer, call, expert) for call in calls], self._weight(first)[expert]
        q = self._rounded(first, up, self._statistics(first.module, (x * share for x, share in routed)))
        decoded, biases = nf.dequantize(q), getattr(layer, f"{first.parameter}_bias", None)
        bias = None if biases is None else biases[expert].float()
        hidden = (
            _activation(layer)(torch.nn.functional.linear(x, decoded, bias).to(up.dtype)) * share
            for x, share in routed
        )
        return [
            q,
            self._rounded(second, self._weight(second)[expert], self._statistics(second.module, hidden)),
        ]

    def _weight(self, target: Target) -> Tensor:
        weight = self._survey.model.get_parameter(target.name).detach()
        return weight.mT if target.is_transposed else weight

    def _statistics(self, module: str, inputs: Iterable[Tensor]) -> Tensor | None:
        """Return the Hessian, or for the search its diagonal."""
        total: Any = None
        for rows in inputs:
            x = rows.float()
            with torch.autocast(x.device.type, enabled=False):
                own = x.T @ x if self._method == "gptq" else x.square().sum(0)
            total = own if total is None else total.add_(own)
        if total is not None and not total.isfinite().all():
            raise ValueError(f"the calibration batches give {module} inputs that hold NaN or infinity")
        return total if total is not None and total.any() else None

    def _rounded(self, target: Target, weight: Tensor, statistics: Tensor | None) -> nf.QuantizedArray:
        options: dict[str, Any] = self._options | (
            {"amax": self._amax[target.name]} if target.name in self._amax else {}
        )
        if statistics is not None and self._method == "gptq":
            return nf.gptq(weight, statistics, self._format, **options)
        options = rounding_options(options)
        # A rotation spreads each error over its run, whatever the inputs are.
        if statistics is not None and not options.get("hadamard"):
            options["importance"] = statistics / statistics.mean() + _DAMPING
        return nf.quantize(weight, self._format, **options)


def rounding_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return those of `gptq`'s options that `quantize` takes."""
    return {name: value for name, value in options.items() if name not in HESSIAN_OPTIONS}


def _real_rows(call: Call, values: Tensor) -> Tensor:
    """Return a row for each token that is not padding."""
    rows, mask = values.reshape(-1, values.shape[-1]), call.mask
    is_by_token = mask is not None and mask.ndim == 2 and mask.numel() == len(rows)
    return rows[mask.reshape(-1).to(rows.device, torch.bool)] if is_by_token else rows  # type: ignore[union-attr]


def _routed(layer: Any, call: Call, expert: int) -> tuple[Tensor, Any]:
    """Return an expert's rows, and their routing weights."""
    if type(layer).__name__ == LLAMA_4:  # It is handed every token, weighted already.
        x = call.arguments[0]
        return _real_rows(call, x.reshape(len(layer.down_proj), -1, x.shape[-1])[expert]).float(), 1
    x, ids, shares = (_real_rows(call, values) for values in call.arguments[:3])
    tokens, slots = (ids == expert).nonzero(as_tuple=True)
    return x[tokens].float(), shares[tokens, slots, None].float()


def _activation(layer: Any) -> Callable[[Tensor], Tensor]:
    if type(layer).__name__ == LLAMA_4:
        return lambda hidden: layer.act_fn(hidden.chunk(2, -1)[0]) * hidden.chunk(2, -1)[1]
    return layer._apply_gate if layer.has_gate else layer.act_fn
