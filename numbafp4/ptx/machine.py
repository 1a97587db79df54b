"""The state that instruction models act on. A test supplies it to run kernel code with no GPU."""

from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np


class Thread(Protocol):
    """One modelled GPU thread."""

    index: int
    block: int
    blocks: int
    lane: int

    def exchange(self, value: Any) -> list[Any]:
        """Wait for the warp, and return every lane's value."""

    def meet(self, barrier: int, count: int) -> None:
        """Wait until `count` threads of the block have reached the barrier."""

    def memory(self, space: str, address: int, size: int) -> np.ndarray:
        """A writable view of `size` bytes of `"global"` or `"shared"` memory."""


current_thread: ContextVar[Thread] = ContextVar("current_thread")
