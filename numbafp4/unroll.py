"""Loops that are unrolled in Python, because a tuple stays in registers only under constant indices."""

import functools
from collections.abc import Callable
from typing import Any

from numbafp4.device.specialise import inline


@functools.cache
def for_each_group(step: Callable[..., None], size: int, groups: int) -> Callable[[tuple, Any], None]:
    """`run(values, context)` calls `step(i, values[i * size : (i + 1) * size], context)` for each group."""
    calls = [f"step({i}, values[{i * size}:{(i + 1) * size}], context)" for i in range(groups)]
    return _define("values, context", calls, step=step)


@functools.cache
def map_groups(step: Callable[..., tuple], size: int, groups: int) -> Callable[[tuple, Any], tuple]:
    """The same, and `run` returns the tuples that `step` does, joined."""
    calls = [f"step({i}, values[{i * size}:{(i + 1) * size}], context)" for i in range(groups)]
    return _define("values, context", ["return " + " + ".join(calls)], step=step)


@functools.cache
def map_values(step: Callable[[Any, Any], Any], count: int) -> Callable[[tuple, Any], tuple]:
    """`run(values, context)` returns `step(value, context)` for each of `count` values."""
    calls = [f"step(values[{i}], context)," for i in range(count)]
    return _define("values, context", [f"return ({' '.join(calls)})"], step=step)


@functools.cache
def reduce_values(step: Callable[[Any, Any], Any], count: int) -> Callable[[Any, tuple], Any]:
    """`run(state, values)` sets `state = step(state, value)` for each of `count` values."""
    calls = [f"state = step(state, values[{i}])" for i in range(count)]
    return _define("state, values", [*calls, "return state"], step=step)


@functools.cache
def collect(step: Callable[..., tuple], count: int) -> Callable[[Any], tuple]:
    """`run(context)` joins the tuples that `step(i, context)` returns for each `i` below `count`."""
    calls = [f"step({i}, context)" for i in range(count)]
    return _define("context", ["return " + " + ".join(calls)], step=step)


@functools.cache
def fold(step: Callable[..., Any], count: int) -> Callable[[Any, Any], Any]:
    """`run(state, context)` sets `state = step(i, state, context)` for each `i` below `count`."""
    calls = [f"state = step({i}, state, context)" for i in range(count)]
    return _define("state, context", [*calls, "return state"], step=step)


def _define(parameters: str, statements: list[str], **names: Any) -> Callable[..., Any]:
    scope = {"__name__": __name__, **names}
    exec("\n    ".join([f"def unrolled({parameters}):", *statements]), scope)
    return inline(scope["unrolled"])
