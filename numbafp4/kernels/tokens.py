"""Bringing activations into the form that a product's kernel reads."""

import dataclasses
import math

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.formats import E4M3, E5M2
from numbafp4.kernels import casts, convert
from numbafp4.kernels.factors import fill_factors
from numbafp4.kernels.portable import hadamard
from numbafp4.kernels.product import Tokens
from numbafp4.kernels.slabs import WHOLE, Layout, span_of
from numbafp4.kernels.tensor.variant import FACTOR_SPAN
from numbafp4.operands import Packed
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

# A tile reads the factors of all its width, even past the last row.
_SPARE_FACTORS = 256


def suits_tensor_cores(x: DeviceArray | Packed, layout: Layout) -> bool:
    """Whether all float32 scales change only where a kernel can apply them to its sums."""
    spans = [layout.span] + (
        [span_of(x.blocking)] if isinstance(x, Packed) and not x.blocking.format.scale else []
    )
    return all(span in (0, FACTOR_SPAN, WHOLE) for span in spans)


def are_fp8(x: DeviceArray | Packed, layout: Layout) -> bool:
    """Whether both operands are plain FP8 of kinds that tensor cores multiply."""
    if not isinstance(x, Packed) or x.blocking.format.scale or layout.codes.scale:
        return False
    return {x.blocking.format.element, layout.codes.element} <= {E4M3, E5M2}


def rotated(queue: Queue, x: DeviceArray) -> DeviceArray:
    values = queue.temporary(x.shape, FLOAT32)
    convert.copy(queue, x, values)
    hadamard.rotate(queue, values, back=False)
    return values


def decoded(queue: Queue, x: Packed, dtype: np.dtype = FLOAT32) -> DeviceArray:
    """As they were quantised: rotated values stay rotated."""
    values = queue.temporary(x.blocking.shape, dtype)
    casts.dequantize(queue, x[1:], dataclasses.replace(x.blocking, hadamard=False), values.ndim - 1, values)
    return values


def unrounded(queue: Queue, x: Packed, as_fp8: bool) -> Tokens:
    """Codes times one-byte scales are exact in bfloat16, and float32 scales become factors."""
    format, rows = x.blocking.format, math.prod(x.blocking.shape[:-1])
    if format.scale and not format.has_global_scale:
        return Tokens(decoded(queue, x, BFLOAT16))
    x = Packed(x.blocking, *[part and convert.contiguous(queue, part) for part in x[1:]])
    factors = queue.temporary(
        (1 if format.scale else x.blocking.blocks_across, rows + _SPARE_FACTORS), FLOAT32
    )
    fill_factors(queue, x, not format.scale, 1.0, factors, (x.blocking.rows, factors.shape[1]))
    if as_fp8:
        return Tokens(x.data, format.element, factors)
    if format.scale:
        plain = dataclasses.replace(
            format, name=f"{format.name} without its global scale", has_global_scale=False
        )
        values = decoded(
            queue, Packed(dataclasses.replace(x.blocking, format=plain), x.data, x.scales), BFLOAT16
        )
    else:
        values = queue.temporary(x.blocking.shape, BFLOAT16)
        casts.decode(queue, x.data, format.element, values)
    return Tokens(values, None, factors)
