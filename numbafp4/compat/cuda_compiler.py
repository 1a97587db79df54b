"""Running numba-cuda's compiler with no GPU, and without the work that our kernels do not need.

Each change to Numba lasts for one call and is made under its compiler lock, so other code never sees it.
"""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numba
from numba.core.types.functions import BaseFunction

from numbafp4.compat import import_cuda, uninterrupted

# They serve closures, `with`, `raise`, literal unrolling and record arrays, which our kernels do not use.
# "ir_legalization" must stay: it ends variables' lives, and without that CUDA 13 leaves some loops rolled.
_NEEDLESS_PASSES = {
    "ir_processing",
    "with_lifting",
    "inline_closure_likes",
    "Rewrite dynamic raises",
    "make_function_op_code_to_jit_function",
    "find_literally",
    "literal_unroll",
    "LiteralPropagation",
    "nopython_rewrites",
}
_resolved_calls: dict[tuple, tuple[Any, Any]] = {}


def compile_ptx(
    function: Callable[..., None], parameters: list[Any], cc: tuple, bounds: tuple[int, int]
) -> str:
    """Compile a kernel for compute capability `cc` and launch `bounds`, with or without a GPU."""
    cuda = import_cuda()
    dispatcher, compiler = (
        importlib.import_module(f"numba.cuda.{name}") for name in ("dispatcher", "compiler")
    )
    with (
        uninterrupted(),  # Numba makes millions of objects, and a full collection walks the caller's too.
        _wrapped(dispatcher, "get_current_device", _pretending(cc)),
        _wrapped(BaseFunction, "get_call_type", _remembering),
        _wrapped(compiler.CUDACompiler, "define_pipelines", _shortening),
    ):
        return cuda.compile_ptx(function, numba.void(*parameters), cc=cc, launch_bounds=bounds)[0]


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _pretending(cc: tuple) -> Callable[[Any], Any]:
    """Numba asks the current GPU what to compile each device function for."""
    device, compiling = SimpleNamespace(compute_capability=cc[:2]), threading.get_ident()
    return lambda original: lambda: device if threading.get_ident() == compiling else original()


def _remembering(resolve: Callable[..., Any]) -> Callable[..., Any]:
    """Numba searches its templates anew for every call and operator, on every round of type inference.

    It would also compile each device function again for each architecture, though the LLVM is the same.
    """

    def get_call_type(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
        key = function, context, *arguments, *dict(keywords).items()
        if key not in _resolved_calls:
            signature = resolve(function, context, arguments, keywords)
            _resolved_calls[key] = signature, function.get_impl_key(signature)
        # Compiling the same function for the CPU replaces this entry, which lowering reads.
        signature, function._impl_keys[signature.args] = _resolved_calls[key]
        return signature

    return get_call_type


def _shortening(define: Callable[..., Any]) -> Callable[..., Any]:
    """Leave out needless passes, except from a user's functions and Numba's own."""

    def define_pipelines(compiler: Any) -> list[Any]:
        (pipeline,) = define(compiler)
        if str(compiler.state.func_id.modname).startswith("numbafp4."):
            pipeline.passes = [step for step in pipeline.passes if step[0].name() not in _NEEDLESS_PASSES]
            pipeline.finalize()
        return [pipeline]

    return define_pipelines
