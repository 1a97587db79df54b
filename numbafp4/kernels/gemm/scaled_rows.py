"""Laying out quantised tokens as block-scaled multiplies take them.

A row has 128 bytes of codes for each k_tile, and then a word of scales for each multiply. A code has a byte
to itself, unless the multiply packs them: then byte `j` of a block of 16 has codes `j` and `j + 8`.
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.packing import code_in_row
from numbafp4.arithmetic.primitives import Int, ceil_div, i32
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.mma import Multiply
from numbafp4.device.specialise import device
from numbafp4.formats import E4M3, BlockFormat
from numbafp4.kernels.gemm.layout import K_TILE_BYTES, K_TILE_SCALE_BYTES
from numbafp4.kernels.gemm.packed_rows import PackedRows, rows_of, scale_at
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import Items, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_CODE_WORDS, _K_TILE_WORDS = K_TILE_BYTES // 4, (K_TILE_BYTES + K_TILE_SCALE_BYTES) // 4


class Params(NamedTuple):
    source: PackedRows
    words: Annotated[Items, np.int32]
    total: int64
    k_tiles: int64


@dataclass(frozen=True)
class ScaledRows:
    """The hardware's E4M3 scales have no sign, so the codes take it on."""

    format: BlockFormat
    types: Multiply
    launch_config = LaunchConfig(THREADS)

    @device
    def code(self, source: PackedRows, row: Int, column: Int) -> Int:
        bits = self.format.element.bits
        return code_in_row(source.data, row * source.row_bytes, column, bits) if column < source.k else i32(0)

    @device
    def code_byte(self, source: PackedRows, row: Int, index: Int) -> Int:
        if not self.types.is_packed:
            return self.code(source, row, index) << (2 if self.format.element.bits == 4 else 0)
        column = index // 8 * 16 + index % 8
        signs = 0x88 if self.format.scale == E4M3 and scale_at(source, row, column, 0) >> 7 else 0
        return (self.code(source, row, column) | self.code(source, row, column + 8) << 4) ^ signs

    @device
    def scale_byte(self, source: PackedRows, row: Int, index: Int) -> Int:
        depth, block = self.types.depth, self.types.block
        scale = scale_at(source, row, index // 4 * depth + index % 4 % (depth // block) * block, 0)
        return scale & 0x7F if self.format.scale == E4M3 else scale


@cuda.jit
def lay_out_rows(spec: ScaledRows, params: Params) -> None:
    for position in range(cuda.grid(1), params.total, cuda.gridsize(1)):
        row, index = divmod(position, params.k_tiles * _K_TILE_WORDS)
        word, past_codes = i32(0), index - params.k_tiles * _CODE_WORDS
        for i in range(4):
            if past_codes < 0:
                byte = spec.code_byte(params.source, row, 4 * index + i)
            else:
                byte = spec.scale_byte(params.source, row, 4 * past_codes + i)
            word = i32(word | byte << 8 * i)
        params.words[position] = word


def scaled_rows(queue: Queue, x: Packed, types: Multiply) -> DeviceArray:
    """Return the rows as bytes. The parts of `x` must be contiguous."""
    *leading, k = x.blocking.shape
    k_tiles = ceil_div(k, 4 * types.depth)
    rows = queue.temporary((math.prod(leading), 4 * k_tiles * _K_TILE_WORDS), np.uint8)
    kernel, words = Kernel(lay_out_rows, ScaledRows(x.blocking.format, types)), rows.size // 4
    queue.launch(kernel, blocks_for(words, queue.gpu), Params(rows_of(x), rows, words, k_tiles))
    return rows
