"""What the casts become while `torch.compile` traces them."""

import hashlib
import json
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.blocking import Blocking, axis_last, axis_restored, check_axis, check_block
from numbafp4.formats import block_format, from_stored
from numbafp4.ops.checks import float_dtype
from numbafp4.ops.quantizer import Arrays, read_options

# Unseeded rounding differs in every call, so two calls must not be merged.
RANDOM = (torch.Tag.nondeterministic_seeded,)
_RECORDS = types.SimpleNamespace()
_ARRAYS = [name.replace("skip", "_skip") for name in Arrays._fields]


@torch.library.custom_op("numbafp4::quantize", mutates_args=(), tags=RANDOM)
def _quantize(
    x: Tensor, arrays: list[Tensor | None], seed: int | None, offset: int, options: str
) -> list[Tensor]:
    given = {name: array for name, array in zip(_ARRAYS, arrays, strict=True) if array is not None}
    q = nf.quantize(x, seed=_unsigned(seed), offset=offset, **given, **read_options(options))
    return [part.array for part in q._operands("q")]


@torch.library.custom_op("numbafp4::fake_quantize", mutates_args=(), tags=RANDOM)
def _fake_quantize(
    x: Tensor, arrays: list[Tensor | None], seed: int | None, offset: int, options: str
) -> Tensor:
    given: dict[str, Any] = dict(zip(_ARRAYS, arrays, strict=True))
    return nf.fake_quantize(x, seed=_unsigned(seed), offset=offset, **given, **read_options(options))


@_fake_quantize.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=x.dtype if x.is_floating_point() else torch.float32)


@_quantize.register_fake
def _(x: Tensor, arrays: Any, seed: Any, offset: Any, options: str) -> list[Tensor]:
    record = read_options(options)
    format, axis = block_format(record["format"]), check_axis(record["axis"], x.ndim)
    shape = tuple(x.shape[i] for i in axis_last(axis, x.ndim))
    blocking = Blocking(format, shape, check_block(record["block"], format), False)
    return [x.new_empty(shape, dtype=getattr(torch, dtype.name)) for shape, dtype in blocking.parts]


@torch.library.custom_op("numbafp4::dequantize", mutates_args=())
def _dequantize(parts: list[Tensor], shape: list[int], options: str, dtype: torch.dtype) -> Tensor:
    record = dict(read_options(options))
    return nf.dequantize(nf.QuantizedArray(record.pop("format"), *parts, shape=shape, **record), dtype=dtype)


@torch.library.custom_op("numbafp4::encode", mutates_args=(), tags=RANDOM)
def _encode(x: Tensor, bits: Tensor | None, seed: int | None, offset: int, options: str) -> Tensor:
    return nf.encode(x, random_bits=bits, seed=_unsigned(seed), offset=offset, **read_options(options))


@torch.library.custom_op("numbafp4::decode", mutates_args=())
def _decode(codes: Tensor, options: str, dtype: torch.dtype) -> Tensor:
    return nf.decode(codes, dtype=dtype, **read_options(options))


_dequantize.register_fake(lambda parts, shape, _, dtype: parts[0].new_empty(shape, dtype=dtype))
_encode.register_fake(lambda x, *_: x.new_empty(x.shape, dtype=torch.uint8))
_decode.register_fake(lambda codes, _, dtype: codes.new_empty(codes.shape, dtype=dtype))


def _signed(seed: int | None) -> int | None:
    return seed if seed is None or seed < 1 << 63 else seed - (1 << 64)


def _unsigned(seed: int | None) -> int | None:
    return None if seed is None else seed % (1 << 64)


def _spelled(format: Any) -> str:
    """Return a format's JSON."""
    return format._json if isinstance(format, nf.BlockFormat | nf.ElementFormat) else _json_of_name(format)


@torch.compiler.assume_constant_result
def _json_of_name(name: Any) -> str:
    return "null" if name is None else nf.get_format(name)._json


@torch.compiler.assume_constant_result
def _registered(format: str) -> str:
    """Traced code can read a record only from a place that exists outside it. Return the attribute's name."""
    name = f"format_{hashlib.sha256(format.encode()).hexdigest()}"
    setattr(_RECORDS, name, nf.get_format(from_stored(json.loads(format))))
    return name


