"""Quantising to block formats, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import FLOAT32
from numbafp4.blocking import Blocking, axis_last, check_axis, check_block, check_flag
from numbafp4.cpu import dequantize as cpu_dequantize
from numbafp4.cpu import quantize as cpu_quantize
from numbafp4.formats import BlockFormat, block_format
from numbafp4.ops.backends import kernels
from numbafp4.ops.checks import float_dtype, numbers
from numbafp4.ops.randomness import check_rounding
from numbafp4.quantized import QuantizedArray
from numbafp4.runtime.site import Operand, Site, on_two_devices

_BYTES = np.dtype(np.uint8)


def quantize(
    x: Any,
    format: Any,
    *,
    axis: int = -1,
    recipe: str | None = None,
    block: Any = None,
    amax: Any = None,
    hadamard: bool = False,
    rounding: str = "nearest",
    seed: int | None = None,
    offset: int = 0,
    random_bits: Any = None,
    device: Any = None,
    stream: Any = None,
) -> QuantizedArray:
    """Quantise in blocks that share a scale. Every device gives the same bytes.

    `x` is first rounded to float32. A block that then holds NaN or infinity gets a NaN scale and decodes
    to NaN; no other block is affected.

    Args:
        x: Floats of 16 to 64 bits, or integers, with at least one axis.
        format: A block format, such as `"mxfp4"`, `"nvfp4"` or `"fp8"`.
        axis: The axis that blocks run along. It is moved last, and the last two axes are then a matrix.
        recipe: The rule for scales, from `get_format(format).recipes`; None is the first. The defaults
            clip about 3% of values, which biases them: for training, use `"rceil"`.
        block: A length, `(rows, columns)`, `"row"` or `"tensor"` (one per matrix); None is the format's own.
        amax: For NVFP4, the largest magnitude to assume for each matrix; larger values clip. If it is on a
            GPU it cannot be checked, and a negative or non-finite one gives a NaN global scale.
        hadamard: Whether to rotate each run of 16 first, which spreads outliers. `dequantize` undoes it.
        rounding, seed, offset, random_bits: As for `encode`. Positions count with the block axis last.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`; None is where `x` is.
        stream: The CUDA stream to work in; None is the current one of `x`'s library.

    Returns:
        A QuantizedArray whose parts are where `x` was, and the same kind of array.
    """
    format, values = block_format(format), numbers(x, "x")
    if not values.view.shape:
        raise ValueError("x is a scalar, but quantize needs an axis to form blocks along")
    axis, recipe = check_axis(axis, values.view.ndim), _check_recipe(recipe, format)
    order = axis_last(axis, values.view.ndim)
    stored = tuple(values.view.shape[i] for i in order)
    blocking = Blocking(format, stored, check_block(block, format), check_flag(hadamard, "hadamard"))
    request = check_rounding(rounding, seed, offset, random_bits, stored)
    limits = [] if amax is None else [_check_amax(amax, blocking)]

    with Site([values, *request.operands, *limits], device, stream) as site:
        checked = request.at(site)
        results = [
            site.result(blocking.data_shape, _BYTES),
            site.result(blocking.scales_shape, _scale_dtype(format)),
        ]
        if format.has_global_scale:
            results.append(site.result(stored[:-2], FLOAT32))
        parts = (results[0].view, results[1].view, results[2].view if format.has_global_scale else None)
        source, limit = site.fetch(values.view).transpose(order), limits[0].view if limits else None
        if site.on_gpu:
            kernels("quant.casts").quantize(site.queue, source, blocking, recipe, checked, limit, parts)
        else:
            limit = (
                None if limit is None else np.broadcast_to(_checked_values(site.on_host(limit)), stored[:-2])
            )
            cpu_quantize.quantize(source, blocking, recipe, checked, limit, parts)
        delivered = [result.deliver() for result in results]
    return QuantizedArray(
        format, *delivered, shape=values.view.shape, axis=axis, block=block, hadamard=hadamard
    )


def dequantize(
    q: QuantizedArray, *, dtype: Any = np.float32, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """The values of a QuantizedArray, in `q.shape`, where its parts are and as the same kind of array.

    Finite codes under a finite scale give finite float32 values: overflow saturates. Another `dtype`
    (bfloat16, float16 or float64) is a plain cast of those. `out`, `device` and `stream` are as for `encode`.
    """
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"q must be a QuantizedArray, not {type(q).__name__}")
    dtype, operands = float_dtype(dtype), q._operands("q")
    with Site(operands, device, stream) as site:
        result = site.result(q.shape, dtype, out)
        data, scales, *global_scale = (site.fetch(operand.view) for operand in operands)
        parts = (data, scales, global_scale[0] if global_scale else None)
        if site.on_gpu:
            kernels("quant.casts").dequantize(site.queue, parts, q._blocking, q.axis, result.view)
        else:
            cpu_dequantize.dequantize(parts, q._blocking, result.view.transpose(axis_last(q.axis, q.ndim)))
        return result.deliver()


def stack(qs: Iterable[QuantizedArray], *, device: Any = None, stream: Any = None) -> QuantizedArray:
    """Join matrices into `[E, ...]`, without requantising. Each keeps its own global scale.

    They must agree in everything but their bytes, and be on one device.
    """
    if isinstance(qs, QuantizedArray) or not isinstance(qs, Iterable) or not (qs := list(qs)):
        raise ValueError("qs must be a sequence of one QuantizedArray or more")
    for index, q in enumerate(qs):
        if not isinstance(q, QuantizedArray):
            raise TypeError(f"qs[{index}] must be a QuantizedArray, not {type(q).__name__}")
        if q.ndim != 2:
            raise ValueError(f"qs[{index}] has shape {q.shape}, but stack takes matrices")
        for name in ("format", "shape", "axis", "block", "hadamard"):
            if getattr(q, name) != getattr(qs[0], name):
                raise ValueError(
                    f"qs[{index}] has {name} {getattr(q, name)}, but qs[0] has {getattr(qs[0], name)}"
                )
    first, members = qs[0], [q._operands(f"qs[{index}]") for index, q in enumerate(qs)]
    for member in members:
        if member[0].device != members[0][0].device:
            raise on_two_devices(members[0][0], member[0])

    with Site([part for member in members for part in member], device, stream) as site:
        parts = []
        for layers in zip(*members, strict=True):
            shape, dtype = layers[0].view.shape, layers[0].view.dtype
            result = site.result((len(layers), *shape), dtype)
            for index, layer in enumerate(layers):
                if site.on_gpu:
                    target = result.view.reinterpret(shape, offset=index * layer.view.nbytes)
                    kernels("quant.convert").copy(site.queue, site.fetch(layer.view), target)
                else:
                    result.view[index] = site.fetch(layer.view)
            parts.append(result.deliver())
    return first._with(parts, (len(qs), *first.shape))


def _scale_dtype(format: BlockFormat) -> np.dtype:
    return FLOAT32 if format.scale is None else _BYTES


def _check_recipe(recipe: Any, format: BlockFormat) -> str:
    if recipe is None:
        return format.recipes[0]
    if not isinstance(recipe, str) or recipe not in format.recipes:
        raise ValueError(
            f"{format.name} has no recipe {recipe!r}; it has {', '.join(map(repr, format.recipes))}"
        )
    return recipe


def _check_amax(amax: Any, blocking: Blocking) -> Operand:
    if not blocking.format.has_global_scale:
        raise ValueError(f"amax is for the NVFP4 formats alone, not for {blocking.format.name}")
    limit, matrices = numbers(amax, "amax"), blocking.shape[:-2]
    shape = limit.view.shape
    fits = len(shape) <= len(matrices) and all(
        a in (1, b) for a, b in zip(shape[::-1], matrices[::-1], strict=False)
    )
    if not fits and limit.view.size != 1:
        raise ValueError(
            f"amax has shape {shape}, which does not broadcast to one for each matrix, {matrices}"
        )
    if isinstance(limit.view, np.ndarray):
        return Operand(_checked_values(limit.view), "amax")
    return limit


def _checked_values(amax: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = amax.astype(np.float32).reshape(() if amax.size == 1 else amax.shape)
        if not (usable := np.isfinite(values) & (values >= 0)).all():
            raise ValueError(
                f"amax holds {values[~usable][0]}, but it must be finite in float32 and not negative"
            )
    return values
