"""Inputs and expected results for the GPU product benchmarks."""

import math
from collections.abc import Callable
from typing import Any

import torch

import numbafp4 as nf
from benchmarks.routing import Layer, expert_counts

Call = Callable[[], torch.Tensor]

# Well past the 50 MB of an H100's L2.
_ROTATED_BYTES = 140e6
_E4M3 = torch.float8_e4m3fn
_PEERS = ("Humming", "triton_kernels", "_grouped_mm", "cuBLAS", "_scaled_mm")


def random_weights(layer: Layer, format: str = "mxfp4") -> nf.QuantizedArray:
    """`"mxfp4"` and `"nvfp4"` have random codes, and `"fp8"` has a scale for each row."""
    experts, n, k, _ = layer
    if format == "fp8":
        values = torch.randn(experts, n, k, dtype=torch.bfloat16, device="cuda")
        return nf.quantize(values.mul_(0.02), format, block="row")

    def random_bytes(low: int, high: int, length: int) -> torch.Tensor:
        return torch.randint(low, high, (experts, n, length), dtype=torch.uint8, device="cuda")

    data = random_bytes(0, 256, k // 2)
    if format == "mxfp4":
        return nf.QuantizedArray(format, data, random_bytes(118, 124, k // 32))
    global_scale = 1e-4 * (1 + torch.rand(experts, device="cuda"))
    return nf.QuantizedArray(format, data, random_bytes(0x50, 0x7F, k // 16), global_scale)


def decoded(q: nf.QuantizedArray) -> torch.Tensor:
    """Return one matrix in float32, decoded by PyTorch alone."""
    if q.format.name == "fp8":
        values, scales = q.data.view(_E4M3).float(), q.scales
    else:
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda")
        codes = torch.stack([q.data & 0xF, q.data >> 4], dim=-1).flatten(-2).int()
        values, is_mx = torch.cat([magnitudes, -magnitudes])[codes], q.global_scale is None
        scales = torch.exp2(q.scales - 127.0) if is_mx else q.scales.view(_E4M3).float() * q.global_scale
    blocks = values.view(scales.shape[0], -1, scales.shape[1], values.shape[1] // scales.shape[1])
    return (blocks * scales[:, None, :, None]).view_as(values)


def offsets_of(counts: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def copies_needed(layer: Layer, busy_experts: int, bits: float = 4.25) -> int:
    """Copies of the weights that a rotation needs, so that no call finds its own in L2."""
    return max(2, math.ceil(2 * _ROTATED_BYTES / (busy_experts * layer.n * layer.k * bits / 8)))


def check(name: str, result: torch.Tensor, expected: torch.Tensor, tolerance: float = 2**-6) -> None:
    """Check every element, by default to a few roundings of bfloat16.

    A peer's wrong result is reported, and the peer is still timed.
    """
    error = (result.reshape(expected.shape) - expected).abs_()
    if not (error <= tolerance * (expected.abs() + expected.std())).all():
        message = f"{name} gave a wrong result: the largest error is {error.max().item()}"
        if name not in _PEERS:
            raise AssertionError(message)
        print(message)


class Case:
    def __init__(
        self, layer: Layer, tokens: int, routing: str, q: nf.QuantizedArray, in_fp8: bool = False
    ) -> None:
        """`in_fp8` makes `x` a QuantizedArray, with a scale for each row."""
        counts = expert_counts(layer, tokens, routing).tolist()
        self.counts = torch.tensor(counts, device="cuda")
        self.busy_experts = sum(map(bool, counts))
        values = torch.randn(sum(counts), layer.k, device="cuda", dtype=torch.bfloat16)
        self.x: Any = nf.quantize(values, "fp8", block="row") if in_fp8 else values
        self.out = torch.empty(sum(counts), layer.n, dtype=torch.bfloat16, device="cuda")
        self.expected, first = torch.empty_like(self.out, dtype=torch.float32), 0
        for expert in (expert for expert, count in enumerate(counts) if count):
            rows = slice(first, first := first + counts[expert])
            x = (
                self.x.data[rows].view(_E4M3).float() * self.x.scales[rows]
                if in_fp8
                else values[rows].float()
            )
            self.expected[rows] = x @ decoded(q[expert]).T

    def check(self, name: str, call: Call) -> None:
        """Humming's partial sums are bfloat16, as are those of W4A8."""
        self.out.fill_(torch.nan)
        is_coarse = name == "Humming" or isinstance(self.x, nf.QuantizedArray)
        check(name, call(), self.expected, 2**-4 if is_coarse else 2**-6)
