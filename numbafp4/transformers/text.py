"""Running a language model on a text file: to calibrate its weights, or to score it beside another."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import numbafp4 as nf
from numbafp4.checkpoints.config import quantisation_of
from numbafp4.progress import progress_bar
from numbafp4.torch.calibration import Calibration
from numbafp4.torch.models import check_finite
from numbafp4.torch.surgery import Survey
from numbafp4.transformers.loading import from_pretrained

# Logits are compared this many rows at a time, since a vocabulary is large.
_ROWS = 128


def windows_of(text: Path, model: Path, most_tokens: int, context: int) -> list[Tensor]:
    """Return the text's first tokens, as batches of one row."""
    try:
        content = text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{text} is not UTF-8 text: save it as that") from None
    tokens = AutoTokenizer.from_pretrained(model)(content, return_tensors="pt", verbose=False).input_ids
    longest = getattr(AutoConfig.from_pretrained(model).get_text_config(), "max_position_embeddings", None)
    windows = [
        row for row in tokens[:, :most_tokens].split(min(context, longest or context), 1) if row.numel() > 1
    ]
    if not windows:
        raise ValueError(f"{text} has fewer than two tokens, or {model} has no tokenizer")
    return windows


def load(model: Path, device: str, **options: Any) -> Any:
    """Load a language model, on numbafp4's kernels if it is quantised."""
    if quantisation_of(AutoConfig.from_pretrained(model).to_dict()):
        return from_pretrained(
            model, auto_class=AutoModelForCausalLM, device_map=device, warm_up=False, **options
        )
    return AutoModelForCausalLM.from_pretrained(model, device_map=device, **options)


def calibrated_weights(
    model: Any, names: Collection[str], format: Any, method: str, recipe: str, batches: list[Tensor]
) -> dict[str, nf.QuantizedArray]:
    """Quantise those of the model's parameters that are among the names."""
    survey = Survey(model)
    for module in {target.module for name, target in survey.targets.items() if name not in names}:
        survey.skip(module, "not wanted")
    for name in survey.targets:
        check_finite(name, model.get_parameter(name))
    arithmetic = {"compute_dtype": torch.bfloat16, "batch_invariant": False}
    work = Calibration(survey, format, method, {"recipe": recipe}, arithmetic)
    work.run(batches, True)
    return {name: work.weights[t.module][t.parameter].quantized for name, t in survey.targets.items()}


class Scores(NamedTuple):
    """Means over the predicted tokens. The divergence is of the second model from the first, in nats."""

    tokens: int
    original_perplexity: float
    perplexity: float
    kl_divergence: float
    same_top_token: float


@torch.no_grad()
def scores(original: Any, other: Any, windows: list[Tensor]) -> Scores:
    totals, count = torch.zeros(4, dtype=torch.float64), sum(window.numel() - 1 for window in windows)
    with progress_bar("Scoring") as progress:
        for window in progress.track(windows):
            logits = [
                each(window.to(each.device), use_cache=False).logits[0, :-1] for each in (original, other)
            ]
            if logits[0].shape != logits[1].shape:
                raise ValueError("the two models have different vocabularies")
            device = logits[0].device
            for *pair, targets in zip(
                *(rows.split(_ROWS) for rows in (*logits, window[0, 1:, None])), strict=True
            ):
                p, q = (rows.to(device, torch.float32).log_softmax(-1) for rows in pair)
                losses = [-rows.gather(1, targets.to(device)).sum() for rows in (p, q)]
                divergence = torch.where(p > -math.inf, p.exp() * (p - q), 0).sum()
                totals += torch.stack([*losses, divergence, (p.argmax(1) == q.argmax(1)).sum()]).cpu()
    means = totals / count
    return Scores(count, *means[:2].exp().tolist(), *means[2:].tolist())
