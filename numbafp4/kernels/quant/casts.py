"""Choosing between the streaming and the portable kernels, for encoding and quantising and their inverses."""

import contextlib
import dataclasses
from contextvars import ContextVar

from numbafp4.arithmetic.floats import FLOAT32
from numbafp4.blocking import Blocking, axis_last, axis_restored
from numbafp4.device.ptx.architectures import ARCHITECTURES, HOPPER
from numbafp4.device.ptx.convert import can_decode, can_encode, has_stochastic_convert
from numbafp4.formats import ElementFormat
from numbafp4.kernels import known_answers
from numbafp4.kernels.quant import convert
from numbafp4.kernels.quant.amax import given_amax
from numbafp4.kernels.quant.generic import dequantize as portable_dequantize
from numbafp4.kernels.quant.generic import elements as portable_elements
from numbafp4.kernels.quant.generic import quantize as portable_quantize
from numbafp4.kernels.quant.generic.elements import Rounder
from numbafp4.kernels.quant.vectorized import dequantize as streaming_dequantize
from numbafp4.kernels.quant.vectorized import elements as streaming_elements
from numbafp4.kernels.quant.vectorized import quantize as streaming_quantize
from numbafp4.kernels.quant.vectorized.codec import Encoding
from numbafp4.kernels.quant.vectorized.tiles import ALIGNMENT, DTYPES, LARGEST, RUN, planes_of
from numbafp4.rounding import Rounding
from numbafp4.runtime import first_use
from numbafp4.runtime.plan_cache import overridden
from numbafp4.runtime.queue import GPU, Queue
from numbafp4.runtime.views import DeviceArray, View

Parts = tuple[DeviceArray, DeviceArray, DeviceArray | None]

# The oldest architecture has no narrow converts, so holding a GPU to it forces the software ones.
SOFTWARE, PORTABLE = ARCHITECTURES[0], "portable"

_limit: ContextVar[str | None] = ContextVar("instruction_limit", default=None)


def forced(path: str) -> contextlib.AbstractContextManager[object]:
    """For tests: every call inside keeps to `SOFTWARE` converts, or to the `PORTABLE` kernels."""
    return overridden(_limit, path)


def instruction_set(gpu: GPU) -> str | None:
    """The architecture whose inline PTX may be used, if any."""
    architecture = _limit.get() or first_use.usable_architecture(gpu)
    return architecture if architecture in ARCHITECTURES else None


def _set_for_encoding(queue: Queue, element: ElementFormat, rounding: Rounding) -> str | None:
    architecture, mode = instruction_set(queue.gpu), rounding.mode
    is_new = can_encode(element, architecture) and not can_encode(element, HOPPER[0])
    is_drawn = mode == "stochastic_fast" and rounding.bits is None
    if (is_new and mode == "nearest") or (is_drawn and has_stochastic_convert(element, architecture)):
        known_answers.require_encoding(queue, element, mode, encode)
    return architecture


def _set_for_decoding(queue: Queue, element: ElementFormat) -> str | None:
    architecture = instruction_set(queue.gpu)
    if can_decode(element, architecture) and not can_decode(element, HOPPER[0]):
        known_answers.require_decoding(queue, element, decode)
    return architecture


def encode(
    queue: Queue,
    x: DeviceArray,
    element: ElementFormat,
    rounding: Rounding,
    saturate: bool,
    codes: DeviceArray,
) -> None:
    x, rounding, done = convert.contiguous(queue, x), _with_contiguous_bits(queue, rounding), 0
    architecture = _set_for_encoding(queue, element, rounding)
    if architecture and x.dtype in DTYPES and _are_aligned(x, codes) and _draws_by_runs(rounding):
        encoding = Encoding(element, 8, rounding.mode, architecture, saturate, meets_nan=True)
        done = streaming_elements.encode(queue, x, encoding, rounding, codes)
    if done < x.size:
        portable_elements.encode(
            queue, x, Rounder.of(element, rounding, saturate, architecture), rounding, codes, done
        )


def decode(queue: Queue, codes: DeviceArray, element: ElementFormat, out: DeviceArray) -> None:
    codes, architecture, done = convert.contiguous(queue, codes), _set_for_decoding(queue, element), 0
    if architecture and out.dtype in DTYPES and _are_aligned(codes, out):
        done = streaming_elements.decode(queue, codes, element, out, architecture)
    if done < codes.size:
        portable_elements.decode(queue, codes, element, out, done)


def quantize(
    queue: Queue,
    x: DeviceArray,
    blocking: Blocking,
    recipe: str,
    rounding: Rounding,
    limit: View | None,
    parts: Parts,
) -> None:
    """Fill `parts`: data, scales and global scale. `x` has its block axis last, and any strides."""
    architecture = _set_for_encoding(queue, blocking.format.element, rounding)
    rounding = _with_contiguous_bits(queue, rounding)
    amax = None if limit is None else given_amax(queue, limit, blocking.shape[:-2])
    dtype = x.dtype if x.dtype in DTYPES else FLOAT32
    block = streaming_quantize.block_shape(blocking, recipe)
    if architecture and block and blocking.columns % RUN == 0 and _draws_by_runs(rounding):
        planes = planes_of(x)
        if planes is None or (planes.transposed and block == (1, LARGEST)):
            x, original = queue.temporary(x.shape, dtype), x
            convert.copy(queue, original, x)
            planes = planes_of(x)
        if planes:
            source = streaming_quantize.Source(dtype, planes.transposed, blocking.hadamard, *block)
            rule = streaming_quantize.Rule(blocking.format, recipe, rounding.mode, architecture)
            streaming_quantize.quantize(queue, planes, source, rule, rounding, amax, parts)
            return
    rounder = Rounder.of(blocking.format.element, rounding, True, architecture)
    x = x if x.dtype == dtype else convert.contiguous(queue, x, dtype)
    portable_quantize.quantize(queue, x, blocking, recipe, rounder, rounding, amax, parts)


def dequantize(queue: Queue, parts: Parts, blocking: Blocking, axis: int, out: DeviceArray) -> None:
    """`out` is contiguous, with its blocks along `axis`."""
    data, scales, global_scale = parts
    parts = (
        convert.contiguous(queue, data),
        convert.contiguous(queue, scales),
        global_scale and convert.contiguous(queue, global_scale),
    )
    architecture = _set_for_decoding(queue, blocking.format.element)
    shifts = streaming_dequantize.scale_shifts(blocking)
    target = out.transpose(axis_last(axis, out.ndim))
    if architecture and shifts and _are_aligned(parts[0]) and (planes := planes_of(target)):
        streaming_dequantize.dequantize(queue, parts, blocking, shifts, planes, out.dtype, architecture)
    elif target.strides is None:
        portable_dequantize.dequantize(queue, parts, blocking, target)
    else:
        stored = queue.temporary(blocking.shape, out.dtype)
        dequantize(queue, parts, blocking, out.ndim - 1, stored)
        convert.copy(queue, stored.transpose(axis_restored(axis, out.ndim)), out)


def _are_aligned(*arrays: DeviceArray) -> bool:
    return not any(array.pointer % ALIGNMENT for array in arrays)


def _draws_by_runs(rounding: Rounding) -> bool:
    """Whether each run's random bits are whole outputs of the generator."""
    return rounding.bits is None and rounding.offset % RUN == 0


def _with_contiguous_bits(queue: Queue, rounding: Rounding) -> Rounding:
    if rounding.bits is None:
        return rounding
    return dataclasses.replace(rounding, bits=convert.contiguous(queue, rounding.bits))
