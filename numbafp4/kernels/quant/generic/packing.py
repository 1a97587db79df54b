"""Packing and unpacking rows of codes."""

import functools

import numpy as np

from numbafp4.arithmetic.packing import Packing, code_in_row
from numbafp4.arithmetic.primitives import i32
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import compiled
from numbafp4.formats import ElementFormat, packing_group
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_PARAMETERS = (pointer_to(np.uint8), pointer_to(np.uint8), INT64, INT64, INT64)


@functools.cache
def pack_kernel(element: ElementFormat) -> OldKernel:
    bits, group, store = element.bits, Packing(element).codes, compiled(Packing(element).store)

    def pack_groups(codes: Items, data: Items, count: int, columns: int, groups: int) -> None:
        for index in range(cuda.grid(1), count, cuda.gridsize(1)):
            row, first, word = index // groups, index % groups * group, i32(0)
            for i in range(min(group, columns - first)):
                word = i32(word | (i32(codes[row * columns + first + i]) & (1 << bits) - 1) << bits * i)
            store(data, index, word)

    return OldKernel(f"pack {bits}", pack_groups, _PARAMETERS, THREADS)


@functools.cache
def unpack_kernel(bits: int) -> OldKernel:
    def unpack_codes(data: Items, codes: Items, count: int, columns: int, row_bytes: int) -> None:
        for position in range(cuda.grid(1), count, cuda.gridsize(1)):
            codes[position] = code_in_row(data, position // columns * row_bytes, position % columns, bits)

    return OldKernel(f"unpack {bits}", unpack_codes, _PARAMETERS, THREADS)


def pack(queue: Queue, codes: DeviceArray, element: ElementFormat, data: DeviceArray) -> None:
    group_bytes = packing_group(element)[1]
    sizes = (data.size // group_bytes, codes.shape[-1], data.shape[-1] // group_bytes)
    queue.launch(
        pack_kernel(element), blocks_for(sizes[0], queue.gpu), contiguous(queue, codes), data, *sizes
    )


def unpack(queue: Queue, data: DeviceArray, element: ElementFormat, codes: DeviceArray) -> None:
    sizes = (codes.size, codes.shape[-1], data.shape[-1])
    blocks = blocks_for(codes.size, queue.gpu)
    queue.launch(unpack_kernel(element.bits), blocks, contiguous(queue, data), codes, *sizes)
