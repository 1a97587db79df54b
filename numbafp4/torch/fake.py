"""Rounding inside a model that trains: with PyTorch's random bits, and a straight-through gradient."""

from typing import Any

import torch
from torch import Tensor, distributed

import numbafp4 as nf
from numbafp4.arithmetic.elements import RANDOM_BITS

_GOLDEN_RATIO = 0x9E37  # in 16 bits


def quantize(x: Tensor, format: Any, **options: Any) -> nf.QuantizedArray:
    """Do `numbafp4.quantize`. Unless told otherwise, random bits follow PyTorch's seed and the rank."""
    width = RANDOM_BITS.get(options.get("rounding", "nearest"))
    if width and options.get("seed") is None and options.get("random_bits") is None:
        rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
        if _is_recorded(x):
            options["random_bits"] = _random_bits(x.movedim(options.get("axis", -1), -1), width, rank)
        else:
            options["seed"] = int(torch.randint(1 << 62, (), device="cpu")) + rank
    # NumPy's view of a tensor fixes its storage's size for good, and FSDP frees weights by resizing theirs.
    return nf.quantize(x.detach().clone() if x.is_cpu else x.detach(), format, **options)


def _is_recorded(x: Tensor) -> bool:
    """A graph would keep a seed, and repeat its bits at every replay."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _random_bits(like: Tensor, width: int, rank: int) -> Tensor:
    """Ranks often share a seed. An odd factor shuffles the numbers, so they stay uniform."""
    numbers = torch.randint(1 << width, like.shape, dtype=torch.int32, device=like.device)
    shuffled = numbers * ((2 * rank * _GOLDEN_RATIO + 1) % (1 << 15)) & ((1 << width) - 1)
    return shuffled.to(torch.uint16 if width == 16 else torch.uint8)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, format: Any, options: dict[str, Any]) -> Tensor:
        return nf.dequantize(quantize(x, format, **options), dtype=x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


def fake_quantize(x: Tensor, format: Any, **options: Any) -> Tensor:
    """Do `numbafp4.fake_quantize`, with the gradient of the identity, even where values clip.

    Stochastic rounding with no `seed` or `random_bits` follows `torch.manual_seed`.
    """
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a tensor of floats, not {getattr(x, 'dtype', type(x).__name__)}")
    return _StraightThrough.apply(x, format, options)
