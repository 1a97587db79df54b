"""Exact modular products."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from numbafp4.compat import SIMULATED
from numbafp4.cpu import modular as cpu
from numbafp4.ops.backends import kernels
from numbafp4.ops.checks import check_modulus, integers, residue_dtype
from numbafp4.ops.placement import GPU_MULTIPLIES
from numbafp4.runtime.site import Site, on_two_devices
from numbafp4.runtime.views import DeviceArray, is_contiguous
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
    """`a @ b mod modulus`, exactly, whatever the entries and the length of the sums.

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
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
    left, right, dtype = integers(a, "a", modulus), integers(b, "b", modulus), residue_dtype(dtype, modulus)
    stack, shape, result_shape = _shapes(left.view.shape, right.view.shape)
    if device is None and left.device is not None and right.device is None:
        raise on_two_devices(left, right)
    is_large = min(shape) >= _GPU_SIDE and math.prod(shape) >= GPU_MULTIPLIES and not SIMULATED
    with Site([left, right], device, stream, worth_a_gpu=is_large) as site:
        result = site.result(result_shape, dtype, out)
        if not math.prod((*stack, *shape)):
            site.queue.fill(result.view, 0) if site.on_gpu else result.view.fill(0)
        elif site.on_gpu:
            backend = kernels("modular.product")
            views = [backend.readable(site.queue, site.fetch(operand.view)) for operand in (left, right)]
            backend.multiply(
                site.queue, *_products(views[0], views[1], result.view, stack, shape), modulus, method
            )
        else:
            views = [site.fetch(operand.view) for operand in (left, right)]
            cpu.multiply(*_products(views[0], views[1], result.view, stack, shape), modulus, method)
        return result.deliver()


def _shapes(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], Shape, tuple[int, ...]]:
    """Of the stack, of one product, and of the result."""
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


def _products(
    a: Any, b: Any, out: Any, stack: tuple[int, ...], shape: Shape
) -> tuple[Iterator[tuple], Shape]:
    """Each product's three matrices, and their shape. A stack with one `b` becomes one product if it can."""
    a, b = a[None, :] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if b.ndim == 2 and is_contiguous(a):
        stack, shape = (), shape._replace(m=a.size // shape.k)
        a = _reshaped(a, (shape.m, shape.k))
    out = _reshaped(out, (*stack, shape.m, shape.n))

    def matrix(array: Any, index: tuple[int, ...]) -> Any:
        own = index[len(index) + 2 - array.ndim :]
        return array[tuple(i % size for i, size in zip(own, array.shape, strict=False))]

    return (tuple(matrix(array, index) for array in (a, b, out)) for index in np.ndindex(stack)), shape


def _reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    return array.reinterpret(shape) if isinstance(array, DeviceArray) else array.reshape(shape)
