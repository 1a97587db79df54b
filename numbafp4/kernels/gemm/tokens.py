"""Bringing activations into the form that a product's kernel reads."""

import dataclasses
import math

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.blocking import Blocking
from numbafp4.device.ptx.mma import BF16, Multiply
from numbafp4.formats import E0M3, E4M3, E8M0, NATIVE_ELEMENTS
from numbafp4.kernels.gemm.fp32_scales import fill_fp32_scales
from numbafp4.kernels.gemm.layout import FP32_SCALE_SPAN, WHOLE, Codes, Layout, span_of
from numbafp4.kernels.gemm.product import Tokens
from numbafp4.kernels.gemm.scaled_rows import scaled_rows
from numbafp4.kernels.gemm.sm90_w4a8 import LONGEST_K
from numbafp4.kernels.quant import casts, convert
from numbafp4.kernels.quant.generic import hadamard, packing
from numbafp4.operands import Packed, fp8_tokens
from numbafp4.rounding import Method
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray


def suits_tensor_cores(x: DeviceArray | Packed | Tokens, layout: Layout) -> bool:
    """Say whether bfloat16 holds `x`, and float32 scales change only where sums can take them."""
    format = x.blocking.format if isinstance(x, Packed) else None
    if format and format.scale and not format.fits_bfloat16:
        return False
    x_span = span_of(x.blocking) if isinstance(x, Packed) and not x.blocking.format.scale else 0
    return {x_span, layout.span} <= {0, FP32_SCALE_SPAN, WHOLE}


def multiply_for(x: Blocking, codes: Codes, architecture: str) -> Multiply:
    """Return the instruction that takes both operands' codes as they are, or else bfloat16's."""
    scale, elements = x.format.scale, (codes.element, x.format.element)
    types = Multiply(codes.element.name, x.format.element.name, scale.name if scale else None)
    if scale != codes.scale or (not scale and any(element.bits != 8 for element in elements)):
        return BF16
    is_native = scale in (None, E8M0) or (
        scale == codes.folded and x.format.has_global_scale and types.is_packed
    )
    if not is_native or any(element not in NATIVE_ELEMENTS for element in elements):
        return BF16
    if scale:
        # E0M3 is reported to fault with a scale for every 32.
        block = 16 if E0M3 in elements else math.gcd(span_of(x), codes.block)
        if span_of(x) % block or block not in ((16, 32) if types.is_packed else (32,)):
            return BF16
        types = types._replace(block=block)
    return types if architecture in types.architectures else BF16


def suits_w4a8(x: Blocking, codes: Codes) -> bool:
    return (
        codes.has_bases
        and x.columns <= LONGEST_K
        and (x.format.element, x.format.scale, x.blocks_across) == (E4M3, None, 1)
    )


def rotated(queue: Queue, x: DeviceArray) -> DeviceArray:
    values = queue.temporary(x.shape, FLOAT32)
    convert.copy(queue, x, values)
    hadamard.rotate(queue, values, back=False)
    return values


def in_fp8(queue: Queue, x: DeviceArray, hadamard: bool) -> Packed:
    blocking = fp8_tokens(x.shape, hadamard)
    packed = Packed(blocking, *[queue.temporary(*part) for part in blocking.parts])
    casts.quantize(queue, x, Method(blocking.format.recipes[0]), packed)
    return packed


def decoded(queue: Queue, x: Packed, dtype: np.dtype = FLOAT32) -> DeviceArray:
    """Return the values as they were quantised: rotated values stay rotated."""
    values = queue.temporary(x.blocking.shape, dtype)
    unrotated = x._replace(blocking=dataclasses.replace(x.blocking, hadamard=False))
    casts.dequantize(queue, unrotated, values.ndim - 1, values)
    return values


def unrounded(queue: Queue, x: Packed, types: Multiply, codes: Codes) -> Tokens:
    """Return quantised tokens exactly: bfloat16 holds codes times one-byte scales, and fp32 scales wait."""
    x, format = Packed(x.blocking, *[convert.contiguous(queue, part) for part in x.parts]), x.blocking.format
    # The weights' fp32 scales make up for a shortfall that only decoding them has.
    fp32_scales = _fp32_scales(queue, x, 1 / codes.shortfall if types.scale else 1.0)
    if types != BF16:
        return Tokens(scaled_rows(queue, x, types) if types.scale else x.data, types, fp32_scales)
    if format.has_global_scale:
        plain = dataclasses.replace(format, has_global_scale=False)
        x = Packed(dataclasses.replace(x.blocking, format=plain, bands=1), x.data, x.scales)
    if format.scale:
        values = decoded(queue, x, BFLOAT16)
    else:
        values, each = queue.temporary(x.blocking.shape, BFLOAT16), x.data
        if format.element.bits < 8:
            packing.unpack(queue, x.data, format.element, each := queue.temporary(values.shape, np.uint8))
        casts.decode(queue, each, format.element, values)
    return Tokens(values, BF16, fp32_scales)


def _fp32_scales(queue: Queue, x: Packed, gain: float) -> DeviceArray | None:
    blocking, rows = x.blocking, math.prod(x.blocking.shape[:-1])
    if blocking.format.scale and not blocking.format.has_global_scale:
        return None
    with_blocks, stored_rows = not blocking.format.scale, blocking.matrices * blocking.scale_rows
    if with_blocks and stored_rows in (1, rows):
        return x.scales.reinterpret((stored_rows, blocking.blocks_across))
    scales = queue.temporary((blocking.blocks_across if with_blocks else 1, rows), FLOAT32)
    fill_fp32_scales(queue, x, with_blocks, gain, scales, blocking.rows)
    return scales.transpose((1, 0))
