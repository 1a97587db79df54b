"""Checks that several public functions share."""

import functools
import sys
import warnings
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT_DTYPES
from numbafp4.formats.checks import check_integer
from numbafp4.quantized import QuantizedArray
from numbafp4.runtime.context import Operand

_FLOATS = frozenset(FLOAT_DTYPES)


def operand_of(array: Any, name: str) -> Operand:
    """Return an argument that has to be an array. `run` leaves None and the library's classes as they are."""
    return array if isinstance(array, Operand) else Operand(array, name)


def type_name(argument: Any) -> str:
    return type(argument.array if isinstance(argument, Operand) else argument).__name__


def numbers(array: Any, name: str) -> Operand:
    """Check for an array of floats of 16 to 64 bits, integers or booleans."""
    if isinstance(array, QuantizedArray):
        raise TypeError(f"{name} must be an array of numbers, not a QuantizedArray: dequantize it first")
    operand = operand_of(array, name)
    dtype = operand.view.dtype
    if dtype not in _FLOATS and dtype.kind not in "iub" and dtype.newbyteorder("=") not in _FLOATS:
        hint = ": decode it first" if dtype.name.startswith(("float4", "float6", "float8")) else ""
        raise TypeError(
            f"{name} has dtype {dtype}, but it must hold floats of 16 to 64 bits, or integers{hint}"
        )
    return operand


def float_dtype(dtype: Any, name: str = "dtype", allowed: tuple[np.dtype, ...] = FLOAT_DTYPES) -> np.dtype:
    """Return a float dtype, spelled as NumPy, ml_dtypes, PyTorch or JAX spell it."""
    found = _dtype_or_none(dtype)
    if found is None or found not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(map(str, allowed))}, not {dtype!r}")
    return found


def check_modulus(modulus: Any) -> int:
    modulus = check_integer(modulus, "modulus")
    if not 2 <= modulus < 1 << 64:
        shown = modulus if abs(modulus) < 1 << 256 else f"a number of {modulus.bit_length()} bits"
        raise ValueError(f"modulus must be from 2 to 2**64 - 1, not {shown}")
    return modulus


def integers(array: Any, name: str, modulus: int) -> Operand:
    """Check for an array of integers or booleans. Python integers that no dtype holds are reduced here."""
    operand = Operand(array, name)
    view = operand.view
    if view.dtype.kind == "O" or (view.dtype.kind == "f" and isinstance(array, list | tuple)):
        items = np.array(array, object)  # NumPy makes floats of lists with both -1 and 2**63
        if all(isinstance(item, int | np.integer) for item in items.flat):
            reduced = np.array([int(item) % modulus for item in items.flat], np.uint64)
            return Operand(reduced.reshape(items.shape), name)
    return integer_operand(operand, name)


def integer_operand(array: Any, name: str) -> Operand:
    operand = operand_of(array, name)
    if (dtype := operand.view.dtype).kind not in "iub":
        raise TypeError(f"{name} has dtype {dtype}, but it must hold integers: floats may have lost digits")
    return operand


def residue_dtype(dtype: Any, modulus: int) -> np.dtype:
    if dtype is None:
        return np.dtype(np.int64 if modulus <= 1 << 63 else np.uint64)
    found = _dtype_or_none(dtype)
    if found is None or found.kind not in "iu" or not found.isnative:
        raise TypeError(f"dtype must be an integer dtype, not {dtype!r}")
    if np.iinfo(found).max < modulus - 1:
        narrowest = np.min_scalar_type(modulus - 1)
        raise ValueError(
            f"dtype {found} cannot hold residues up to {modulus - 1}; {narrowest} is the narrowest that can"
        )
    return found


def _dtype_or_none(dtype: Any) -> np.dtype | None:
    try:
        return _as_numpy(dtype)
    except (TypeError, ValueError):
        return None


@functools.lru_cache(maxsize=64)
def _as_numpy(dtype: Any) -> np.dtype | None:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype == "bfloat16":
        return BFLOAT16
    return None if dtype is None else np.dtype(dtype)


_warned: set[str] = set()


def warn_of_lost_gradient(function: str, *arrays: Any) -> None:
    """Say once that the result is cut off from autograd. It is called by the public function itself."""
    for array in arrays:
        if getattr(array, "requires_grad", False) and function not in _warned:
            torch = sys.modules["torch"]
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                _warned.add(function)
                advice = f"use numbafp4.torch.{function}, or detach its inputs"
                warnings.warn(f"numbafp4.{function} gives no gradient: {advice}", stacklevel=3)
