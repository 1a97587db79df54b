"""Operations on scalars that compile straight to an LLVM instruction, on the CPU and the GPU.

Numba gives a call a result slot and a check for exceptions, even one that is inlined. Kernels use these
operations hundreds of times, so as calls they would be much of what LLVM has to read.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import lower_builtin, type_callable

from numbafp4.compat import Function

Decorator = Callable[[Function], Function]


def are_scalars(*operands: Any) -> bool:
    return all(isinstance(operand, types.Number | types.Boolean) for operand in operands)


def _operation(signature: Any, generate: Callable[..., Any]) -> Decorator:
    """Numba converts any scalar operands to the signature's types, before `generate` sees them."""

    def result_of(*operands: Any) -> Any:
        return signature if are_scalars(*operands) else None

    def define(function: Function) -> Function:
        # Numba reads the arity from the typer's signature.
        typers = (lambda a: result_of(a), lambda a, b: result_of(a, b))
        type_callable(function)(lambda context: typers[len(signature.args) - 1])
        lower_builtin(function, *signature.args)(generate)
        return function

    return define


def converts(source: Any, target: Any) -> Decorator:
    """Compile the function to a conversion of its operand to `source`, and then to `target`."""
    return _operation(
        target(source), lambda context, builder, _, x: context.cast(builder, *x, source, target)
    )


def reinterprets(source: Any, target: Any) -> Decorator:
    """Compile it to a conversion to `source`, whose bits are then read as `target`."""
    return _operation(
        target(source), lambda context, builder, _, x: builder.bitcast(*x, context.get_value_type(target))
    )


def prefers(comparison: str) -> Decorator:
    """Compile it to whichever of two 32-bit integers is "<" or ">" the other."""

    def generate(context: Any, builder: Any, _: Any, pair: Any) -> Any:
        first, second = pair
        return builder.select(builder.icmp_signed(comparison, second, first), second, first)

    return _operation(types.int32(types.int32, types.int32), generate)


def selects(function: Function) -> Function:
    """Compile it to `a if condition else b`, with no branch."""

    def typer_in(context: Any) -> Callable[..., Any]:
        def signature_of(condition: Any, a: Any, b: Any) -> Any:
            if not are_scalars(condition, a, b):
                return None
            kind = context.unify_types(types.unliteral(a), types.unliteral(b))
            return kind and kind(types.boolean, kind, kind)

        return signature_of

    type_callable(function)(typer_in)
    for kind in (types.Number, types.Boolean):
        lower_builtin(function, types.Boolean, kind, kind)(lambda _, builder, __, x: builder.select(*x))
    return function
