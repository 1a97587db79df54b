"""Measuring what quantising an array costs, format by format."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from numbafp4.comparison import Comparison, Measurement
from numbafp4.cpu.blocks import rotate
from numbafp4.cpu.pieces import pieces
from numbafp4.formats import ElementFormat, get_format
from numbafp4.ops.arrays import on_host
from numbafp4.ops.blocks import dequantize, quantize
from numbafp4.ops.checks import numbers
from numbafp4.ops.elements import decode, encode, pack
from numbafp4.quantized import QuantizedArray
from numbafp4.runtime.context import CallContext
from numbafp4.runtime.views import device_name

_ROUNDING_OPTIONS = ("rounding", "seed", "offset")
_ELEMENT_OPTIONS = ("saturate", *_ROUNDING_OPTIONS)
_BLOCK_OPTIONS = (
    "axis",
    "recipe",
    "block",
    "amax",
    "importance",
    "scales",
    "global_scale",
    "hadamard",
    *_ROUNDING_OPTIONS,
)
# A scale chosen to put a value exactly on the largest code is itself rounded, which is not clipping.
_SCALE_ROUNDING = 1 + 2.0**-21


def compare(x: Any, formats: Any, *, device: Any = None, stream: Any = None) -> Comparison:
    """Quantise `x` in each format, and report the error. The result prints as a table, in notebooks too.

    Args:
        x: Finite numbers.
        formats: Block or element formats. To give one options of `quantize` or `encode`, pair it with
            them, as in `["mxfp4", ("nvfp4", {"recipe": "four-over-six"})]`, or write
            `{"format": "nvfp4", "recipe": "four-over-six"}`. A QuantizedArray of `x`'s shape is measured as
            it is. A dict of those, such as `{"gptq": q}`, gives them labels.
        device: Where to quantise, as for `quantize`. The errors are summed on the host, in float64.
        stream: The CUDA stream to work in; None is the current one of `x`'s library.

    Returns:
        A sequence with a row for each format, whose fields are `format` (with its options), `bits`
        (per value, scales included), `sqnr` (in decibels), `max_error`, `clipped` (the share of values
        beyond their block's largest code) and `flushed` (the share that became zero). Under
        `hadamard=True` the two shares are of the rotated values, which are the ones that were rounded.
    """
    operand, requests = numbers(x, "x"), _requests(formats)
    with CallContext([operand], device, stream) as context:
        values, queue = np.atleast_1d(context.on_host(operand.view)), context.work_queue
        place = {"device": device_name(context.gpu), "stream": queue and queue.stream}
    if not values.size:
        raise ValueError(f"x has shape {values.shape}, so there is nothing to compare")
    with np.errstate(all="ignore"):
        if not all(np.isfinite(piece.of(values).astype(np.float32)).all() for piece in pieces(values.shape)):
            raise ValueError("x holds NaN, infinity or values beyond float32, whose error cannot be measured")
    return Comparison(_measure(values, format, options, place) for format, options in requests)


def _requests(formats: Any) -> list[tuple[Any, Any]]:
    """Return each format with its options, and each QuantizedArray with its label."""
    is_single = (
        isinstance(formats, str | Mapping | QuantizedArray) or not np.iterable(formats) or _is_pair(formats)
    )
    requests: list[tuple[Any, Any]] = []
    for entry in [formats] if is_single else formats:
        labelled = {entry.format.name: entry} if isinstance(entry, QuantizedArray) else entry
        if _is_labelled(labelled):
            requests += [(q, str(label)) for label, q in labelled.items()]
            continue
        if isinstance(entry, Mapping):
            if "format" not in entry:
                raise ValueError(f"formats holds {entry!r}, which has no 'format' key")
            entry = (entry["format"], {name: value for name, value in entry.items() if name != "format"})
        name, options = entry if _is_pair(entry) else (entry, {})
        format = get_format(name)
        allowed = _ELEMENT_OPTIONS if isinstance(format, ElementFormat) else _BLOCK_OPTIONS
        if unknown := [option for option in options if option not in allowed]:
            raise ValueError(f"{format.name} has no option {unknown[0]!r}; it has {', '.join(allowed)}")
        requests.append((format, dict(options)))
    if not requests:
        raise ValueError("formats is empty, but it must name a format or more, such as ['mxfp4', 'nvfp4']")
    return requests


def _is_pair(entry: Any) -> bool:
    is_two = isinstance(entry, tuple | list) and len(entry) == 2
    return (
        is_two and isinstance(entry[1], Mapping) and "format" not in entry[1] and not _is_labelled(entry[1])
    )


def _is_labelled(entry: Any) -> bool:
    return isinstance(entry, Mapping) and {*map(type, entry.values())} == {QuantizedArray}


def _measure(x: np.ndarray, format: Any, options: Any, place: dict[str, Any]) -> Measurement:
    if isinstance(format, ElementFormat):
        restored = decode(encode(x, format, **options, **place), format)
        bits, shares = float(format.bits), _shares(x, restored, np.broadcast_to(format.max, x.shape))
    else:
        q = on_host(format) if isinstance(format, QuantizedArray) else quantize(x, format, **options, **place)
        if q.shape != x.shape:
            raise ValueError(f"{options} has shape {q.shape}, but x has {x.shape}")
        restored = dequantize(q)
        bits, shares = 8 * q.nbytes / x.size, _block_shares(x, q, restored)
    signal = noise = max_error = 0.0
    for piece in pieces(x.shape):
        exact = piece.of(x).astype(np.float64)
        error = np.abs(piece.of(restored) - exact)
        signal, noise = signal + float(np.vdot(exact, exact)), noise + float(np.vdot(error, error))
        max_error = float(np.maximum(max_error, error.max()))
    with np.errstate(divide="ignore"):
        sqnr = float(10 * (np.log10(signal) - np.log10(noise))) if noise else math.inf
    return Measurement(_label(format, options), bits, sqnr, max_error, *shares)


def _label(format: Any, options: Any) -> str:
    if isinstance(format, QuantizedArray):
        return options
    shown = (name if getattr(value, "ndim", 0) else f"{name}={value}" for name, value in options.items())
    return " ".join([format.name, *shown])


def _block_shares(x: np.ndarray, q: QuantizedArray, restored: np.ndarray) -> tuple[float, float]:
    def decoded(data: np.ndarray) -> np.ndarray:
        return dequantize(
            QuantizedArray(q.format, data, q.scales, q.global_scale, shape=x.shape, block=q.block)
        )

    x, restored = np.moveaxis(x, q.axis, -1), np.moveaxis(restored, q.axis, -1)
    if q.hadamard:
        x, restored = x.astype(np.float32, order="C"), decoded(q.data)
        rotate(x.reshape(-1))
    largest_codes = pack(np.full(x.shape[-1], q.format.element.max_code, np.uint8), q.format)
    return _shares(x, restored, decoded(np.broadcast_to(largest_codes, q.data.shape)))


def _shares(x: np.ndarray, restored: np.ndarray, limits: np.ndarray) -> tuple[float, float]:
    clipped = flushed = 0
    for piece in pieces(x.shape):
        magnitudes, is_zero = np.abs(piece.of(x).astype(np.float64)), piece.of(restored) == 0
        # A block whose scale underflowed has no range at all, and counts as flushed alone.
        clipped += int(((magnitudes / _SCALE_ROUNDING > piece.of(limits)) & ~is_zero).sum())
        flushed += int(((magnitudes > 0) & is_zero).sum())
    return clipped / x.size, flushed / x.size
