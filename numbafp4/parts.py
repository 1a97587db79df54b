"""Checking the arrays that a QuantizedArray is made of."""

from typing import Any

import numpy as np

from numbafp4.blocking import Blocking, axis_last
from numbafp4.formats import ElementFormat, get_format, packing_group
from numbafp4.formats.checks import check_integer
from numbafp4.runtime.context import Operand, from_host, on_two_devices
from numbafp4.runtime.libraries import NUMPY, library_of


def is_numba(part: Operand) -> bool:
    """Numba's device arrays cannot be pickled, so they are stored as NumPy arrays."""
    return part.library.name == "Numba"


def as_bytes(part: Operand, element: ElementFormat | None) -> Operand:
    """Return a part as uint8, from that or its format's own dtype. With no `element` it is float32."""
    dtype = part.view.dtype
    expected = np.dtype(np.float32 if element is None else np.uint8)
    if dtype.newbyteorder("=") == expected:
        return part
    if element is not None and packed_element(dtype) == element:
        return Operand(part.library.as_bytes(part.array), part.name)
    raise TypeError(f"{part.name} has dtype {dtype}, but it must be {expected}")


def packed_element(dtype: np.dtype) -> ElementFormat | None:
    """Return the format whose packed bytes an array of this dtype holds, if there is one."""
    if dtype.names:
        return get_format(dtype.names[0]) if dtype.names == ("float4_e2m1fn_x2",) else None  # type: ignore[return-value]
    if dtype.name.startswith("float8_"):
        return get_format(dtype)  # type: ignore[return-value]
    return None


def kept(part: Operand) -> Any:
    if part.library is not NUMPY:
        return part.array
    assert isinstance(part.view, np.ndarray)
    frozen = part.view.view() if part.view.dtype.isnative else part.view.astype(np.float32)
    frozen.flags.writeable = False
    return frozen


def stored_shape(
    element: ElementFormat, data_shape: tuple[int, ...], shape: Any, axis: int
) -> tuple[int, ...]:
    """Return the values' shape with the block axis last."""
    if shape is None:
        codes, size = packing_group(element)
        if data_shape[-1] % size:
            raise ValueError(
                f"data has rows of {data_shape[-1]} bytes, but {element.name} packs in groups of {size}"
            )
        return (*data_shape[:-1], data_shape[-1] // size * codes)
    sizes = [check_integer(size, "each size in shape") for size in (shape if np.iterable(shape) else [shape])]
    if len(sizes) != len(data_shape) or min(sizes) < 0:
        raise ValueError(
            f"shape is {shape!r}, but it must have a size for each of data's {len(data_shape)} axes"
        )
    return tuple(sizes[i] for i in axis_last(axis, len(sizes)))


def bands_of(global_scale: Any, shape: tuple[int, ...]) -> int:
    own = list(np.shape(global_scale))
    has_bands = 0 < len(own) == len(shape) - 1 and 0 < own[-1] <= shape[-2]
    return own[-1] if has_bands and shape[-2] % own[-1] == 0 else 1


def checked_global_scale(value: Any, blocking: Blocking, data: Operand) -> Any:
    format, expected = blocking.format, blocking.global_scale_shape
    if not format.has_global_scale:
        if value is not None:
            raise ValueError(f"global_scale must be None for {format.name}: only NVFP4 has one")
        return None
    if value is None:
        raise ValueError(
            f"{format.name} needs a global_scale: the multiplier of each matrix, 1.0 if it has none"
        )
    if library_of(value) is NUMPY and not isinstance(value, np.ndarray):
        numbers = np.asarray(value)
        if numbers.dtype.kind not in "fiu":
            raise TypeError(f"global_scale must be a number for each matrix, not {value!r}")
        numbers = np.full(expected, numbers, np.float32) if numbers.ndim == 0 else numbers.astype(np.float32)
        value = from_host(numbers, data.device, data.library)
    part = as_bytes(Operand(value, "global_scale"), None)
    if part.view.shape != expected:
        raise ValueError(f"global_scale has shape {part.view.shape}, but one for each matrix is {expected}")
    if part.device != data.device:
        raise on_two_devices(data, part)
    return kept(part)
