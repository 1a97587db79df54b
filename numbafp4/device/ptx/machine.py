"""The state that instruction models act on. A test supplies it to run kernel code with no GPU."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np


class Thread(Protocol):
    """One modelled GPU thread."""

    index: int
    block: int
    blocks: int
    lane: int
    copies: list[list[Any]]  # groups of asynchronous copies that have not landed; the last is still open

    def exchange(self, value: Any) -> list[Any]:
        """Wait for the warp, and return every lane's value."""

    def combine(self, value: Any, function: Callable[[list[Any]], Any]) -> Any:
        """`function(exchange(value))`, worked out once for the warp."""

    def meet(self, barrier: int, count: int) -> None:
        """Wait until `count` threads of the block have reached the barrier."""

    def memory(self, space: str, address: int, size: int) -> np.ndarray:
        """A writable view of `size` bytes of `"global"` or `"shared"` memory."""


current_thread: ContextVar[Thread] = ContextVar("current_thread")
