"""Sizing grids, and the index arithmetic that kernels find their work by."""

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.compat import SIMULATED
from numbafp4.device.specialise import inline
from numbafp4.runtime.queue import GPU

# The simulator starts an operating-system thread for each GPU thread.
THREADS = 4 if SIMULATED else 256

# Its threads race to create a shared array, and agree on it only when they ask again.
SHARED_REQUESTS = 2 if SIMULATED else 1

_BLOCKS_PER_MULTIPROCESSOR = 2 if SIMULATED else 64


def blocks_for(items: int, gpu: GPU) -> int:
    """For a kernel that strides over its work: enough blocks for an item a thread, up to a few waves."""
    return min(-(-items // THREADS), _BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors)


@inline
def quotient(a: Int, b: Int) -> Int:
    """Of unsigned 32-bit numbers, which is cheaper than Python's floor division."""
    return i32(np.uint32(a) // np.uint32(b))


@inline
def pieces(length: Int, size: Int) -> Int:
    return quotient(length + size - 1, size)
