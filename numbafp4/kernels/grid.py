"""Sizing the grids of kernels that stride over their work."""

from numbafp4.compat import SIMULATED
from numbafp4.runtime.queue import GPU

# The simulator starts an operating-system thread for each GPU thread.
THREADS = 4 if SIMULATED else 256

_BLOCKS_PER_MULTIPROCESSOR = 2 if SIMULATED else 64


def blocks_for(items: int, gpu: GPU) -> int:
    """Enough blocks of THREADS for an item a thread, up to a few waves."""
    return min(-(-items // THREADS), _BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors)
