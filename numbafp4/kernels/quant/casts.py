"""Choosing between the vectorized and the generic kernels, for encoding and quantising and their inverses."""

import contextlib
import dataclasses
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.blocking import Blocking, axis_last, axis_restored
from numbafp4.device.ptx.architectures import ARCHITECTURES, HOPPER
from numbafp4.device.ptx.convert import can_decode, can_encode, has_stochastic_convert
from numbafp4.formats import BlockFormat, ElementFormat
from numbafp4.kernels import known_answers
from numbafp4.kernels.grid import Overlap
from numbafp4.kernels.quant import convert
from numbafp4.kernels.quant.amax import Amax, given_amax
from numbafp4.kernels.quant.generic import dequantize as generic_dequantize
from numbafp4.kernels.quant.generic import elements as generic_elements
from numbafp4.kernels.quant.generic import quantize as generic_quantize
from numbafp4.kernels.quant.generic.elements import Rounder
from numbafp4.kernels.quant.vectorized import dequantize as vectorized_dequantize
from numbafp4.kernels.quant.vectorized import elements as vectorized_elements
from numbafp4.kernels.quant.vectorized import fake
from numbafp4.kernels.quant.vectorized import quantize as vectorized_quantize
from numbafp4.kernels.quant.vectorized import rows as vectorized_rows
from numbafp4.kernels.quant.vectorized.codec import RunDecoder, run_encoder
from numbafp4.kernels.quant.vectorized.dequantize import RunReader
from numbafp4.kernels.quant.vectorized.quantize import RunWriter
from numbafp4.kernels.quant.vectorized.source import Source
from numbafp4.kernels.quant.vectorized.tiles import ALIGNMENT, DTYPES, LARGEST, RUN, Stack, stack_of
from numbafp4.kernels.quant.vectorized.transfer import TileTransfer
from numbafp4.operands import Packed
from numbafp4.rounding import Method, Rounding
from numbafp4.runtime import first_use
from numbafp4.runtime.plan_cache import overridden
from numbafp4.runtime.queue import GPU, Queue
from numbafp4.runtime.views import DeviceArray

# The oldest architecture has no narrow converts, so holding a GPU to it forces the software ones.
SOFTWARE, GENERIC = ARCHITECTURES[0], "generic"

_limit: ContextVar[str | None] = ContextVar("instruction_limit", default=None)


def forced(path: str) -> contextlib.AbstractContextManager[object]:
    """Keep every call inside to `SOFTWARE` converts, or to the `GENERIC` kernels, for tests."""
    return overridden(_limit, path)


def instruction_set(gpu: GPU) -> str | None:
    """Return the architecture whose inline PTX may be used, if any."""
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
    x, done = convert.contiguous(queue, x), 0
    architecture = _set_for_encoding(queue, element, rounding)
    if architecture and x.dtype in DTYPES and _are_aligned(x, codes) and _draws_by_runs(rounding):
        encoder = run_encoder(element, 8, rounding.mode, architecture, saturate=saturate, meets_nan=True)
        spec = vectorized_elements.Encode(x.dtype, encoder)
        done = vectorized_elements.convert(queue, spec, x, codes, rounding)
    if done < x.size:
        generic_elements.encode(
            queue, x, Rounder.of(element, rounding, saturate, architecture), rounding, codes, done
        )


