"""The typed operations that all arithmetic is built from.

The same Python gives different numbers on different targets: compiled integers widen to 64 bits,
NumPy's wrap, a bare float literal is a float64, and NVVM fuses `a * b + c`. So arithmetic keeps to
these rules, and is free of branches so that it also compiles for CPU vectors:

- Integers are signed 32-bit. Pass a result that may leave that range through `i32` before it is
  compared, shifted right or stored.
- Floats are float32, and meet only in `add`, `subtract`, `multiply` and `divide`, which round once.
- `select` takes the place of `if`.

The bodies below are what the simulator runs. They take NumPy arrays as well as scalars.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int32, int64, uint64
from numba.extending import overload

from numbafp4.compat import Function, import_cuda
from numbafp4.device.scalars import are_scalars, converts, prefers, reinterprets, selects
from numbafp4.device.specialise import inline

# A scalar, a NumPy array or a CPU vector, depending on the target.
Int = Any
Float = Any
Bool = Any

_INLINED = {"forceinline": True, "error_model": "numpy"}
# These scalars get short cuts, since going through arrays would take a third of the models' time.
_INTEGERS = {np.int64, int}


def _compiled(body: Callable[..., Any], target: str = "generic") -> Callable[[Function], Function]:
    """Give a primitive the body that it has for compiled scalars."""

    def choose(*operands: Any) -> Any:
        return body if are_scalars(*operands) else None

    def register(primitive: Function) -> Function:
        overload(primitive, jit_options=_INLINED, strict=False, target=target)(choose)
        return primitive

    return register


def _unfused(name: str) -> Callable[[Function], Function]:
    """On the GPU, call the libdevice function that NVVM may not fuse with its neighbours."""

    def choose(a: Any, b: Any) -> Any:
        operation = getattr(import_cuda().libdevice, name)
        return lambda a, b: operation(a, b)

    def register(primitive: Function) -> Function:
        overload(primitive, jit_options=_INLINED, strict=False, target="cuda")(choose)
        return primitive

    return register


@converts(int32, int32)
def i32(x: Int) -> Int:
    """Return the low 32 bits, signed."""
    if type(x) is np.int64 and -0x80000000 <= int(x) < 0x80000000:
        return x
    if type(x) in _INTEGERS:
        return np.int64((int(x) + 0x80000000 & 0xFFFFFFFF) - 0x80000000)
    return np.asarray(x).astype(np.int32).astype(np.int64)[()]


@converts(uint64, uint64)
def u64(x: Int) -> Int:
    """Return the low 64 bits.

    Only unsigned words may wrap, and one that meets a signed word makes a float.
    """
    return np.asarray(x).astype(np.uint64)[()]


@converts(int64, int64)
def i64(x: Int) -> Int:
    return np.asarray(x).astype(np.int64)[()]


@reinterprets(float32, int32)
def bits_of(x: Float) -> Int:
    return np.asarray(x, np.float32).view(np.int32).astype(np.int64)[()]


@reinterprets(int32, float32)
def float_of(bits: Int) -> Float:
    return np.asarray(bits).astype(np.int32).view(np.float32)[()]


@converts(int32, float32)
def to_float(x: Int) -> Float:
    return np.asarray(x).astype(np.float32)[()]


@converts(float32, int32)
def truncate(x: Float) -> Int:
    """Return the integer part of a float that fits 32 bits."""
    return np.asarray(x, np.float32).astype(np.int64)[()]


@selects
def select(condition: Bool, a: Any, b: Any) -> Any:
    if type(a) in _INTEGERS and type(b) in _INTEGERS and not isinstance(condition, np.ndarray):
        return np.int64(a if condition else b)
    return np.where(condition, a, b)[()]


@prefers("<")
def minimum(a: Int, b: Int) -> Int:
    """Return the lesser integer. Magnitudes are compared by their bits, which also orders NaN last."""
    return np.minimum(a, b)


@prefers(">")
def maximum(a: Int, b: Int) -> Int:
    return np.maximum(a, b)


@inline
def ceil_div(a: Int, b: Int) -> Int:
    return -(-a // b)


def _split_product(a: Int, b: Int) -> tuple[Int, Int]:
    product = np.uint64(np.uint32(a)) * np.uint64(np.uint32(b))
    return np.int32(product), np.int32(product >> np.uint64(32))


@_compiled(_split_product)
def multiply_wide(a: Int, b: Int) -> tuple[Int, Int]:
    """Return the low and the high word of the product of two words, read as unsigned."""
    wide = [np.asarray(word).astype(np.uint32).astype(np.uint64) for word in (a, b)]
    return i32(wide[0] * wide[1]), i32(wide[0] * wide[1] >> np.uint64(32))


@_unfused("fadd_rn")
@_compiled(lambda a, b: a + b, target="cpu")
def add(a: Float, b: Float) -> Float:
    with np.errstate(all="ignore"):
        return np.add(a, b, dtype=np.float32)


@_unfused("fsub_rn")
@_compiled(lambda a, b: a - b, target="cpu")
def subtract(a: Float, b: Float) -> Float:
    with np.errstate(all="ignore"):
        return np.subtract(a, b, dtype=np.float32)


@_unfused("fmul_rn")
@_compiled(lambda a, b: a * b, target="cpu")
def multiply(a: Float, b: Float) -> Float:
    with np.errstate(all="ignore"):
        return np.multiply(a, b, dtype=np.float32)


@_unfused("fdiv_rn")
@_compiled(lambda a, b: a / b, target="cpu")
def divide(a: Float, b: Float) -> Float:
    with np.errstate(all="ignore"):
        return np.divide(a, b, dtype=np.float32)
