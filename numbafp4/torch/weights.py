"""Prepared weights as a module."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.checkpoints.own import describe
from numbafp4.runtime.context import to_host

_PARTS = ("data", "scales", "global_scale")


class Weights(torch.nn.Module):
    """Quantised weights, `[N, K]` or `[E, N, K]`, as the operators take them.

    They are prepared again whenever the module moves to another device, and a change of its dtype leaves them
    alone. A copy of the QuantizedArray stays on the host, and is what `state_dict` and pickles hold.

    Args:
        q: The weights, blocked along K.
        device: Where to prepare them. None is where `q` is.
    """

    def __init__(self, q: nf.QuantizedArray, *, device: Any = None) -> None:
        super().__init__()
        if not isinstance(q, nf.QuantizedArray):
            raise TypeError(f"q must be a QuantizedArray, not {type(q).__name__}")
        self._hold(q, torch.device(q.device if device is None else device))

    def _hold(self, q: nf.QuantizedArray, device: torch.device) -> None:
        parts = [torch.from_numpy(to_host(part).copy()) for part in q._operands("q")]
        host = q._with(parts, q.shape)
        self._ready = nf.prepare(host, device=device)
        self._prepared = torch.as_tensor(self._ready._buffer.array, device=device)
        # A CPU tensor's product stays on the CPU, however large.
        self._device, self._pinned_to = self._prepared.device, None if self._prepared.is_cuda else "cpu"
        self._host, self._layout = host, json.dumps(describe(host))

    @property
    def quantized(self) -> nf.QuantizedArray:
        """This is the copy on the host."""
        return self._host

    def extra_repr(self) -> str:
        return f"{self._host.format.name}, shape={self._host.shape}"

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> "Weights":
        device = function(self._prepared.new_empty(0)).device
        if device != self._prepared.device:
            self._hold(self._host, device)
        return self

    def _state(self) -> dict[str, Tensor]:
        parts = {name: part for name in _PARTS if (part := getattr(self._host, name)) is not None}
        return parts | {"layout": torch.tensor(list(self._layout.encode()), dtype=torch.uint8)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: part for name, part in self._state().items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, _: Any, __: bool, *reports: list[str]
    ) -> None:
        (missing, unexpected, errors), names = reports, [prefix + name for name in self._state()]
        unexpected += [name for name in state if name.startswith(prefix) and name not in names]
        if absent := [name for name in names if name not in state]:
            missing += absent
            return
        *parts, layout = (state[name] for name in names)
        if json.loads(bytes(layout.tolist())) != json.loads(self._layout):
            errors.append(
                f"{prefix}layout is {bytes(layout.tolist()).decode()}, but the module has {self._layout}"
            )
            return
        self._hold(self._host._with(parts, self._host.shape), self._prepared.device)

    def __getstate__(self) -> dict[str, Any]:
        """The prepared layout may change between releases, so an empty tensor stands for its device."""
        return super().__getstate__() | {"_prepared": self._prepared.new_empty(0), "_ready": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._host, self._prepared.device)
