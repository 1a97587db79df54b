"""Reading an operand as `quantize` packs it, in the kernels that rearrange one."""

from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.primitives import Int, ceil_div, i32
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import span_of
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import Items


class PackedRows(NamedTuple):
    """There is a one-byte scale for each `block` of a row."""

    data: Annotated[Items, np.uint8]
    scales: Annotated[Items, np.uint8]
    k: int64
    row_bytes: int64
    block: int64
    row_scales: int64


def rows_of(packed: Packed) -> PackedRows:
    k, block = packed.blocking.shape[-1], span_of(packed.blocking)
    return PackedRows(packed.data, packed.scales, k, packed.data.shape[-1], block, ceil_div(k, block))


@inline
def scale_at(source: PackedRows, row: Int, column: Int, padding: Int) -> Int:
    """Return the scale of a code, or `padding` for a negative row or a column past the last."""
    if row < 0 or column >= source.k:
        return i32(padding)
    return i32(source.scales[row * source.row_scales + column // source.block])
