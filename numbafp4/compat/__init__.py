"""Numba's internals and version workarounds. Nothing outside this package reaches past Numba's public API."""

import contextlib
import functools
import gc
import importlib
import importlib.metadata
import math
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import numba
import numpy as np
from numba.core import caching, compiler, compiler_lock, serialize

Function = TypeVar("Function", bound=Callable[..., Any])

SIMULATED = bool(numba.config.ENABLE_CUDASIM)

_importing = threading.Lock()

if hasattr(os, "register_at_fork"):  # A child would wait for ever on the lock of a thread that was compiling.
    _lock = compiler_lock.global_compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Numba's compiler lock, and put off garbage collection."""
    with compiler_lock.global_compiler_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@functools.cache
def numba_cuda_version() -> str | None:
    """Plain Numba has an old `numba.cuda` of its own, so a working import proves nothing."""
    try:
        return importlib.metadata.version("numba-cuda")
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def import_cuda() -> Any:
    """Import `numba.cuda`, ready to compile on any NumPy."""
    with _importing:
        # numba-cuda 0.30 registers np.row_stack, which NumPy 2.5 removed.
        lent = not hasattr(np, "row_stack")
        if lent:
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            cuda = importlib.import_module("numba.cuda")
            if numba_cuda_version() and not SIMULATED:
                importlib.import_module("numba.cuda.np.arrayobj")
        finally:
            if lent:
                del vars(np)["row_stack"]
    return cuda


def lower_on_gpu(function: Callable[..., Any], signature: Any, generate: Callable[..., Any]) -> None:
    """Compile GPU calls of `function` to what `generate(context, builder, signature, arguments)` builds."""
    if SIMULATED or not numba_cuda_version():
        return
    import_cuda()
    templates = importlib.import_module("numba.cuda.typing.templates")
    declarations = importlib.import_module("numba.cuda.cudadecl").registry
    template = templates.make_concrete_template(function.__name__, function, [signature])
    declarations.register_global(function, numba.types.Function(template))
    importlib.import_module("numba.cuda.cudaimpl").registry.lower(function, *signature.args)(generate)


def array_fields(pointer: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> list[int]:
    """The 64-bit arguments in which a kernel takes an array. The first two are for Python's own objects."""
    return [0, 0, math.prod(shape), itemsize, pointer, *shape, *strides]


def simulated_memory(array: Any) -> np.ndarray:
    """Return the host memory behind one of the simulator's device arrays."""
    return array._ary


class Store(Protocol):
    def load(self, key: str) -> bytes | None: ...

    def save(self, key: str, content: bytes) -> None: ...


def cached_njit(function: Callable[..., Any], name: str, store: Store) -> Any:
    """Return `@njit(nogil=True)` with machine code kept in `store`, under a `name` that tells closures apart.

    Numba's own `cache=True` misses edits to helpers in other files.
    """
    # Symbols are named after the function, and cached ones from different processes must not clash.
    function.__qualname__ = name
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    dispatcher._cache = _StoredCode(name, store)
    return dispatcher


def address_of(dispatcher: Any) -> int:
    """Return where the machine code of a function's one signature starts, in Numba's own convention."""
    (result,) = dispatcher.overloads.values()
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def entry_point_of(dispatcher: Any) -> Callable[..., Any]:
    """Return a function's one signature, which calls reach with no check of their arguments' types."""
    (result,) = dispatcher.overloads.values()
    return result.entry_point


class _StoredCode(caching.NullCache):
    def __init__(self, name: str, store: Store) -> None:
        self.name, self.store = name, store

    def key(self, signature: Any, codegen: Any) -> str:
        return f"{self.name} {signature} {codegen.magic_tuple()} {numba.config.BOUNDSCHECK}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        content = self.store.load(self.key(signature, context.codegen()))
        return content and compiler.CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            self.store.save(self.key(signature, result.codegen), serialize.dumps(result._reduce()))
