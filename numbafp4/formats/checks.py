"""Checking the plain values that formats and calls are made of."""

import operator
from typing import Any, Literal

Block = int | tuple[int, int] | Literal["row", "tensor"]


def checked_block(block: Any) -> Block:
    allowed = f"block must be a positive length, (rows, columns), 'row' or 'tensor', not {block!r}"
    if isinstance(block, str):
        if block not in ("row", "tensor"):
            raise ValueError(allowed)
        return "row" if block == "row" else "tensor"
    is_pair = isinstance(block, tuple | list)
    sizes = [check_integer(size, "block", allowed) for size in (block if is_pair else [block])]
    if len(sizes) != 1 + is_pair or min(sizes) < 1:
        raise ValueError(allowed)
    return (sizes[0], sizes[1]) if is_pair else sizes[0]


def check_integer(value: Any, name: str, message: str = "") -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(message or f"{name} must be an integer, not {value!r}")


def check_flag(value: Any, name: str) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)
