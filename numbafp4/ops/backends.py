"""Reaching the GPU kernels, which are not imported until a call needs them."""

import functools
import importlib
from typing import Any


@functools.cache
def kernels(module: str) -> Any:
    """A module of `numbafp4.kernels`. An import statement would cost a microsecond in every call."""
    return importlib.import_module(f"numbafp4.kernels.{module}")
