"""Encoding, decoding and packing single elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.backend import AnyBackend
from numbafp4.calls.plan import Plan
from numbafp4.calls.run import run
from numbafp4.formats import BlockFormat, ElementFormat, element_format, get_format, packed_length
from numbafp4.formats.checks import check_integer
from numbafp4.ops.checks import float_dtype, numbers, operand_of
from numbafp4.ops.randomness import check_element_rounding, check_rounding, check_seed
from numbafp4.rounding import Rounding
from numbafp4.runtime.context import Operand
from numbafp4.runtime.views import View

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
    """Return one uint8 code for each value, in `x`'s shape. The exact input is rounded once, float64 too.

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
    options = (format, rounding, saturate, seed is not None, offset)
    arrays = {"x": x, "random_bits": random_bits}
    return run(_plan_encode, arrays, options, out, device, stream, check_seed(seed))


def _plan_encode(
    x: Any, random_bits: Any, format: Any, rounding: str, saturate: Any, has_seed: bool, offset: Any
) -> Plan:
    element, shape = element_format(format), numbers(x, "x").view.shape
    saturate = check_element_rounding(element, rounding, saturate)
    offset, draws = check_rounding(rounding, has_seed, offset, random_bits, shape)

    def work(backend: AnyBackend, x: View, bits: View | None, out: View, seed: int = 0) -> None:
        backend.encode(x, element, Rounding(rounding, seed, offset, bits), saturate, out)

    return Plan([(shape, _BYTES)], work, takes_seed=draws)


def decode(
    codes: Any,
    format: Any = None,
    *,
    dtype: Any = np.float32,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """Return the value of each code: exact in float32, and a plain cast of that in another `dtype`.

    Args:
        codes: Integer codes, one to an item; or an array of an ml_dtypes or PyTorch narrow float type,
            whose `format` need not be named. PyTorch's packed FP4 gives two values for each item.
            Codes on a GPU must be uint8, and bits above the format's are ignored there.
        format: An element format, such as `"e4m3"`.
        dtype: bfloat16, float16, float32 or float64.

    `out`, `device` and `stream` are as for `encode`.
    """
    return run(_plan_decode, {"codes": codes}, (format, dtype), out, device, stream)


def _plan_decode(codes: Any, format: Any, dtype: Any) -> Plan:
    dtype, source = float_dtype(dtype), operand_of(codes, "codes")
    own, shape, check = source.view.dtype, source.view.shape, None
    is_packed = own.names == ("float4_e2m1fn_x2",)
    if is_packed or own.name.startswith(("float4_", "float6_", "float8_")):
        element = element_format("e2m1" if is_packed else own)
        if format is not None and element_format(format) != element:
            raise ValueError(f"codes is an array of {element.name}, but format is {format!r}")
    elif format is None:
        raise TypeError(f"format must be given for codes of dtype {own}")
    else:
        element = element_format(format)
        check = _code_checker(source, element.bits, element.name)
    if is_packed:
        shape = (*shape[:-1], 2 * (shape or (1,))[-1])

    def work(backend: AnyBackend, codes: View, out: View) -> None:
        codes = check(codes) if check else codes.view(_BYTES)
        if is_packed:
            pairs, codes = codes if codes.ndim else codes[None,], backend.temporary(shape, _BYTES)
            backend.unpack(pairs, element, codes)
        backend.decode(codes, element, out)

    return Plan([(shape, dtype)], work)


def pack(codes: Any, format: Any, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """Pack codes along the last axis, lowest bits first: two to a byte, or four 6-bit codes to three.

    Each row is padded with zero codes to a whole group. 8-bit codes are copied. `format` may be a block
    format. `out`, `device` and `stream` are as for `encode`.
    """
    return run(_plan_pack, {"codes": codes}, (format,), out, device, stream)


def _plan_pack(codes: Any, format: Any) -> Plan:
    element, source = _element_of(format), operand_of(codes, "codes")
    check = _code_checker(source, element.bits, element.name)
    *leading, length = _rows_of(source)
    shape = (*leading, packed_length(element, length))
    return Plan([(shape, _BYTES)], lambda backend, codes, out: backend.pack(check(codes), element, out))


def unpack(
    data: Any, format: Any, length: int, *, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """Undo `pack`, for rows of `length` codes."""
    return run(_plan_unpack, {"data": data}, (format, length), out, device, stream)


def _plan_unpack(data: Any, format: Any, length: Any) -> Plan:
    element, source, length = _element_of(format), operand_of(data, "data"), check_integer(length, "length")
    check = _code_checker(source, 8, "a byte")
    *leading, size = _rows_of(source)
    if length < 0 or packed_length(element, length) != size:
        raise ValueError(
            f"length is {length}, but that many {element.name} codes do not pack into data's {size} bytes"
        )
    shape = (*leading, length)
    return Plan([(shape, _BYTES)], lambda backend, data, out: backend.unpack(check(data), element, out))


def _element_of(format: Any) -> ElementFormat:
    found = get_format(format)
    return found.element if isinstance(found, BlockFormat) else found


def _rows_of(operand: Operand) -> tuple[int, ...]:
    if not operand.view.shape:
        raise ValueError(f"{operand.name} is a scalar, but it must have an axis to pack along")
    return operand.view.shape


def _code_checker(codes: Operand, bits: int, holder: str) -> Callable[[Any], View]:
    """Check the dtype of codes, and return the function that checks their values if they are on the host."""
    name, dtype, is_on_host = codes.name, codes.view.dtype, codes.device is None
    if not is_on_host and dtype != _BYTES:
        raise TypeError(f"{name} has dtype {dtype}, but on a GPU it must be uint8")
    # An empty list has a float dtype.
    may_be_wrong = is_on_host and codes.view.size and (dtype != _BYTES or bits < 8)
    if may_be_wrong and dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {dtype}, but it must hold integers, normally uint8")

    def checked(view: Any) -> View:
        for extreme in (view.max(), view.min() if dtype.kind == "i" else 0) if may_be_wrong else ():
            if not 0 <= int(extreme) < 1 << bits:
                raise ValueError(f"{name} holds {extreme}, but {holder} has codes 0 to {(1 << bits) - 1}")
        return view

    return checked
