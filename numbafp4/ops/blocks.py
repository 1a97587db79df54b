"""Quantising to block formats, and back."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from numbafp4.backend import AnyBackend, quantize_into
from numbafp4.calls.plan import Plan
from numbafp4.calls.run import run
from numbafp4.operands import Packed
from numbafp4.ops.checks import float_dtype, type_name
from numbafp4.ops.quantizer import Arrays, Options, Quantizer
from numbafp4.ops.randomness import check_seed
from numbafp4.quantized import QuantizedArray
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
    importance: Any = None,
    scales: Any = None,
    global_scale: Any = None,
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
            clip about 3% of values, which biases them: for training, use `"rceil"`. For weights,
            `"search"` gives the least error.
        block: A length, `(rows, columns)`, `"row"` or `"tensor"` (one per matrix); None is the format's own.
        amax: For NVFP4, the largest magnitude to assume for each matrix; larger values clip. If it is on a
            GPU it cannot be checked, and a negative or non-finite one gives a NaN global scale.
        importance: For `"search"`, how much each squared error counts: one for each place along `axis`,
            or an array that broadcasts to `x`.
        scales: Your own, in the shape of the result's: their codes, or floats to be rounded to the nearest
            code. On a GPU they cannot be checked, and a negative one becomes NaN.
        global_scale: For NVFP4, your own multiplier for each matrix, in place of `amax`.
        hadamard: Whether to rotate each run of 16 first, which spreads outliers. `dequantize` undoes it.
        rounding, seed, offset, random_bits: As for `encode`. Positions count with the block axis last.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`; None is where `x` is.
        stream: The CUDA stream to work in; None is the current one of `x`'s library.

    Returns:
        A QuantizedArray whose parts are where `x` was, and the same kind of array.
    """
    options = (format, axis, recipe, block, hadamard, rounding, seed is not None, offset)
    arrays = {
        "x": x,
        "random_bits": random_bits,
        "amax": amax,
        "importance": importance,
        "scales": scales,
        "global_scale": global_scale,
        "skip": None,
    }
    return run(_plan_quantize, arrays, options, None, device, stream, check_seed(seed))


def _quantizer(x: Any, arguments: tuple) -> Quantizer:
    count = len(Arrays._fields)
    return Quantizer(x, Arrays(*arguments[:count]), Options(*arguments[count:]))


def _plan_quantize(x: Any, *arguments: Any) -> Plan:
    quantizer, count = _quantizer(x, arguments), len(Arrays._fields)
    blocking, axis = quantizer.blocking, quantizer.axis

    def work(backend: AnyBackend, x: View, *views: Any, seed: int = 0) -> None:
        quantize_into(
            backend, x, axis, quantizer.method(Arrays(*views[:count]), seed), Packed(blocking, *views[count:])
        )

    return Plan(blocking.parts, work, QuantizedArray._maker(blocking, axis), takes_seed=quantizer.draws)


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


def fake_quantize(
    x: Any,
    format: Any,
    *,
    axis: int = -1,
    recipe: str | None = None,
    block: Any = None,
    amax: Any = None,
    importance: Any = None,
    scales: Any = None,
    global_scale: Any = None,
    hadamard: bool = False,
    rounding: str = "nearest",
    seed: int | None = None,
    offset: int = 0,
    random_bits: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    _skip: Any = None,
) -> Any:
    """Return `dequantize(quantize(x, format, ...))` in `x`'s dtype, or in float32 for integers.

    On a GPU one kernel does both. `out` is as for `encode`, and the other arguments are `quantize`'s.
    """
    options = (format, axis, recipe, block, hadamard, rounding, seed is not None, offset)
    arrays = {"x": x, "random_bits": random_bits, "amax": amax, "importance": importance}
    arrays |= {"scales": scales, "global_scale": global_scale, "skip": _skip}
    return run(_plan_fake_quantize, arrays, options, out, device, stream, check_seed(seed))


def _plan_fake_quantize(x: Any, *arguments: Any) -> Plan:
    quantizer = _quantizer(x, arguments)
    dtype = x.view.dtype
    dtype = np.dtype(np.float32) if dtype.kind in "iub" else float_dtype(dtype.newbyteorder("="))

    def work(backend: AnyBackend, x: View, *views: Any, seed: int = 0) -> None:
        method = quantizer.method(Arrays(*views[:-1]), seed)
        backend.fake_quantize(x, quantizer.axis, method, quantizer.blocking, views[-1])

    return Plan([(x.view.shape, dtype)], work, takes_seed=quantizer.draws)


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
