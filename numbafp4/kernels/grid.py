"""Sizing grids, and the index arithmetic that kernels find their work by."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, ceil_div, i32
from numbafp4.compat import SIMULATED
from numbafp4.device.ptx.architectures import FROM_HOPPER
from numbafp4.device.ptx.asynchronous import admit_next_kernel, wait_for_earlier_kernels
from numbafp4.device.specialise import device, inline
from numbafp4.runtime.kernel import Kernel, LaunchConfig
from numbafp4.runtime.queue import GPU, Queue

# The simulator starts an operating-system thread for each GPU thread.
THREADS = 4 if SIMULATED else 256

# Its threads race to create a shared array, and agree on it only when they ask again.
SHARED_REQUESTS = 2 if SIMULATED else 1

_BLOCKS_PER_MULTIPROCESSOR = 2 if SIMULATED else 64


class Strided:
    """The spec of a kernel whose threads stride over its items."""

    launch_config = LaunchConfig(THREADS)


@dataclass(frozen=True)
class Overlap:
    """Programmatic dependent launch, which hides the gap between two kernels where a GPU has it."""

    uses_pdl: bool

    @classmethod
    def on(cls, architecture: str | None) -> "Overlap":
        return cls(architecture in FROM_HOPPER)

    @device
    def wait(self) -> None:
        """Call this before touching global memory."""
        if self.uses_pdl:
            wait_for_earlier_kernels()
            admit_next_kernel()


@dataclass(frozen=True)
class Overlapping:
    """The spec of a kernel of the usual blocks that starts early."""

    overlap: Overlap

    @property
    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(THREADS, uses_pdl=self.overlap.uses_pdl)


def blocks_for(items: int, gpu: GPU) -> int:
    """Return enough blocks for an item a thread, up to a few waves."""
    return min(ceil_div(items, THREADS), _BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors)


def launch_strided(
    queue: Queue, function: Any, spec: Strided | Overlapping, items: int, params: tuple
) -> None:
    queue.launch(Kernel(function, spec), blocks_for(items, queue.gpu), params)


@inline
def udiv(a: Int, b: Int) -> Int:
    """Divide as unsigned 32-bit numbers, which is cheaper than Python's floor division."""
    return i32(np.uint32(a) // np.uint32(b))


@inline
def ceil_udiv(length: Int, size: Int) -> Int:
    return udiv(length + size - 1, size)
