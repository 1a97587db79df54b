"""A call's arrays and options: as the key of its plan, and as the views that its work takes."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from numbafp4.formats import BlockFormat, ElementFormat
from numbafp4.operands import Packed
from numbafp4.quantized import PreparedWeights, QuantizedArray
from numbafp4.runtime.context import Operand
from numbafp4.runtime.libraries import library_of_type
from numbafp4.runtime.views import View

Argument = Operand | QuantizedArray | PreparedWeights | None
Identifier = Callable[[Any, list[Any]], Hashable]

_IMMUTABLE = (type(None), int, float, str, type, np.dtype, np.integer, np.bool_, BlockFormat, ElementFormat)


class _Identifiers(dict[type, Identifier]):
    """Maps each type to the function that does what `Library.identify` does for an array."""

    def __missing__(self, kind: type) -> Identifier:
        is_ours = issubclass(kind, QuantizedArray | PreparedWeights)
        self[kind] = kind._identify if is_ours else library_of_type(kind).identify  # type: ignore[attr-defined]
        return self[kind]


IDENTIFIERS = _Identifiers()


def is_immutable(option: Any) -> bool:
    """Say whether an option can be part of a key. A tensor that stands for an integer cannot."""
    kind = type(option)
    if kind is tuple:
        return all(map(is_immutable, option))
    return issubclass(kind, _IMMUTABLE) or (
        kind.__module__ == "torch" and kind.__name__ in ("dtype", "device")
    )


def argument_of(array: Any, name: str) -> Argument:
    is_plain = array is not None and not isinstance(array, QuantizedArray | PreparedWeights)
    return Operand(array, name) if is_plain else array


def operands_of(argument: Argument, name: str) -> list[Operand]:
    if argument is None:
        return []
    return [argument] if isinstance(argument, Operand) else argument._operands(name)


def assembled(argument: Argument, views: list[View]) -> View | Packed | None:
    """Return an argument as a backend takes it, given a view for each of its operands."""
    if argument is None:
        return None
    return views[0] if isinstance(argument, Operand) else argument._assembled(views)
