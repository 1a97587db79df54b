"""Quantising a whole model in place."""

import dataclasses
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

import numbafp4 as nf
from numbafp4.blocking import Blocking
from numbafp4.ops.placement import check_compute
from numbafp4.torch.calibration import METHODS, Calibration, rounding_options
from numbafp4.torch.experts import Experts
from numbafp4.torch.modules import Layer
from numbafp4.torch.surgery import Survey, Target
from numbafp4.torch.weights import Weights


@dataclass(frozen=True, repr=False)
class Report:
    """What `quantize_model` did. `skipped` has the reason for each module that keeps a matrix of floats."""

    format: str
    quantized: list[str]
    skipped: dict[str, str]
    bytes_before: int
    bytes_after: int
    uncalibrated: tuple[str, ...] = ()  # the modules that no calibration batch reached

    def __repr__(self) -> str:
        sizes = f"from {decimal(self.bytes_before)} to {decimal(self.bytes_after)}"
        lines, reasons = (
            [f"quantised {len(self.quantized)} modules to {self.format}, {sizes}"],
            defaultdict(list),
        )
        for name, reason in self.skipped.items():
            reasons[reason].append(name)
        for reason, (first, *others) in reasons.items():
            lines.append(f"skipped {first}{f' and {len(others)} more' * bool(others)}: {reason}")
        if self.uncalibrated:
            lines.append(f"no batch reached {len(self.uncalibrated)} modules, such as {self.uncalibrated[0]}")
        return "\n".join(lines)


class Quantization:
    """A format with its options, checked before any layer changes."""

    def __init__(self, format: Any, ignore: Iterable[str], options: dict[str, Any]) -> None:
        if "axis" in options:
            raise TypeError("a model's weights are blocked along their inputs, so axis cannot be given")
        self.ignore, self.options = [ignore] if isinstance(ignore, str) else list(ignore), options
        self._trial = nf.quantize(np.ones((1, 256), np.float32), format, **options)._blocking
        self.format = self._trial.format

    def blocking(self, target: Target) -> Blocking:
        return dataclasses.replace(self._trial, shape=target.shape)

    def narrow(self, survey: Survey) -> None:
        """Leave in the survey the targets that are to be quantised."""
        survey.leave(self.ignore)
        for target in list(survey.targets.values()):
            try:
                self.blocking(target)
            except ValueError as error:
                survey.skip(target.module, str(error))

    def apply(self, target: Target, weight: Tensor) -> Weights:
        return Weights._quantizing(weight.mT if target.is_transposed else weight, self.format, self.options)


def check_finite(name: str, weight: Tensor) -> None:
    if not weight.is_meta and not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity, and would decode to NaN")


