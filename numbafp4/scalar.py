"""Encoding and decoding one value, inside your own `@njit` functions and `@cuda.jit` kernels.

Make the function outside the kernel, and call it inside:

    to_e2m1, from_e2m1 = scalar.encoder("e2m1"), scalar.decoder("e2m1")

    @cuda.jit
    def round_trip(x):
        i = cuda.grid(1)
        if i < len(x):
            x[i] = from_e2m1(to_e2m1(x[i]))

They also run in plain Python and in Numba's simulator. They use no special instructions, so they give
the same codes on every CPU and GPU: those of `numbafp4.encode` and `numbafp4.decode`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from numbafp4 import compat
from numbafp4.arithmetic import elements
from numbafp4.arithmetic.floats import FLOAT32, FLOAT64, exact_reader
from numbafp4.arithmetic.philox import random_field
from numbafp4.arithmetic.primitives import i32
from numbafp4.device.specialise import inline
from numbafp4.formats import ElementFormat, element_format
from numbafp4.ops.randomness import check_element_rounding

__all__ = ["decoder", "encoder", "random_bits"]

if compat.numba_cuda_version():
    compat.import_cuda()  # so that users' kernels compile on NumPy 2.5 as well


def encoder(format: Any, *, rounding: str = "nearest", saturate: bool = True) -> Callable[..., Any]:
    """Make `encode(x)`, which gives the uint8 code of a float or an integer, rounding it once.

    The options, and what happens to NaN, infinity and -0, are as for `numbafp4.encode`. With stochastic
    rounding the function is `encode(x, random)`, and reads the low 16 bits of `random` (8 for
    `"stochastic_fast"`).
    """
    element = element_format(format)
    return _encoder(element, rounding, check_element_rounding(element, rounding, saturate))


def decoder(format: Any) -> Callable[[Any], Any]:
    """Make `decode(code)`, which gives the exact float32 value. Bits above the format's are ignored."""
    return _decoder(element_format(format))


def random_bits(rounding: str) -> Callable[[Any, Any], Any]:
    """Make `draw(seed, position)`, which gives the library's random bits for the value at `position`.

    So `encode(x[i], draw(seed, i))` is `numbafp4.encode(x, ..., seed=seed)[i]`.
    """
    if rounding not in _DRAWS:
        raise ValueError(f"rounding must be 'stochastic' or 'stochastic_fast', not {rounding!r}")
    return _DRAWS[rounding]


def _draw(width: int) -> Callable[[Any, Any], Any]:
    @inline
    def draw(seed: Any, position: Any) -> Any:
        return random_field(np.int64(position), width, np.int64(np.uint64(seed)))

    return draw


_DRAWS = {mode: _draw(width) for mode, width in elements.RANDOM_BITS.items() if width}


@functools.cache
def _encoder(element: ElementFormat, rounding: str, saturate: bool) -> Callable[..., Any]:
    encode, mask = elements.encoder(element, rounding, saturate), (1 << elements.RANDOM_BITS[rounding]) - 1

    def encode_with_bits(x: Any, random: Any) -> Any:
        return np.uint8(encode(_narrowed(x), i32(random) & mask))

    def encode_value(x: Any) -> Any:
        return np.uint8(encode(_narrowed(x), 0))

    return inline(encode_with_bits) if mask else inline(encode_value)


@functools.cache
def _decoder(element: ElementFormat) -> Callable[[Any], Any]:
    @inline
    def decode(code: Any) -> Any:
        return elements.decoder(element)(i32(code) & 0xFF)

    return decode


def _narrowed(x: Any) -> Any:
    """A float32 that rounds as `x` does."""
    number = np.asarray(x)[()]
    with np.errstate(all="ignore"):
        return (
            exact_reader(number.dtype)(number)
            if number.itemsize == 8 or number.dtype.kind in "iu"
            else np.float32(x)
        )


@overload(_narrowed, jit_options={"forceinline": True}, strict=False, target="generic")
def _compiled_narrowed(x: Any) -> Any:
    is_integer = isinstance(x, types.Integer)
    read = exact_reader(np.dtype(np.int64) if is_integer else FLOAT64 if x == types.float64 else FLOAT32)
    return (lambda x: read(x)) if is_integer or x == types.float64 else (lambda x: np.float32(x))
