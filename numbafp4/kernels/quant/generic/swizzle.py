"""Moving scales to and from other libraries' layouts."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.swizzles import Layout
from numbafp4.compat import import_cuda
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


class Params(NamedTuple):
    plain: Annotated[Items, np.uint8]
    swizzled: Annotated[Items, np.uint8]
    total: int64
    rows: int64
    columns: int64
    matrix_size: int64


@dataclass(frozen=True)
class Swizzle(Strided):
    layout: Layout
    to_swizzled: bool


@cuda.jit
def move_scales(spec: Swizzle, params: Params) -> None:
    plain, swizzled, total, rows, columns, matrix_size = params
    for index in range(cuda.grid(1), total, cuda.gridsize(1)):
        row, column = divmod(index, columns)
        position = row // rows * matrix_size + spec.layout.position(row % rows, column, rows, columns)
        if spec.to_swizzled:
            swizzled[position] = plain[index]
        else:
            plain[index] = swizzled[position]


def rearrange(
    queue: Queue, plain: DeviceArray, swizzled: DeviceArray, layout: Layout, to_swizzled: bool
) -> None:
    rows, columns = plain.shape[-2:]
    if to_swizzled and swizzled.size > plain.size:
        queue.fill(swizzled, 0)
    arrays = (contiguous(queue, plain), contiguous(queue, swizzled))
    params = Params(*arrays, plain.size, rows, columns, math.prod(layout.shape(rows, columns)))
    launch_strided(queue, move_scales, Swizzle(layout, to_swizzled), plain.size, params)