def quantize_model(
    model: torch.nn.Module,
    format: Any,
    *,
    ignore: Iterable[str] = (),
    method: str = "nearest",
    calibration: Iterable[Any] | None = None,
    progress: bool = True,
    compute_dtype: Any = torch.bfloat16,
    batch_invariant: bool = False,
    **options: Any,
) -> Report:
    """Quantise a model's Linear layers, and transformers' Conv1D layers and experts, in place.

    Embeddings, routers and tied weights stay as they are. On bad input nothing is changed.

    Args:
        model: On any device. Each weight is quantised where it is.
        format: A block format, such as `"nvfp4"`.
        ignore: Patterns of modules to leave, such as `"lm_head"` or `"layers.*.self_attn"`. Each matches any
            run of a name's parts.
        method: `"nearest"`; `"search"`, which chooses the scales that give the least error; or `"gptq"`,
            which then chooses the codes too.
        calibration: Batches for the model: each a tensor, a tuple of arguments or a dict of them. The search
            is much better with them, and GPTQ needs them. One layer's inputs for all are held at a time.
        progress: Whether to show a progress bar for those two methods.
        compute_dtype, batch_invariant: As for `numbafp4.linear`.
        options: Those of `numbafp4.quantize`, or for `"gptq"` those of `numbafp4.gptq`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    batches = _checked_batches(method, calibration, format, options)
    rounding = rounding_options(options) if method == "gptq" else dict(options)
    quantization, survey, before = Quantization(format, ignore, rounding), Survey(model), _bytes_of(model)
    check_compute(compute_dtype, batch_invariant)
    quantization.narrow(survey)
    if survey.of(""):
        raise TypeError(
            "a lone layer cannot be replaced in place: use Linear.from_linear, or wrap it in Sequential"
        )
    for name in survey.targets:
        check_finite(name, model.get_parameter(name))
    arithmetic = {"compute_dtype": compute_dtype, "batch_invariant": batch_invariant}
    calibrated, unreached = dict[str, dict[str, Weights]](), []
    if method != "nearest":
        if any(model.get_parameter(name).is_meta for name in survey.targets):
            raise ValueError(f"method={method!r} needs the weights' values, and some are on the meta device")
        work = Calibration(survey, quantization.format, method, options, arithmetic)
        unreached, calibrated = work.run(batches, progress), work.weights
    if "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        from numbafp4.transformers.quantizer import attach

        attach(model)
    modules = list(dict.fromkeys(target.module for target in survey.targets.values()))
    for module in modules:
        weights = calibrated.pop(module, None) or {
            t.parameter: quantization.apply(t, model.get_parameter(t.name)) for t in survey.of(module)
        }
        survey.replace(module, weights, arithmetic)
    skipped = {name: survey.skipped[name] for name, _ in model.named_modules() if name in survey.skipped}
    sizes = before, _bytes_of(model)
    return Report(quantization.format.name, modules, skipped, *sizes, tuple(unreached if batches else ()))


def _checked_batches(method: Any, calibration: Any, format: Any, options: dict[str, Any]) -> list[Any]:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
    if method == "gptq":
        nf.gptq(np.ones((1, 256)), np.eye(256), format, **options)  # so that a bad option raises now
    if method == "search" and (options.get("recipe", method) != method or "importance" in options):
        raise ValueError("method='search' sets the recipe and the importance itself")
    if calibration is None:
        if method == "gptq":
            raise ValueError("method='gptq' needs calibration: some batches of the model's inputs")
        return []
    if method == "nearest":
        raise ValueError("calibration is for method='search' or 'gptq', but method is 'nearest'")
    batches = [calibration] if isinstance(calibration, Tensor | Mapping | str) else list(calibration)
    if not batches or any(isinstance(batch, str) for batch in batches):
        raise ValueError(
            "calibration must hold one batch or more of the model's inputs, such as tokens, not text"
        )
    return batches


def _bytes_of(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def warm_up(model: torch.nn.Module, *, progress: bool = True) -> None:
    """Compile all that a model's quantised layers can need, on all cores, so that no later input stalls."""
    groups: dict[tuple, dict[tuple, list]] = defaultdict(dict)
    activations = set()
    for layer in (module for module in model.modules() if isinstance(module, Layer)):
        held = [child for child in layer.children() if isinstance(child, Weights)]
        if not any(weights.device.type == "meta" for weights in held):
            key = held[0].device, held[0].dtype, layer.compute_dtype, layer.batch_invariant
            layouts = tuple(weights._layout for weights in held)
            groups[key][layouts] = [weights.forward()[1].weights for weights in held]  # type: ignore[union-attr]
            activations |= (
                {layer.activation}
                if isinstance(layer, Experts) and isinstance(layer.activation, str)
                else set()
            )
    for (device, dtype, compute_dtype, batch_invariant), layers in groups.items():
        nf.warm_up(
            *[weights for layer in layers.values() for weights in layer],
            like=dtype,
            activation=None if len(activations) > 1 else min(activations, default="swiglu"),
            compute_dtype=compute_dtype,
            batch_invariant=batch_invariant,
            device=device,
            progress=progress,
        )
