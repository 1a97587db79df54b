"""One adapter per array library, since the exchange protocols lose bfloat16 and the narrow types.

An adapter, and so its library, is imported only when a caller passes one of its arrays.
"""

import functools
import importlib
from typing import Any

from numbafp4.runtime.libraries.base import Library
from numbafp4.runtime.libraries.numpy import NUMPY

_ADAPTERS = {"torch": "torch", "cupy": "cupy", "jax": "jax", "jaxlib": "jax"}


def library_of(array: Any) -> Library:
    """Lists, scalars and everything else unknown go to NumPy."""
    return library_of_type(type(array))  # type: ignore[arg-type]


def numba_library() -> Library:
    return _adapter("numba")


@functools.cache
def library_of_type(kind: type) -> Library:
    if getattr(kind, "__cuda_ndarray__", False):
        return numba_library()
    for base in kind.__mro__:
        if name := _ADAPTERS.get(base.__module__.partition(".")[0]):
            return _adapter(name)
    return NUMPY


def _adapter(name: str) -> Library:
    return importlib.import_module(f"{__name__}.{name}").ADAPTER
