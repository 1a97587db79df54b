"""Telling whether PyTorch has to see a call. Its dispatcher takes longer than a small product does."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)
_state = torch._C


def is_watched(*tensors: Tensor | None) -> bool:
    """Say whether a compiler, autograd, a transform, a mode or a subclass would miss a direct call."""
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return bool(
        _state._len_torch_dispatch_stack()
        or _state._are_functorch_transforms_active()
        or _state._is_tracing()
        or forward_ad._current_level >= 0
    )
