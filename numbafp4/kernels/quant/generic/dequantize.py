"""From codes and scales back to values, a value at a time."""

import functools

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import FLOAT32, writer
from numbafp4.arithmetic.packing import code_in_row
from numbafp4.arithmetic.primitives import i32
from numbafp4.arithmetic.scales import multiplier_for, scaled_value
from numbafp4.blocking import Blocking
from numbafp4.compat import import_cuda
from numbafp4.formats import BlockFormat
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.kernels.quant import convert
from numbafp4.kernels.quant.generic import hadamard
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


@functools.cache
def dequantize_kernel(format: BlockFormat, dtype: np.dtype) -> OldKernel:
    decode, multiplier_of, write = decoder(format.element), multiplier_for(format), writer(dtype)
    bits, has_global_scale = format.element.bits, format.has_global_scale

    def decode_blocks(
        data: Items,
        scales: Items,
        global_scales: Items,
        out: Items,
        count: int,
        rows: int,
        columns: int,
        row_bytes: int,
        height: int,
        width: int,
        down: int,
        across: int,
    ) -> None:
        for position in range(cuda.grid(1), count, cuda.gridsize(1)):
            row, column = divmod(position, columns)
            matrix = row // rows
            scale = scales[(matrix * down + row % rows // height) * across + column // width]
            multiplier = multiplier_of(
                i32(scale), global_scales[matrix] if has_global_scale else np.float32(1)
            )
            out[position] = write(
                scaled_value(decode(code_in_row(data, row * row_bytes, column, bits)), multiplier)
            )

    arrays = [
        pointer_to(d) for d in (np.uint8, np.int32 if format.scale is None else np.uint8, FLOAT32, dtype)
    ]
    return OldKernel(f"dequantize {format} {dtype}", decode_blocks, (*arrays, *[INT64] * 8), THREADS)


def dequantize(
    queue: Queue,
    parts: tuple[DeviceArray, DeviceArray, DeviceArray | None],
    blocking: Blocking,
    out: DeviceArray,
) -> None:
    """All the arrays are contiguous."""
    values = queue.temporary(out.shape, FLOAT32) if blocking.hadamard and out.dtype != FLOAT32 else out
    sizes = (out.size, blocking.rows, blocking.columns, blocking.data_shape[-1])
    tiling = (blocking.rows_per_scale, blocking.block_columns, blocking.scale_rows, blocking.blocks_across)
    kernel = dequantize_kernel(blocking.format, values.dtype)
    queue.launch(kernel, blocks_for(out.size, queue.gpu), *parts, values, *sizes, *tiling)
    if blocking.hadamard:
        hadamard.rotate(queue, values, back=True)
    if values is not out:
        convert.copy(queue, values, out)
