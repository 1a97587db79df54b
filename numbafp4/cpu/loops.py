"""Compiling a loop for the CPU."""

import functools
from collections.abc import Callable
from typing import Any

from numbafp4.compat import cached_njit
from numbafp4.device.specialise import device, specialise
from numbafp4.runtime import cache


def compiled(function: Callable[..., Any], *specialisation: object) -> Any:
    """Return a loop that releases the GIL and is cached on disk, by what its closure depends on."""
    return cached_njit(function, f"{function.__module__}.{function.__name__}{specialisation}", cache)


def specialised(function: Callable[..., Any]) -> Any:
    """Compile a loop for each value of its first argument, which is static, like a kernel's spec."""
    source = device(function)
    loop_for = functools.cache(lambda spec: compiled(specialise(source, spec), spec))
    return lambda spec, *arguments: loop_for(spec)(*arguments)


def with_signature(function: Callable[..., Any], spec: Any, signature: Any) -> Any:
    """Compile a `@device` loop now, for one signature. Its read-only arrays then take writable ones too."""
    loop = compiled(specialise(function, spec), spec)
    loop.compile(signature)
    loop.disable_compile()
    return loop
