"""Inputs and expected results for the GPU product benchmarks."""

import math

import torch

from benchmarks.gemm_peers import Call, decoded
from benchmarks.routing import Layer, expert_counts

# Well past the 50 MB of an H100's L2.
_ROTATED_BYTES = 140e6


def random_weights(layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    options = {"dtype": torch.uint8, "device": "cuda"}
    data = torch.randint(0, 256, (layer.experts, layer.n, layer.k // 2), **options)
    return data, torch.randint(118, 124, (layer.experts, layer.n, layer.k // 32), **options)


def copies_needed(layer: Layer, busy_experts: int, bits: float = 4.25) -> int:
    """Copies of the weights that a rotation needs, so that no call finds its own in L2."""
    return max(2, math.ceil(2 * _ROTATED_BYTES / (busy_experts * layer.n * layer.k * bits / 8)))


class Case:
    def __init__(
        self, layer: Layer, tokens: int, routing: str, data: torch.Tensor, scales: torch.Tensor
    ) -> None:
        counts = expert_counts(layer, tokens, routing).tolist()
        self.counts = torch.tensor(counts, device="cuda")
        self.busy_experts = sum(map(bool, counts))
        self.x = torch.randn(sum(counts), layer.k, device="cuda").bfloat16()
        self.out = torch.empty(sum(counts), layer.n, dtype=torch.bfloat16, device="cuda")
        groups = zip(self.x.split(counts), data, scales, strict=True)
        self.expected = torch.cat([rows.float() @ decoded(d, s).T for rows, d, s in groups if len(rows)])

    def check(self, name: str, call: Call) -> None:
        """Every element, to a few roundings of bfloat16."""
        self.out.fill_(torch.nan)
        error = (call().reshape(self.expected.shape) - self.expected).abs_()
        if not (error <= 2**-6 * (self.expected.abs() + self.expected.std())).all():
            raise AssertionError(f"{name} gave a wrong result: the largest error is {error.max().item()}")
