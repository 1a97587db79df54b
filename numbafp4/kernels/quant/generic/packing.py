"""Packing and unpacking rows of codes."""

from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.packing import Packing, code_in_row
from numbafp4.compat import import_cuda
from numbafp4.formats import ElementFormat
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


class Params(NamedTuple):
    codes: Annotated[Items, np.uint8]
    data: Annotated[Items, np.uint8]
    total: int64  # of the groups to pack, or of the codes to unpack
    columns: int64
    row_bytes: int64


class Pack(Packing, Strided):
    pass


@cuda.jit
def pack_groups(spec: Pack, params: Params) -> None:
    for index in range(cuda.grid(1), params.total, cuda.gridsize(1)):
        row, group = divmod(index, params.row_bytes // spec.nbytes)
        first = group * spec.codes
        spec.pack(params.codes, row * params.columns + first, params.columns - first, params.data, index)


@cuda.jit
def unpack_codes(spec: Pack, params: Params) -> None:
    for position in range(cuda.grid(1), params.total, cuda.gridsize(1)):
        row, column = divmod(position, params.columns)
        params.codes[position] = code_in_row(params.data, row * params.row_bytes, column, spec.element.bits)


def pack(queue: Queue, codes: DeviceArray, element: ElementFormat, data: DeviceArray) -> None:
    spec = Pack(element)
    params = Params(contiguous(queue, codes), data, data.size // spec.nbytes, codes.shape[-1], data.shape[-1])
    launch_strided(queue, pack_groups, spec, params.total, params)


def unpack(queue: Queue, data: DeviceArray, element: ElementFormat, codes: DeviceArray) -> None:
    params = Params(codes, contiguous(queue, data), codes.size, codes.shape[-1], data.shape[-1])
    launch_strided(queue, unpack_codes, Pack(element), codes.size, params)
