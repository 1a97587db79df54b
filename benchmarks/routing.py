"""The layers that the product benchmarks use, and how their tokens are routed."""

from typing import NamedTuple

import numpy as np

TOKENS = (1, 8, 64, 256, 1024, 4096, 16384)
ROUTINGS = ("uniform", "skewed")


class Layer(NamedTuple):
    experts: int
    n: int
    k: int
    top_k: int


MODELS = {
    "gpt-oss": [Layer(experts, n, 2880, 4) for experts in (32, 128) for n in (5760, 2880)],
    "qwen3": [Layer(128, 1536, 2048, 8), Layer(128, 2048, 768, 8)],
    "mixtral": [Layer(8, 28672, 4096, 2), Layer(8, 4096, 14336, 2)],
    "deepseek-v3": [Layer(256, 4096, 7168, 8), Layer(256, 7168, 2048, 8)],
    "llama4-scout": [Layer(16, 16384, 5120, 1), Layer(16, 5120, 8192, 1)],
    "olmoe": [Layer(64, 2048, 2048, 8), Layer(64, 2048, 1024, 8)],
    "qwen3-next": [Layer(512, 1024, 2048, 10), Layer(512, 2048, 512, 10)],
    "tiny-experts": [Layer(1024, 512, 1024, 8), Layer(1024, 1024, 256, 8)],
}
# The N and K of dense layers.
PROJECTIONS = {
    "llama3-8b": [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)],
    "qwen2.5-7b": [(3584, 3584), (512, 3584), (18944, 3584), (3584, 18944)],
    "small": [(1024, 1024), (2048, 2048)],
}


def expert_ids(layer: Layer, tokens: int, routing: str = "uniform") -> np.ndarray:
    """Under skewed routing an expert's popularity is 1 / its rank, and ranks are in no order."""
    rng = np.random.default_rng(0)
    draws = rng.random((tokens, layer.experts))
    if routing == "skewed":
        draws = -np.log(draws) * (1 + rng.permutation(layer.experts))
    return draws.argsort(1)[:, : layer.top_k]


def expert_counts(layer: Layer, tokens: int, routing: str = "uniform") -> np.ndarray:
    return np.bincount(expert_ids(layer, tokens, routing).ravel(), minlength=layer.experts)
