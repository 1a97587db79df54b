"""Quantised weights as a module."""

import json
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.blocking import Blocking, check_block
from numbafp4.checkpoints.own import PARTS
from numbafp4.formats import block_format
from numbafp4.ops.weights import Projection, can_read_back, read_back
from numbafp4.runtime.context import to_host
from numbafp4.torch import loans
from numbafp4.torch.layouts import Stored, as_weights, blocking_of, empty_parts, layout_of, layout_tensor
from numbafp4.torch.tracing import PLAIN

# The kinds of device that multiply from a prepared buffer. The CPU reads the parts as they are.
_PREPARED_ON = ("cuda",)
_PREPARED, _META = "prepared", torch.device("meta")


class _Bytes(torch.nn.Parameter):
    """A parameter, so that tools count and offload it, but one that cannot be trained."""

    def requires_grad_(self, requires_grad: bool = True) -> "_Bytes":
        return self


class Ready(NamedTuple):
    """Checked weights for the library's own functions."""

    weights: nf.QuantizedArray | nf.PreparedWeights
    device: torch.device
    pinned_to: str | None  # a CPU tensor's product stays on the CPU, however large
    addresses: list[int]
    layout: memoryview | None
    watcher: Any
    last: list[tuple]  # the key of a Linear layer's latest call, and any shortcut for it


