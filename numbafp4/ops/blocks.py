"""Quantising to block formats, and back."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from numbafp4.backend import AnyBackend
from numbafp4.blocking import Blocking, axis_last, check_axis, check_block, check_flag
from numbafp4.calls.plan import Plan
from numbafp4.calls.run import run
from numbafp4.formats import BlockFormat, block_format
from numbafp4.operands import Packed
from numbafp4.ops.checks import float_dtype, numbers, type_name
from numbafp4.ops.randomness import check_rounding, check_seed
from numbafp4.quantized import QuantizedArray
from numbafp4.rounding import Method, Rounding
from numbafp4.runtime.context import on_two_devices
from numbafp4.runtime.views import View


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
    options = (format, axis, recipe, block, hadamard, rounding, seed is not None, offset)
    arrays = {"x": x, "random_bits": random_bits, "amax": amax}
    return run(_plan_quantize, arrays, options, None, device, stream, check_seed(seed))


def _plan_quantize(
    x: Any,
    random_bits: Any,
    amax: Any,
    format: Any,
    axis: Any,
    recipe: Any,
    block: Any,
    hadamard: Any,
    rounding: str,
    has_seed: bool,
    offset: Any,
) -> Plan:
    format, shape = block_format(format), numbers(x, "x").view.shape
    if not shape:
        raise ValueError("x is a scalar, but quantize needs an axis to form blocks along")
    axis, recipe = check_axis(axis, len(shape)), _check_recipe(recipe, format)
    stored = tuple(shape[i] for i in axis_last(axis, len(shape)))
    blocking = Blocking(format, stored, check_block(block, format), check_flag(hadamard, "hadamard"))
    offset, draws = check_rounding(rounding, has_seed, offset, random_bits, stored)
    if amax is not None:
        _check_amax(amax, blocking)

    def work(backend: AnyBackend, x: View, bits: Any, amax: Any, *parts: View, seed: int = 0) -> None:
        amax = _checked_values(amax) if isinstance(amax, np.ndarray) else amax
        method = Method(recipe, Rounding(rounding, seed, offset, bits), amax)
        backend.quantize(x, axis, method, Packed(blocking, *parts))

    return Plan(blocking.parts, work, QuantizedArray._maker(blocking, axis), takes_seed=draws)


def dequantize(
    q: QuantizedArray, *, dtype: Any = np.float32, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """Return the values of a QuantizedArray, in `q.shape`, where its parts are and as the same kind of array.

    Finite codes under a finite scale give finite float32 values: overflow saturates. Another `dtype`
    (bfloat16, float16 or float64) is a plain cast of those. `out`, `device` and `stream` are as for `encode`.
    """
    return run(_plan_dequantize, {"q": q}, (dtype,), out, device, stream)


def _plan_dequantize(q: Any, dtype: Any) -> Plan:
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"q must be a QuantizedArray, not {type_name(q)}")
    axis = q.axis
    return Plan([(q.shape, float_dtype(dtype))], lambda backend, q, out: backend.dequantize(q, axis, out))


def fake_quantize(x: Any, format: Any, *, out: Any = None, **options: Any) -> Any:
    """Return `dequantize(quantize(x, format, **options))` in `x`'s dtype, or in float32 for integers."""
    dtype, placement = numbers(x, "x").view.dtype, {name: options.get(name) for name in ("device", "stream")}
    dtype = np.dtype(np.float32) if dtype.kind in "iub" else dtype.newbyteorder("=")
    return dequantize(quantize(x, format, **options), dtype=dtype, out=out, **placement)


def stack(qs: Iterable[QuantizedArray], *, device: Any = None, stream: Any = None) -> QuantizedArray:
    """Join matrices into `[E, ...]`, without requantising. Each keeps its own global scale.

    They must agree in everything but their bytes, and be on one device.
    """
    if isinstance(qs, QuantizedArray) or not isinstance(qs, Iterable) or not (qs := list(qs)):
        raise ValueError("qs must be a sequence of one QuantizedArray or more")
    return run(_plan_stack, {f"qs[{index}]": q for index, q in enumerate(qs)}, (), None, device, stream)


def _plan_stack(*qs: Any) -> Plan:
    for index, q in enumerate(qs):
        if not isinstance(q, QuantizedArray):
            raise TypeError(f"qs[{index}] must be a QuantizedArray, not {type_name(q)}")
        if q.ndim != 2:
            raise ValueError(f"qs[{index}] has shape {q.shape}, but stack takes matrices")
        if q._blocking.bands != qs[0]._blocking.bands:
            raise ValueError(f"qs[{index}] and qs[0] have different numbers of global scales")
        for name in ("format", "shape", "axis", "block", "hadamard"):
            if getattr(q, name) != getattr(qs[0], name):
                raise ValueError(
                    f"qs[{index}] has {name} {getattr(q, name)}, but qs[0] has {getattr(qs[0], name)}"
                )
    data = [q._operands(f"qs[{index}]")[0] for index, q in enumerate(qs)]
    for operand in data:
        if operand.device != data[0].device:
            raise on_two_devices(data[0], operand)
    count, blocking = len(qs), qs[0]._blocking
    blocking = dataclasses.replace(blocking, shape=(count, *blocking.shape))

    def work(backend: AnyBackend, *arrays: Any) -> None:
        for index, q in enumerate(arrays[:count]):
            for part, out in zip(q.parts, arrays[count:], strict=True):
                backend.copy(part, out[index : index + 1,])

    return Plan(blocking.parts, work, QuantizedArray._maker(blocking, qs[0].axis + 1))


def _check_recipe(recipe: Any, format: BlockFormat) -> str:
    if recipe is None:
        return format.recipes[0]
    if not isinstance(recipe, str) or recipe not in format.recipes:
        raise ValueError(
            f"{format.name} has no recipe {recipe!r}; it has {', '.join(map(repr, format.recipes))}"
        )
    return recipe


def _check_amax(amax: Any, blocking: Blocking) -> None:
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


def _checked_values(amax: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = amax.astype(np.float32).reshape(() if amax.size == 1 else amax.shape)
        if not (usable := np.isfinite(values) & (values >= 0)).all():
            raise ValueError(
                f"amax holds {values[~usable][0]}, but it must be finite in float32 and not negative"
            )
    return values
