"""Encoding, decoding and packing single elements."""

import dataclasses
from typing import Any

import numpy as np

from numbafp4.blocking import check_integer
from numbafp4.cpu import elements as cpu_elements
from numbafp4.cpu import packing as cpu_packing
from numbafp4.formats import BlockFormat, ElementFormat, element_format, get_format, packed_length
from numbafp4.ops.backends import kernels
from numbafp4.ops.checks import float_dtype, numbers
from numbafp4.ops.randomness import check_element_rounding, check_rounding
from numbafp4.runtime.site import Operand, Site

_BYTES = np.dtype(np.uint8)


def encode(
    x: Any,
    format: Any,
    *,
    rounding: str = "nearest",
    saturate: bool = True,
    seed: int | None = None,
    offset: int = 0,
    random_bits: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """One uint8 code for each value, in `x`'s shape. The exact input is rounded once, float64 too.

    The sign of zero is kept. NaN becomes 0x7F in the signed 8-bit formats, and the largest positive
    value in formats that have no NaN. In e8m0, ties round up, zero becomes 0x00, and NaN and negative
    values become 0xFF.

    Args:
        x: Floats of 16 to 64 bits, or integers.
        format: An element format, such as `"e4m3"`.
        rounding: `"nearest"` (ties to even), `"toward_zero"`, `"stochastic"` (16 random bits, unbiased)
            or `"stochastic_fast"` (8 bits). e8m0 takes only the first.
        saturate: Whether overflow and infinity become the largest value. If not, they become infinity
            in e5m2 and NaN in e4m3, e3m4 and e8m0; the other formats always saturate.
        seed: For stochastic rounding, from 0 to 2**64 - 1. None draws a fresh one.
        offset: The position of `x`'s first value in a longer array, so that chunks round as it would.
        random_bits: Bits to use instead of the generator's: uint16 for `"stochastic"`, uint8 for
            `"stochastic_fast"`, in `x`'s shape.
        out: A contiguous uint8 array for the result, on `x`'s device.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`; None is where `x` is.
        stream: The CUDA stream to work in; None is the current one of `x`'s library.
    """
    element, values = element_format(format), numbers(x, "x")
    saturate = check_element_rounding(element, rounding, saturate)
    request = check_rounding(rounding, seed, offset, random_bits, values.view.shape)
    with Site([values, *request.operands], device, stream) as site:
        result, checked = site.result(values.view.shape, _BYTES, out), request.at(site)
        if site.on_gpu:
            kernels("quant.casts").encode(
                site.queue, site.fetch(values.view), element, checked, saturate, result.view
            )
        else:
            if checked.bits is not None:
                checked = dataclasses.replace(checked, bits=np.atleast_1d(checked.bits))
            source, codes = np.atleast_1d(site.fetch(values.view), result.view)
            cpu_elements.encode(source, element, checked, saturate, codes)
        return result.deliver()


def decode(
    codes: Any,
    format: Any = None,
    *,
    dtype: Any = np.float32,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """The value of each code: exact in float32, and a plain cast of that in another `dtype`.

    Args:
        codes: Integer codes, one to an item; or an array of an ml_dtypes or PyTorch narrow float type,
            whose `format` need not be named. PyTorch's packed FP4 gives two values for each item.
            Codes on a GPU must be uint8, and bits above the format's are ignored there.
        format: An element format, such as `"e4m3"`.
        dtype: bfloat16, float16, float32 or float64.

    `out`, `device` and `stream` are as for `encode`.
    """
    dtype, source = float_dtype(dtype), Operand(codes, "codes")
    own = source.view.dtype
    is_packed = own.names == ("float4_e2m1fn_x2",)
    if is_packed or own.name.startswith(("float4_", "float6_", "float8_")):
        element = element_format("e2m1" if is_packed else own)
        if format is not None and element_format(format) != element:
            raise ValueError(f"codes is an array of {element.name}, but format is {format!r}")
        source = Operand(source.library.as_bytes(source.array), "codes")
    elif format is None:
        raise TypeError(f"format must be given for codes of dtype {own}")
    else:
        element = element_format(format)
        _check_codes(source, element.bits, element.name)
    if is_packed:
        pairs = source.array.reshape(source.view.shape or (1,))
        unpacked = unpack(pairs, element, 2 * pairs.shape[-1], device=device, stream=stream)
        source = Operand(unpacked, "codes")
    with Site([source], device, stream) as site:
        result = site.result(source.view.shape, dtype, out)
        if site.on_gpu:
            kernels("quant.casts").decode(site.queue, _bytes_on_gpu(site, source), element, result.view)
        else:
            items, values = np.atleast_1d(site.fetch(source.view), result.view)
            cpu_elements.decode(items, element, values)
        return result.deliver()


def pack(codes: Any, format: Any, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """Pack codes along the last axis, lowest bits first: two to a byte, or four 6-bit codes to three.

    Each row is padded with zero codes to a whole group. 8-bit codes are copied. `format` may be a block
    format. `out`, `device` and `stream` are as for `encode`.
    """
    element, source = _element_of(format), Operand(codes, "codes")
    _check_codes(source, element.bits, element.name)
    *leading, length = _rows_of(source)
    with Site([source], device, stream) as site:
        result = site.result((*leading, packed_length(element, length)), _BYTES, out)
        if site.on_gpu:
            kernels("quant.generic.packing").pack(
                site.queue, _bytes_on_gpu(site, source), element, result.view
            )
        else:
            cpu_packing.pack(site.fetch(source.view), element, result.view)
        return result.deliver()


def unpack(
    data: Any, format: Any, length: int, *, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """The inverse of `pack`, for rows of `length` codes."""
    element, source, length = _element_of(format), Operand(data, "data"), check_integer(length, "length")
    _check_codes(source, 8, "a byte")
    *leading, size = _rows_of(source)
    if length < 0 or packed_length(element, length) != size:
        raise ValueError(
            f"length is {length}, but that many {element.name} codes do not pack into data's {size} bytes"
        )
    with Site([source], device, stream) as site:
        result = site.result((*leading, length), _BYTES, out)
        if site.on_gpu:
            kernels("quant.generic.packing").unpack(
                site.queue, _bytes_on_gpu(site, source), element, result.view
            )
        else:
            cpu_packing.unpack(site.fetch(source.view), element, result.view)
        return result.deliver()


def _element_of(format: Any) -> ElementFormat:
    found = get_format(format)
    return found.element if isinstance(found, BlockFormat) else found


def _rows_of(operand: Operand) -> tuple[int, ...]:
    if not operand.view.shape:
        raise ValueError(f"{operand.name} is a scalar, but it must have an axis to pack along")
    return operand.view.shape


def _check_codes(codes: Operand, bits: int, holder: str) -> None:
    view = codes.view
    if not isinstance(view, np.ndarray):
        if view.dtype != _BYTES:
            raise TypeError(f"{codes.name} has dtype {view.dtype}, but on a GPU it must be uint8")
    elif view.size and (view.dtype != _BYTES or bits < 8):  # an empty list has a float dtype
        if view.dtype.kind not in "iu":
            raise TypeError(f"{codes.name} has dtype {view.dtype}, but it must hold integers, normally uint8")
        for extreme in (view.max(), view.min() if view.dtype.kind == "i" else 0):
            if not 0 <= int(extreme) < 1 << bits:
                raise ValueError(
                    f"{codes.name} holds {extreme}, but {holder} has codes 0 to {(1 << bits) - 1}"
                )


def _bytes_on_gpu(site: Site, codes: Operand) -> Any:
    view = codes.view
    return site.fetch(view.astype(_BYTES, copy=False) if isinstance(view, np.ndarray) else view)
