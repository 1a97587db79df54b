"""Which of a model's tensors to quantise, and which of those share a global scale. Only names can tell."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Any

from numbafp4.checkpoints.container import FLOATS, Tensor

# Matched with each part of a module's name.
_KEPT = {
    "an embedding": r".*(embed|emb$|_emb_|relative_attention_bias|pos_bias).*|wte|wpe|shared",
    "a norm": r".*norm.*|ln(_.*|\d*)",
    "a router": r".*router.*|gate|shared_expert_gate",
    "the head": r".*(lm_head|classifier).*|head|score|output_projection|predictions|qa_outputs",
}
# Heads that are tied to the embedding, and so have no tensor of their own.
TIED_HEADS = ("lm_head", r"re:.*\.lm_head$", "proj_out", "cls.predictions.decoder", "vocab_projector")
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
# Their projections are Conv1D, stored transposed, which compressed-tensors does not quantise.
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


def is_matrix(tensor: Tensor) -> bool:
    return tensor.name.endswith(".weight") and len(tensor.shape) == 2 and tensor.dtype in FLOATS


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def check_model(config: dict[str, Any]) -> None:
    if config.get("model_type") in _TRANSPOSED_MODELS:
        raise ValueError(
            f"{config['model_type']} models have Conv1D layers, and only Linear ones can be quantised"
        )


def reason_to_keep(tensor: Tensor, block: int, ignore: Sequence[str]) -> str | None:
    """None for a matrix that is to be quantised."""
    if not is_matrix(tensor):
        return "not a Linear layer's weight"
    module = module_of(tensor.name)
    if any(is_ignored(module, pattern) for pattern in ignore):
        return "ignored"
    for kind, pattern in _KEPT.items():
        if any(re.fullmatch(pattern, part, re.IGNORECASE) for part in module.split(".")):
            return kind
    return (
        f"its rows are not whole blocks of {block}" if tensor.shape[1] % block or not tensor.nbytes else None
    )


def is_ignored(module: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(f".{module}.", f"*.{own}.*") for own in (pattern, module_of(pattern)))


def fused_group(name: str) -> tuple[str, str]:
    """The same for projections that servers join into one matrix."""
    parent, _, last = module_of(name).rpartition(".")
    return parent, next((group[0] for group in _FUSED if last in group), last)
