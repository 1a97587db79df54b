"""From codes and scales back to values, a value at a time."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import FLOAT32, writer
from numbafp4.arithmetic.packing import code_in_row
from numbafp4.arithmetic.primitives import i32
from numbafp4.arithmetic.scales import multiplier_for, scaled_value
from numbafp4.compat import import_cuda
from numbafp4.formats import BlockFormat
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.kernels.quant import convert
from numbafp4.kernels.quant.generic import hadamard
from numbafp4.kernels.quant.generic.blocks import Blocks, block_of, scale_dtype
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


class Params(NamedTuple):
    data: Annotated[Items, np.uint8]
    scales: Annotated[Items, "scale_dtype"]
    global_scales: Annotated[Items, np.float32]
    out: Annotated[Items, "dtype"]
    row_bytes: int64
    blocks: Blocks


@dataclass(frozen=True)
class Dequantize(Strided):
    format: BlockFormat
    dtype: np.dtype

    scale_dtype = property(scale_dtype)


@cuda.jit
def dequantize_values(spec: Dequantize, params: Params) -> None:
    format, blocks = spec.format, params.blocks
    for position in range(cuda.grid(1), blocks.matrices * blocks.rows * blocks.columns, cuda.gridsize(1)):
        row, column = divmod(position, blocks.columns)
        global_scale = params.global_scales[row // blocks.rows] if format.has_global_scale else np.float32(1)
        multiplier = multiplier_for(format)(i32(params.scales[block_of(blocks, row, column)]), global_scale)
        code = code_in_row(params.data, row * params.row_bytes, column, format.element.bits)
        params.out[position] = writer(spec.dtype)(scaled_value(decoder(format.element)(code), multiplier))


def dequantize(queue: Queue, q: Packed, out: DeviceArray) -> None:
    """All the arrays are contiguous."""
    blocking = q.blocking
    values = queue.temporary(out.shape, FLOAT32) if blocking.hadamard and out.dtype != FLOAT32 else out
    blocks = Blocks.of(blocking)._replace(height=blocking.rows_per_scale, down=blocking.scale_rows)
    params = Params(q.data, q.scales, q.global_scale, values, blocking.data_shape[-1], blocks)
    launch_strided(queue, dequantize_values, Dequantize(blocking.format, values.dtype), out.size, params)
    if blocking.hadamard:
        hadamard.rotate(queue, values, back=True)
    if values is not out:
        convert.copy(queue, values, out)