@torch.compiler.assume_constant_result
def _dtype_name(dtype: Any) -> str:
    return float_dtype(dtype, "dtype").name


@torch.compiler.assume_constant_result
def _json(format: str, **options: Any) -> str:
    return json.dumps(options | {"format": json.loads(format)})


@torch.compiler.disable
def eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Break the graph, and run it as outside."""
    return function(*arguments)


def _quantizing(x: Tensor, arguments: tuple) -> tuple:
    """Return an operator's arguments, from the other arrays, the seed and the options."""
    seed, format, axis, recipe, block, hadamard, rounding, _, offset = arguments[len(_ARRAYS) :]
    text = _json(
        _spelled(format), axis=axis, recipe=recipe, block=block, hadamard=hadamard, rounding=rounding
    )
    return (
        x.detach(),
        [_as_tensor(array, x) for array in arguments[: len(_ARRAYS)]],
        _signed(seed),
        offset,
        text,
    )


def _as_tensor(array: Tensor | float | None, x: Tensor) -> Tensor | None:
    if isinstance(array, int | float):
        return torch.full((), array, dtype=torch.float32, device=x.device)
    return None if array is None else array.detach()


def fake_quantize(x: Tensor, *arguments: Any) -> Tensor:
    return _fake_quantize(*_quantizing(x, arguments))


def quantize(x: Tensor, *arguments: Any) -> nf.QuantizedArray:
    _, format, axis, _, block, hadamard, *_ = arguments[len(_ARRAYS) :]
    parts = _quantize(*_quantizing(x, arguments))
    record, axis, q = (
        getattr(_RECORDS, _registered(_spelled(format))),
        axis % x.ndim,
        object.__new__(nf.QuantizedArray),
    )
    block = record.block if block is None else tuple(block) if isinstance(block, list) else block
    stored = tuple(x.shape[i] for i in axis_last(axis, x.ndim))
    fields = {"format": record, "data": parts[0], "scales": parts[1], "axis": axis, "block": block}
    fields |= {"global_scale": parts[2] if len(parts) > 2 else None, "hadamard": hadamard}
    fields |= {"shape": tuple(stored[i] for i in axis_restored(axis, x.ndim))}
    for field, value in (fields | {"_blocking": Blocking(record, stored, block, hadamard)}).items():
        object.__setattr__(q, field, value)
    return q


def dequantize(q: nf.QuantizedArray, seed: None, dtype: Any) -> Tensor:
    parts = [part for part in (q.data, q.scales, q.global_scale) if part is not None]
    text = _json(_spelled(q.format), axis=q.axis, block=q.block, hadamard=q.hadamard)
    return _dequantize(parts, list(q.shape), text, getattr(torch, _dtype_name(dtype)))


def encode(x: Tensor, random_bits: Any, seed: int | None, *options: Any) -> Tensor:
    format, rounding, saturate, _, offset = options
    text = _json(_spelled(format), rounding=rounding, saturate=saturate)
    return _encode(x.detach(), random_bits, _signed(seed), offset, text)


def decode(codes: Tensor, seed: None, format: Any, dtype: Any) -> Tensor:
    return _decode(codes.detach(), _json(_spelled(format)), getattr(torch, _dtype_name(dtype)))


_TRACED: dict[str, Callable[..., Any]] = {
    "_plan_quantize": quantize,
    "_plan_fake_quantize": fake_quantize,
    "_plan_dequantize": dequantize,
    "_plan_encode": encode,
    "_plan_decode": decode,
}


def run(
    run: Callable[..., Any], planner: Any, arrays: dict[str, Any], options: tuple, *placement: Any
) -> Any:
    """Stand in for `calls.run`. A call that no operator can express breaks the graph."""
    out, device, stream, seed = placement
    first, *others = arrays.values()
    is_plain = out is None and device is None and stream is None
    is_plain &= isinstance(first.data if isinstance(first, nf.QuantizedArray) else first, Tensor)
    is_plain &= all(other is None or isinstance(other, Tensor | int | float) for other in others)
    if is_plain and planner.__name__ in _TRACED:
        return _TRACED[planner.__name__](first, *others, seed, *options)
    return eagerly(run, planner, arrays, options, *placement)