def decode(queue: Queue, codes: DeviceArray, element: ElementFormat, out: DeviceArray) -> None:
    codes, architecture, done = convert.contiguous(queue, codes), _set_for_decoding(queue, element), 0
    if architecture and out.dtype in DTYPES and _are_aligned(codes, out):
        decoder = RunDecoder(element, 8, ALIGNMENT // out.dtype.itemsize, can_decode(element, architecture))
        spec = vectorized_elements.Decode(out.dtype, decoder)
        done = vectorized_elements.convert(queue, spec, codes, out, Rounding())
    if done < codes.size:
        generic_elements.decode(queue, codes, element, out, done)


class _Vectorized(NamedTuple):
    stack: Stack
    source: Source
    writer: RunWriter


def _vectorized(queue: Queue, x: DeviceArray, blocking: Blocking, method: Method) -> _Vectorized | None:
    """Return the vectorized kernels' parts, if they can serve. An `x` that they cannot read is copied."""
    element, rounding = blocking.format.element, method.rounding
    architecture, recipe = (
        _set_for_encoding(queue, element, rounding),
        method.recipe_for(blocking.format),
    )
    block = vectorized_quantize.block_shape(blocking, recipe) if method.scales is None else None
    if not (architecture and block and blocking.columns % RUN == 0 and _draws_by_runs(rounding)):
        return None
    stack, is_by_row = stack_of(x), block == (1, LARGEST)
    if is_by_row and method.narrows_rotation:
        return None
    if stack is None or (stack.transposed and is_by_row):
        x, original = queue.temporary(x.shape, _read_as(x)), x
        convert.copy(queue, original, x)
        if (stack := stack_of(x)) is None:
            return None
    floats, overlap = TileTransfer(x.dtype, stack.transposed), Overlap.on(queue.gpu.architecture)
    source = Source(floats, overlap, *block, blocking.hadamard, method.narrows_rotation)
    return _Vectorized(
        stack, source, RunWriter(recipe, run_encoder(element, element.bits, rounding.mode, architecture))
    )


def _read_as(x: DeviceArray) -> np.dtype:
    return x.dtype if x.dtype in DTYPES else FLOAT32


def _amax(queue: Queue, method: Method, blocking: Blocking) -> Amax | None:
    return None if method.amax is None else given_amax(queue, method.amax, blocking.shape[:-2])


def quantize(queue: Queue, x: DeviceArray, method: Method, out: Packed) -> None:
    """`x` has its block axis last, and any strides."""
    blocking, format, rounding = out.blocking, out.blocking.format, method.rounding
    amax, fast = _amax(queue, method, blocking), _vectorized(queue, x, blocking, method)
    if fast is None:
        rounder = Rounder.of(format.element, rounding, True, instruction_set(queue.gpu))
        x = x if x.dtype in DTYPES else convert.contiguous(queue, x, FLOAT32)
        generic_quantize.quantize(queue, x, method.recipe_for(format), rounder, method, amax, out)
    elif blocking.block == "row":
        vectorized_rows.quantize(queue, fast.stack, _read_as(x), fast.writer, rounding, out)
    else:
        vectorized_quantize.quantize(queue, *fast, rounding, amax, out)


def fake_quantize(queue: Queue, x: DeviceArray, method: Method, blocking: Blocking, out: DeviceArray) -> bool:
    """Quantise and decode in one kernel, and say whether one could. Both have the block axis last."""
    target = stack_of(out)
    if target is None or x.dtype != out.dtype or (blocking.block == "row" and target.transposed):
        return False
    if (fast := _vectorized(queue, x, blocking, method)) is None:
        return False
    reader = _reader(queue, blocking.format, blocking.hadamard)
    spec = fake.RoundTiles(fast.source, fast.writer, reader, TileTransfer(out.dtype, target.transposed))
    if blocking.block == "row":
        fake.by_rows(queue, spec, (fast.stack, target), method.rounding)
    else:
        fake.by_tiles(queue, spec, (fast.stack, target), method.rounding, _amax(queue, method, blocking))
    return True


def in_bfloat16(
    queue: Queue, x: DeviceArray, method: Method, blocking: Blocking
) -> tuple[DeviceArray, DeviceArray | None] | None:
    """Quantise a matrix to codes times one-byte scales, and any global scale, if one kernel can.

    Rotated values stay rotated.
    """
    format, values = blocking.format, queue.temporary(x.shape, BFLOAT16)
    if not (
        format.scale and (target := stack_of(values)) and (fast := _vectorized(queue, x, blocking, method))
    ):
        return None
    reader = _reader(queue, dataclasses.replace(format, has_global_scale=False), False)
    spec = fake.RoundTiles(fast.source, fast.writer, reader, TileTransfer(BFLOAT16, False))
    global_scale = queue.temporary((1, 1), FLOAT32) if format.has_global_scale else None
    fake.by_tiles(
        queue, spec, (fast.stack, target), method.rounding, _amax(queue, method, blocking), global_scale
    )
    return values, global_scale


def _reader(queue: Queue, format: BlockFormat, hadamard: bool) -> RunReader:
    return RunReader(format, hadamard, can_decode(format.element, _set_for_decoding(queue, format.element)))


def dequantize(queue: Queue, q: Packed, axis: int, out: DeviceArray) -> None:
    """`out` is contiguous, with its blocks along `axis`."""
    q = Packed(q.blocking, *[convert.contiguous(queue, part) for part in q.parts])
    if q.blocking.bands > 1 and axis == out.ndim - 1:
        q = q.by_bands()
        out, axis = out.reinterpret(q.blocking.shape), axis + 1
    architecture = _set_for_decoding(queue, q.blocking.format.element)
    shifts = vectorized_dequantize.scale_shifts(q.blocking)
    target = out.transpose(axis_last(axis, out.ndim))
    if (
        architecture
        and shifts
        and q.blocking.bands == 1
        and _are_aligned(q.data)
        and (stack := stack_of(target))
    ):
        vectorized_dequantize.dequantize(queue, q, shifts, stack, out.dtype, architecture)
    elif target.strides is None and q.blocking.bands == 1:
        generic_dequantize.dequantize(queue, q, target)
    else:
        stored = queue.temporary(q.blocking.shape, out.dtype)
        dequantize(queue, q, out.ndim - 1, stored)
        convert.copy(queue, stored.transpose(axis_restored(axis, out.ndim)), out)


def _are_aligned(*arrays: DeviceArray) -> bool:
    return not any(array.pointer % ALIGNMENT for array in arrays)


def _draws_by_runs(rounding: Rounding) -> bool:
    """Say whether each run's random bits are whole outputs of the generator."""
    return rounding.bits is None and rounding.offset % RUN == 0
