"""Exact modular products."""

import math
from typing import Any

import numpy as np

from numbafp4.calls.plan import Plan
from numbafp4.calls.run import run
from numbafp4.ops.checks import check_modulus, integer_operand, integers, residue_dtype
from numbafp4.ops.placement import GPU_MULTIPLIES
from numbafp4.runtime.context import on_two_devices
from numbafp4.schemes import METHODS, Shape

# Host operands go to a GPU when each entry is used enough to repay its copy.
_GPU_SIDE = 32


def modmatmul(
    a: Any,
    b: Any,
    modulus: int,
    *,
    method: str = "auto",
    dtype: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """Return `a @ b mod modulus`, exactly, whatever the entries and the length of the sums.

    Args:
        a: Integers of any dtype and sign, or Python integers of any size. Shapes are as for `numpy.matmul`,
            so either operand may be a vector or a stack of matrices.
        b: Likewise.
        modulus: From 2 to 2**64 - 1, prime or not.
        method: `"auto"` is the fastest. `"base256"`, `"base128"`, `"crt"` and `"base13"` multiply matrices
            of small digits, and `"simt"` whole entries. All give the same result.
        dtype: The result's: any integer dtype that holds `modulus - 1`. None is int64, or else uint64.
        out: A contiguous array to hold the result, on `a`'s device.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. None is where the operands are, except that a large
            product of host arrays goes to a GPU if there is one.
        stream: The CUDA stream to work in; None is the current one of the operands' library.

    Returns:
        Residues from 0 to `modulus - 1`, where `a` was and as the same kind of array.
    """
    modulus = check_modulus(modulus)
    arrays = {"a": _reduced(a, "a", modulus), "b": _reduced(b, "b", modulus)}
    return run(_plan_modmatmul, arrays, (modulus, method, dtype, device), out, device, stream)


def _reduced(array: Any, name: str, modulus: int) -> Any:
    """Return the array with any of Python's integers reduced, since a plan cannot depend on their values."""
    is_python = isinstance(array, list | tuple | int) or getattr(array, "dtype", None) is np.dtype(object)
    return integers(array, name, modulus).view if is_python else array


def _plan_modmatmul(a: Any, b: Any, modulus: int, method: Any, dtype: Any, device: Any) -> Plan:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
    left, right, dtype = integer_operand(a, "a"), integer_operand(b, "b"), residue_dtype(dtype, modulus)
    stack, shape, result_shape = _shapes(left.view.shape, right.view.shape)
    if device is None and left.device is not None and right.device is None:
        raise on_two_devices(left, right)
    return Plan(
        [(result_shape, dtype)],
        lambda backend, a, b, out: backend.multiply_modular(a, b, stack, shape, modulus, method, out),
        worth_a_gpu=min(shape) >= _GPU_SIDE and math.prod(shape) >= GPU_MULTIPLIES,
        ignores_values=True,
    )


def _shapes(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], Shape, tuple[int, ...]]:
    """Return the shapes of the stack, of one product, and of the result."""
    shapes = f"a has shape {a} and b has shape {b}"
    if not a or not b:
        raise ValueError(f"{shapes}, but neither may be a scalar")
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    if a[-1] != b[-1 - len(columns)]:
        raise ValueError(f"{shapes}, but a must have as many columns as b has rows")
    try:
        stack = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"{shapes}, but their leading axes must broadcast") from None
    return stack, Shape(math.prod(rows), math.prod(columns), a[-1]), (*stack, *rows, *columns)
