"""Checks of dtypes that several public functions share."""

import functools
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT_DTYPES
from numbafp4.quantized import QuantizedArray
from numbafp4.runtime.site import Operand

_FLOATS = frozenset(FLOAT_DTYPES)


def numbers(array: Any, name: str) -> Operand:
    """An array of floats of 16 to 64 bits, integers or booleans."""
    if isinstance(array, QuantizedArray):
        raise TypeError(f"{name} must be an array of numbers, not a QuantizedArray: dequantize it first")
    operand = Operand(array, name)
    dtype = operand.view.dtype
    if dtype not in _FLOATS and dtype.kind not in "iub" and dtype.newbyteorder("=") not in _FLOATS:
        hint = ": decode it first" if dtype.name.startswith(("float4", "float6", "float8")) else ""
        raise TypeError(
            f"{name} has dtype {dtype}, but it must hold floats of 16 to 64 bits, or integers{hint}"
        )
    return operand


def float_dtype(dtype: Any, name: str = "dtype", allowed: tuple[np.dtype, ...] = FLOAT_DTYPES) -> np.dtype:
    """A float dtype, spelled as NumPy, ml_dtypes, PyTorch or JAX spell it."""
    try:
        found = _as_numpy(dtype)
    except (TypeError, ValueError):
        found = None
    if found is None or found not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(map(str, allowed))}, not {dtype!r}")
    return found


@functools.lru_cache(maxsize=64)
def _as_numpy(dtype: Any) -> np.dtype | None:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype == "bfloat16":
        return BFLOAT16
    return None if dtype is None else np.dtype(dtype)
