"""Telling whether PyTorch has to see a call. Its dispatcher takes longer than a small product does."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

PLAIN = (Tensor, torch.nn.Parameter)
_state = torch._C


def is_watched(*tensors: Any) -> bool:
    """Say whether a compiler, autograd, a transform, a mode or a subclass would miss a direct call."""
    if torch.compiler.is_compiling():
        return True
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return bool(
        _state._len_torch_dispatch_stack()
        or _state._are_functorch_transforms_active()
        or _state._is_tracing()
    )


def needs_only_a_gradient(x: Any, *others: Any) -> bool:
    """Say whether nothing would miss a direct call but autograd, for `x` alone."""
    return not is_watched(*others) and type(x) in PLAIN and forward_ad._current_level < 0


def _refuse_tangents(tensors: tuple) -> None:
    """An operator would pass on zeros for them."""
    if any(isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise NotImplementedError("numbafp4's operators have no forward-mode derivative")
