"""Moving scales to and from other libraries' layouts."""

import functools
import math

import numpy as np

from numbafp4.arithmetic.swizzles import Layout
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import compiled
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


@functools.cache
def swizzle_kernel(layout: Layout, to_swizzled: bool) -> OldKernel:
    position_of = compiled(layout.position)

    def move_scales(
        plain: Items, swizzled: Items, count: int, rows: int, columns: int, matrix_size: int
    ) -> None:
        for index in range(cuda.grid(1), count, cuda.gridsize(1)):
            row, column = divmod(index, columns)
            position = row // rows * matrix_size + position_of(row % rows, column, rows, columns)
            if to_swizzled:
                swizzled[position] = plain[index]
            else:
                plain[index] = swizzled[position]

    parameters = (pointer_to(np.uint8), pointer_to(np.uint8), INT64, INT64, INT64, INT64)
    return OldKernel(f"swizzle {layout} {to_swizzled}", move_scales, parameters, THREADS)


def rearrange(
    queue: Queue, plain: DeviceArray, swizzled: DeviceArray, layout: Layout, to_swizzled: bool
) -> None:
    rows, columns = plain.shape[-2:]
    if to_swizzled and swizzled.size > plain.size:
        queue.fill(swizzled, 0)
    arrays = (contiguous(queue, plain), contiguous(queue, swizzled))
    sizes = (plain.size, rows, columns, math.prod(layout.shape(rows, columns)))
    queue.launch(swizzle_kernel(layout, to_swizzled), blocks_for(plain.size, queue.gpu), *arrays, *sizes)
