"""Quantised activations as block-scaled multiplies take them.

A row has 128 bytes of codes for each line, and then a word of scales for each multiply. A code has a byte to
itself, unless the multiply packs them: then byte `j` of a block of 16 has codes `j` and `j + 8`.
"""

import functools
import math
from typing import Any

import numpy as np

from numbafp4.arithmetic.packing import code_in_row
from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.mma import Multiply
from numbafp4.device.specialise import inline
from numbafp4.formats import ELEMENT_FORMATS
from numbafp4.kernels.gemm.layout import K_TILE_BYTES, K_TILE_SCALE_BYTES, span_of
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_CODE_WORDS, _SCALE_WORDS = K_TILE_BYTES // 4, K_TILE_SCALE_BYTES // 4


@functools.cache
def rows_kernel(types: Multiply) -> OldKernel:
    bits, is_packed, block, depth = ELEMENT_FORMATS[types.b].bits, types.is_packed, types.block, types.depth
    has_signs = types.scale == "e4m3"  # the hardware's scales have none, so the codes take them on

    @inline
    def scale_at(source: Any, column: int) -> Int:
        _, scales, row, k, _, width = source
        return i32(scales[row * ((k + width - 1) // width) + column // width]) if column < k else i32(0)

    @inline
    def code_at(source: Any, column: int) -> Int:
        data, _, row, k, row_bytes, _ = source
        return code_in_row(data, row * row_bytes, column, bits) if column < k else i32(0)

    @inline
    def code_byte(source: Any, index: int) -> Int:
        if not is_packed:
            return code_at(source, index) << (2 if bits == 4 else 0)
        column = index // 8 * 16 + index % 8
        signs = 0x88 if has_signs and scale_at(source, column) >> 7 else 0
        return (code_at(source, column) | code_at(source, column + 8) << 4) ^ signs

    @inline
    def scale_byte(source: Any, index: int) -> Int:
        scale = scale_at(source, index // 4 * depth + index % 4 % (depth // block) * block)
        return scale & 0x7F if has_signs else scale

    def lay_out_rows(
        data: Items, scales: Items, words: Items, count: int, lines: int, k: int, row_bytes: int, width: int
    ) -> None:
        for position in range(cuda.grid(1), count, cuda.gridsize(1)):
            row, index = divmod(position, lines * (_CODE_WORDS + _SCALE_WORDS))
            source, word, past = (data, scales, row, k, row_bytes, width), i32(0), index - lines * _CODE_WORDS
            for i in range(4):
                byte = code_byte(source, 4 * index + i) if past < 0 else scale_byte(source, 4 * past + i)
                word = i32(word | byte << 8 * i)
            words[position] = word

    arrays = [pointer_to(dtype) for dtype in (np.uint8, np.uint8, np.int32)]
    return OldKernel(f"scaled rows {types}", lay_out_rows, (*arrays, *[INT64] * 5), THREADS)


def scaled_rows(queue: Queue, x: Packed, types: Multiply) -> DeviceArray:
    """The parts of `x` are contiguous."""
    *leading, k = x.blocking.shape
    lines = -(-k // (4 * types.depth))
    rows = queue.temporary((math.prod(leading), lines * (K_TILE_BYTES + K_TILE_SCALE_BYTES)), np.uint8)
    sizes = (rows.size // 4, lines, k, x.data.shape[-1], span_of(x.blocking))
    queue.launch(rows_kernel(types), blocks_for(sizes[0], queue.gpu), x.data, x.scales, rows, *sizes)
    return rows
