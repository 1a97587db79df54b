"""The products as PyTorch operators, which `torch.compile(fullgraph=True)` and CUDA graphs can hold.

They are for inference: asking for a gradient through one raises.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.blocking import Blocking, check_block
from numbafp4.calls.plan import prepared_size
from numbafp4.checkpoints.own import describe
from numbafp4.formats import block_format
from numbafp4.runtime.context import to_host

__all__ = ["Linear", "Weights", "grouped_gemm", "linear", "moe"]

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
        self._prepared = torch.as_tensor(nf.prepare(host, device=device)._buffer.array, device=device)
        self._host, self._layout = host, json.dumps(describe(host))

    @property
    def quantized(self) -> nf.QuantizedArray:
        """On the host."""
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
        return super().__getstate__() | {"_prepared": self._prepared.new_empty(0)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._host, self._prepared.device)


class Linear(torch.nn.Module):
    """An `nn.Linear` with quantised weights. `Linear.from_linear(layer, "nvfp4")` converts one."""

    def __init__(self, weight: nf.QuantizedArray, bias: Tensor | None = None, *, device: Any = None) -> None:
        super().__init__()
        self.weights = Weights(weight, device=device)
        if weight.ndim != 2 or (bias is not None and tuple(bias.shape) != weight.shape[:1]):
            raise ValueError(f"weight has shape {weight.shape}, but it must be [N, K], with any bias [N]")
        self.out_features, self.in_features = weight.shape
        own = (
            None
            if bias is None
            else torch.asarray(bias, device=self.weights._prepared.device, copy=True, requires_grad=False)
        )
        self.register_buffer("bias", own)

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, format: Any, **options: Any) -> "Linear":
        """On the layer's device. The options are those of `numbafp4.quantize`."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"layer must be a torch.nn.Linear, not {type(layer).__name__}")
        return cls(nf.quantize(layer.weight, format, **options), layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weights, self.bias)


def linear(
    x: Tensor,
    w: Weights,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    compute_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`numbafp4.linear`, on tensors."""
    return _linear(x, *_operands(w, "w"), bias, _result_dtype(x, dtype), compute_dtype)


def grouped_gemm(
    x: Tensor,
    w: Weights,
    *,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    compute_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`numbafp4.grouped_gemm`, on tensors."""
    return _grouped_gemm(x, *_operands(w, "w"), counts, offsets, bias, _result_dtype(x, dtype), compute_dtype)


def moe(
    x: Tensor,
    gate_up: Weights,
    down: Weights,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    compute_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`numbafp4.moe`, on tensors."""
    weights = (*_operands(gate_up, "gate_up"), *_operands(down, "down"))
    return _moe(
        x,
        *weights,
        expert_ids,
        expert_weights,
        activation,
        gate_up_bias,
        down_bias,
        _result_dtype(x, dtype),
        compute_dtype,
    )


def _operands(w: Weights, name: str) -> tuple[Tensor, str]:
    if not isinstance(w, Weights):
        raise TypeError(
            f"{name} must be numbafp4.torch.Weights, not {type(w).__name__}: wrap the QuantizedArray once"
        )
    return w._prepared, w._layout


def _result_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.dtype in (torch.bfloat16, torch.float16) else torch.float32)


@functools.lru_cache(maxsize=4096)
def _parsed(layout: str) -> tuple[tuple[int, ...], Blocking]:
    record = json.loads(layout)
    format, shape = block_format(record["format"]), tuple(record["shape"])
    return shape, Blocking(format, (1, *shape)[-3:], check_block(record["block"], format), record["hadamard"])


def _prepared(buffer: Tensor, layout: str, x: Tensor) -> nf.PreparedWeights:
    shape, blocking = _parsed(layout)
    if buffer.device != x.device:
        raise ValueError(
            f"x is on {x.device} but the weights are on {buffer.device}: move them to one device"
        )
    if (
        buffer.shape != (prepared_size(blocking, buffer.device.index if buffer.is_cuda else None),)
        or buffer.dtype != torch.uint8
    ):
        raise ValueError(
            f"the buffer does not hold weights of {layout} that were prepared on {buffer.device}"
        )
    return nf.PreparedWeights._wrap(shape, blocking, buffer)


def _empty(x: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], _parsed(layout)[0][-2]), dtype=dtype)


@torch.library.custom_op("numbafp4::linear", mutates_args=())
def _linear(
    x: Tensor, w: Tensor, layout: str, bias: Tensor | None, dtype: torch.dtype, compute_dtype: torch.dtype
) -> Tensor:
    return nf.linear(x, _prepared(w, layout, x), bias, **_options(x, layout, dtype, compute_dtype))


@torch.library.custom_op("numbafp4::grouped_gemm", mutates_args=())
def _grouped_gemm(
    x: Tensor,
    w: Tensor,
    layout: str,
    counts: Tensor | None,
    offsets: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    compute_dtype: torch.dtype,
) -> Tensor:
    options = _options(x, layout, dtype, compute_dtype)
    return nf.grouped_gemm(x, _prepared(w, layout, x), counts=counts, offsets=offsets, bias=bias, **options)


@torch.library.custom_op("numbafp4::moe", mutates_args=())
def _moe(
    x: Tensor,
    gate_up: Tensor,
    gate_up_layout: str,
    down: Tensor,
    layout: str,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    dtype: torch.dtype,
    compute_dtype: torch.dtype,
) -> Tensor:
    weights = _prepared(gate_up, gate_up_layout, x), _prepared(down, layout, x)
    options = {
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
        **_options(x, layout, dtype, compute_dtype),
    }
    return nf.moe(x, *weights, expert_ids, expert_weights, activation=activation, **options)


def _options(x: Tensor, layout: str, dtype: torch.dtype, compute_dtype: torch.dtype) -> dict[str, Any]:
    """A CPU tensor's product stays on the CPU, however large."""
    return {
        "dtype": dtype,
        "compute_dtype": compute_dtype,
        "out": _empty(x, layout, dtype),
        "device": None if x.is_cuda else "cpu",
    }


@torch.library.custom_op("numbafp4::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    """An operator, so that compiling traces it and only a real backward pass raises."""
    raise RuntimeError(
        "numbafp4's operators have no gradient: call them under torch.no_grad(), or detach their inputs"
    )


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(
        *[value if isinstance(value, Tensor) and value.requires_grad else None for value in inputs]
    )


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(None if value is None else _no_gradient(gradient, value) for value in ctx.saved_tensors)


_no_gradient.register_fake(lambda gradient, like: torch.empty_like(like))
_linear.register_fake(lambda x, w, layout, *rest: _empty(x, layout, rest[-2]))
_grouped_gemm.register_fake(lambda x, w, layout, *rest: _empty(x, layout, rest[-2]))
_moe.register_fake(lambda x, gate_up, gate_up_layout, down, layout, *rest: _empty(x, layout, rest[-2]))
for _operator in (_linear, _grouped_gemm, _moe):
    _operator.register_autograd(_backward, setup_context=_remember_inputs)
