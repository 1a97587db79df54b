"""Compiling a loop for the CPU."""

from collections.abc import Callable
from typing import Any

from numbafp4.compat import cached_njit
from numbafp4.runtime import cache


def compiled(function: Callable[..., Any], *specialisation: object) -> Any:
    """A loop that releases the GIL and is cached on disk. `specialisation` is what its closure depends on."""
    return cached_njit(function, f"{function.__module__}.{function.__name__}{specialisation}", cache)