class Weights(torch.nn.Module):
    """Quantised weights, `[N, K]` or `[E, N, K]`, as the operators take them.

    They are held once: prepared on a GPU, and elsewhere as the parts of a QuantizedArray. `state_dict` and
    pickles always hold those parts. A change of the module's dtype changes only `dtype`, which is what they
    decode to.

    Args:
        q: The weights, blocked along K. They are copied.
        device: Where to hold them. None is where `q` is.
    """

    dtype = torch.float32
    _is_hf_initialized = True  # so transformers does not try to fill it

    def __init__(self, q: nf.QuantizedArray, *, device: Any = None) -> None:
        super().__init__()
        if not isinstance(q, nf.QuantizedArray):
            raise TypeError(f"q must be a QuantizedArray, not {type(q).__name__}")
        Projection(q, "q")
        self._layout = layout_of(q._blocking)
        self._hold(_copied_parts(q), torch.device(q.device if device is None else device))

    @classmethod
    def _placeholder(cls, blocking: Blocking, dtype: torch.dtype) -> "Weights":
        """Return weights on the meta device, whose parts a loader may then assign."""
        weights = cls.__new__(cls)
        torch.nn.Module.__init__(weights)
        weights._layout, weights.dtype = layout_of(blocking), dtype
        weights._hold(empty_parts(blocking, _META), _META)
        return weights

    @classmethod
    def _quantizing(cls, weight: Tensor, format: Any, options: dict[str, Any]) -> "Weights":
        """Quantise a tensor where it is. One on the meta device gives a placeholder."""
        if weight.is_meta:
            record = block_format(format)
            block, hadamard = check_block(options.get("block"), record), options.get("hadamard", False)
            return cls._placeholder(Blocking(record, tuple(weight.shape), block, hadamard), weight.dtype)
        # Cloning decodes a weight that is already quantised.
        weights = cls(nf.quantize(weight.clone() if type(weight) not in PLAIN else weight, format, **options))
        weights.dtype = weight.dtype
        return weights

    def _hold(self, parts: list[Tensor], device: torch.device) -> None:
        if device.type in _PREPARED_ON and can_read_back(self._blocking):
            tensors = {_PREPARED: loans.prepared(Stored(*parts), self._layout, device)}
        else:
            tensors = {name: part.detach().to(device) for name, part in zip(PARTS, parts, strict=False)}
        self._parameters.clear()
        self._buffers.clear()
        # Floats are buffers, or else a model could take their dtype for its own.
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                self.register_buffer(name, tensor)
            else:
                self.register_parameter(name, _Bytes(tensor, requires_grad=False))
        self.register_buffer("layout", layout_tensor(self._layout, device))
        self._ready: list[Ready] = []
        self.shape = torch.Size(self._blocking.shape)

    @property
    def _blocking(self) -> Blocking:
        return blocking_of(self._layout)

    @property
    def device(self) -> torch.device:
        return self._stored().data.device

    @property
    def quantized(self) -> nf.QuantizedArray:
        """This is a copy on the host."""
        parts = [part.to("cpu", copy=True) for part in self._parts()]
        return as_weights(Stored(*parts), self._layout)  # type: ignore[return-value]

    def _stored(self) -> Stored:
        held, buffers = self._parameters, self._buffers
        if _PREPARED in held:
            return Stored(held[_PREPARED])
        return Stored(
            held["data"],
            held["scales"] if "scales" in held else buffers["scales"],
            buffers.get("global_scale"),
        )

    def _parts(self) -> list[Tensor]:
        """Return those of the QuantizedArray, where the weights are."""
        stored = self._stored()
        if stored.scales is not None:
            return [part.detach() for part in stored if part is not None]
        if stored.data.is_meta:
            return empty_parts(self._blocking, _META)
        loans.settle(stored.data)
        buffer = stored.data.detach()
        if buffer.device.type not in _PREPARED_ON:  # a tool has moved the bare parameter
            buffer = buffer.cuda()
        q = read_back(as_weights(Stored(buffer), self._layout))  # type: ignore[arg-type]
        return [part.array for part in q._operands("q")]

    def forward(self, is_traced: bool = False) -> tuple[Stored, Ready | None]:
        """Return what a product reads. It is a call, so that accelerate's hooks can fetch the weights."""
        stored = self._stored()
        if is_traced or stored.data.is_meta:
            return stored, None
        if loans.OPEN:
            loans.settle(stored.data)
        addresses = [part.data_ptr() for part in stored if part is not None]
        if not self._ready or (ready := self._ready[0]).addresses != addresses:
            return self._checked(stored, addresses)
        if ready.layout is not None and ready.layout != self._layout.encode():
            raise ValueError(
                f"weights of {bytes(ready.layout).decode()} were loaded into a module of {self._layout}"
            )
        # Parts that are seen twice on a GPU were moved there to stay, and not just for one call.
        is_unprepared = stored.scales is not None and ready.device.type in _PREPARED_ON
        if is_unprepared and can_read_back(self._blocking) and not _is_capturing():
            self._settle()
            return self.forward()
        return stored, ready

    def _checked(self, stored: Stored, addresses: list[int]) -> tuple[Stored, Ready | None]:
        device, kept = stored.data.device, self._ready
        if stored.scales is None and device.type not in _PREPARED_ON:
            self._settle()
            return self.forward()
        own = [None if part is None else part.detach() for part in stored]
        if device.type == "cpu" and stored.scales is not None:
            own = [None if part is None else part.numpy() for part in own]
        layout = self.layout.numpy().data if self.layout.is_cpu else None
        # The cache must not keep alive the memory of a parameter that has been offloaded.
        watcher = weakref.ref(stored.data, lambda _: kept.clear())
        weights = as_weights(Stored(*own), self._layout)
        pinned_to = "cpu" if device.type == "cpu" else None
        kept[:] = [Ready(weights, device, pinned_to, addresses, layout, watcher, [(None, None)])]
        return stored, kept[0]

    def _settle(self) -> None:
        """Take the usual form for the device, after a loader has assigned the tensors itself."""
        likes = empty_parts(self._blocking, _META)
        self._hold(
            [part.to(like.dtype) for part, like in zip(self._parts(), likes, strict=True)], self.device
        )

    def extra_repr(self) -> str:
        return f"{self._blocking.format.name}, shape={tuple(self.shape)}"

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> "Weights":
        probe = function(torch.empty(1, dtype=self.dtype, device=self.device))
        self.dtype = probe.dtype if probe.is_floating_point() else self.dtype
        if probe.device != self.device:
            is_empty = _META in (self.device, probe.device)
            self._hold(empty_parts(self._blocking, probe.device) if is_empty else self._parts(), probe.device)
        elif probe.is_cpu and probe.is_shared():
            super()._apply(function)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        buffer, scales, _ = self._stored()
        if scales is not None:
            super()._save_to_state_dict(destination, prefix, keep_vars)
            return
        parts = loans.lend(buffer, self._layout) if buffer.device.type in _PREPARED_ON else self._parts()
        destination.update({prefix + name: part for name, part in zip(PARTS, parts, strict=False)})
        destination[prefix + "layout"] = layout_tensor(self._layout, buffer.device)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], _: bool, *reports: list[str]
    ) -> None:
        missing, unexpected, errors = reports
        names = [prefix + name for name in (*PARTS[: len(self._blocking.parts)], "layout")]
        unexpected += [name for name in state if name.startswith(prefix) and name not in names]
        if absent := [name for name in names if name not in state]:
            missing += absent
            return
        *parts, layout = (state[name].detach() for name in names)
        text = self._layout if layout.is_meta else bytes(layout.tolist()).decode()
        if json.loads(text) != json.loads(self._layout):
            errors.append(f"{prefix}layout is {text}, but the module has {self._layout}")
            return
        for name, part, like in zip(names, parts, empty_parts(self._blocking, _META), strict=False):
            if (part.shape, part.dtype) != (like.shape, like.dtype):
                errors.append(
                    f"{name} is {part.dtype} {tuple(part.shape)}, not {like.dtype} {tuple(like.shape)}"
                )
                return
        if metadata.get("assign_to_params_buffers"):
            # A GPU's weights are lent from the host, and their layout says where they came from.
            self._hold(parts, layout.device if parts[0].is_cpu and layout.is_cuda else parts[0].device)
        else:
            self._load(parts)

    def _load(self, parts: list[Tensor]) -> None:
        stored = self._stored()
        if stored.data.is_meta:
            warnings.warn(
                "loading into weights on the meta device does nothing: pass assign=True", stacklevel=2
            )
        elif stored.scales is None:
            loans.cancel(stored.data)
            loans.refill(stored.data, Stored(*parts), self._layout)
        else:
            for own, part in zip(self._parts(), parts, strict=True):
                own.copy_(part)

    def __getstate__(self) -> dict[str, Any]:
        """The prepared layout may change between releases, so an empty tensor stands for its device."""
        held = {"_host": None if self.device == _META else self.quantized}
        held["_prepared"] = torch.empty(0, dtype=torch.uint8, device=self.device)
        return super().__getstate__() | held | {"_parameters": {}, "_buffers": {}, "_ready": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        q, device = state.pop("_host"), state.pop("_prepared").device
        super().__setstate__(state)
        self._hold(empty_parts(self._blocking, _META) if q is None else _copied_parts(q), device)


def _copied_parts(q: nf.QuantizedArray) -> list[Tensor]:
    return [
        part.array.detach().clone(memory_format=torch.contiguous_format)
        if isinstance(part.array, Tensor)
        else torch.from_numpy(to_host(part).copy())
        for part in q._operands("q")
    ]


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
