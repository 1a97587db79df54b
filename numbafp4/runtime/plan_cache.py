"""The cache that holds every operation's plans."""

import contextlib
import os
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")

# Counted in plans and their launches, each of which takes a few kilobytes.
CAPACITY = 4096


class PlanCache(dict[Hashable, Any]):
    """It starts again when it is full, so that a hit costs no bookkeeping and needs no lock."""

    used = 0

    def clear(self) -> None:
        super().clear()
        self.used = 0

    def keep(self, key: Hashable, plan: Any, size: int) -> None:
        if self.used + size > CAPACITY:
            self.clear()
        self[key] = plan
        self.used += size


SHARED = PlanCache()
current: ContextVar[PlanCache] = ContextVar("plans", default=SHARED)


@contextlib.contextmanager
def overridden(setting: ContextVar[Value], value: Value) -> Iterator[Value]:
    """Change a setting that plans depend on. Calls inside share no plans with calls outside."""
    setting_token, cache_token = setting.set(value), current.set(PlanCache())
    try:
        yield value
    finally:
        current.reset(cache_token)
        setting.reset(setting_token)


if hasattr(os, "register_at_fork"):  # A forked child cannot launch what its parent loaded.
    os.register_at_fork(after_in_child=SHARED.clear)
