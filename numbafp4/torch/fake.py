"""Rounding inside a model that trains: with PyTorch's random bits, and a straight-through gradient."""

from typing import Any

import torch
from torch import Tensor, distributed

import numbafp4 as nf
from numbafp4.arithmetic.elements import RANDOM_BITS

# Each call starts at one of this many places in its rank's stream, so two calls almost never overlap.
_PLACES = 1 << 56


def rank() -> int:
    """This is the seed of the stream, since ranks often share PyTorch's."""
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0


def draw_place(like: Tensor) -> Tensor:
    """It stays on the device, so that a CUDA graph draws another at each replay."""
    return torch.randint(_PLACES, (), device=like.device)


def readable(x: Tensor) -> Tensor:
    """NumPy's view of a tensor fixes its storage's size, and FSDP frees weights by resizing theirs."""
    return x.detach().clone() if x.is_cpu else x.detach()


def rounded(x: Tensor, format: Any, **options: Any) -> Tensor:
    """Do `numbafp4.fake_quantize`. Unless told otherwise, random bits follow PyTorch's seed and the rank."""
    is_stochastic = RANDOM_BITS.get(options.get("rounding", "nearest"))
    if is_stochastic and options.get("seed") is None and options.get("random_bits") is None:
        options |= {"seed": rank(), "_skip": draw_place(x)}
    return nf.fake_quantize(readable(x), format, **options)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, format: Any, options: dict[str, Any]) -> Tensor:
        return rounded(x, format, **options)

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
