"""Each matrix's largest magnitude, which NVFP4's global scale comes from."""

from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import FLOAT32
from numbafp4.arithmetic.primitives import bits_of
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray, View


class Amax(NamedTuple):
    """The largest of `shares` floats for each matrix; or, with no `array`, the bits of one for all."""

    array: DeviceArray | None
    bits: int = 0
    shares: int = 1


def given_amax(queue: Queue, amax: View, matrices: tuple[int, ...]) -> Amax:
    """A number from the host is passed as an argument, so that the call can be captured in a graph."""
    if isinstance(amax, np.ndarray):
        if amax.size == 1:
            return Amax(None, int(bits_of(amax.reshape(()))))
        return Amax(queue.resident(np.broadcast_to(amax, matrices)))
    return Amax(contiguous(queue, amax.broadcast_to(matrices), FLOAT32))
