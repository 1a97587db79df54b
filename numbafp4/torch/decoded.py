"""A layer's `weight`, for code that expects one. It is decoded only when its values are used."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from numbafp4.torch import operators
from numbafp4.torch.weights import Weights

FROZEN = "a quantised weight cannot be changed: make a new layer, or load a state dict"
_DESCRIPTIONS = {
    *[
        "shape",
        "size",
        "dim",
        "ndim",
        "numel",
        "nelement",
        "element_size",
        "__len__",
        "dtype",
        "device",
        "layout",
    ],
    *["is_cuda", "is_cpu", "is_meta", "is_floating_point", "is_complex", "is_sparse", "is_nested", "is_leaf"],
    *["requires_grad", "grad", "grad_fn", "__hash__"],
}
_CHANGES = {
    "__setitem__",
    "__set__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__idiv__",
    "__itruediv__",
    "__ipow__",
}


def decode(weights: Weights) -> Tensor:
    stored, _ = weights.forward(is_traced=True)
    return operators.decode_weights(*stored, weights._layout, weights.dtype)


class DecodedWeight(Tensor):
    """Code that only asks for its shape or dtype, as T5's does in every step, costs no decoding."""

    _is_hf_initialized = True  # so transformers does not try to fill it
    _layer: Any

    @staticmethod
    def __new__(cls: type, layer: Any) -> "DecodedWeight":
        weights = layer.weights
        tensor = Tensor._make_wrapper_subclass(cls, weights.shape, dtype=weights.dtype, device=weights.device)
        tensor._layer = layer
        return tensor

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        if name in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name in ("data", "detach"):
            return args[0]
        is_in_place = name in _CHANGES or (name.endswith("_") and not name.endswith("__"))
        target = (args[0] if args else kwargs.get("tensor")) if is_in_place else kwargs.get("out")
        if isinstance(target, cls):
            raise RuntimeError(FROZEN)
        if function is torch.nn.functional.linear and len(args) > 1 and isinstance(args[1], cls):
            return args[1]._layer._multiply(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda weight: decode(weight._layer.weights), (args, kwargs or {}))
        return function(*args, **kwargs)
