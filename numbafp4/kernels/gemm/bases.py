"""Finding each MXFP4 channel's *base*: the power of two that it is divided by, to be decoded to E5M2.

The base takes the channel's largest scale to 2**13. The decoder is exact for the 27 scales from there down,
and for blocks of zeros under any. A channel with other blocks is *wide*, and its base is stored as -1.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.primitives import Int, float_of, i32, maximum, minimum
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.packed_rows import PackedRows, rows_of
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_TOP, _SCALES = 13, 27
_WIDE, _NAN = np.float32(-1), 0xFF
# Stored scales under this are out of order, when they are read as signed.
_LEAST_SCALE = 2


class Params(NamedTuple):
    source: PackedRows
    bases: Annotated[Items, np.float32]
    rows: int64
    n: int64
    pitch: int64


@dataclass(frozen=True)
class Bases(Strided):
    """The kernel has no variants."""


@cuda.jit
def find_bases(spec: Bases, params: Params) -> None:
    for row in range(cuda.grid(1), params.rows, cuda.gridsize(1)):
        low, high = _scale_range(params.source, row, False)
        if not _fits(low, high):  # only now are the codes worth reading
            low, high = _scale_range(params.source, row, True)
        expert, channel = divmod(row, params.n)
        params.bases[expert * params.pitch + channel] = (
            float_of(high - _TOP << 23) if _fits(low, high) else _WIDE
        )


@inline
def _fits(low: Int, high: Int) -> bool:
    return low >= _LEAST_SCALE and high < _NAN and high - low < _SCALES


@inline
def _scale_range(source: PackedRows, row: Int, skips_zeros: bool) -> tuple[Int, Int]:
    low, high = i32(_NAN), i32(_TOP + 1)  # so that the base is a normal float
    for block in range(source.row_scales):
        scale = i32(source.scales[row * source.row_scales + block])
        if not skips_zeros or scale == _NAN or _has_values(source, row, block):
            low, high = minimum(low, scale), maximum(high, scale)
    return low, high


@inline
def _has_values(source: PackedRows, row: Int, block: Int) -> bool:
    joined = i32(0)
    for byte in range(block * source.block // 2, min((block + 1) * source.block // 2, source.row_bytes)):
        joined = i32(joined | source.data[row * source.row_bytes + byte])
    return joined & 0x77 != 0


def fill_bases(queue: Queue, packed: Packed, out: DeviceArray) -> None:
    """`out` has a row for each expert."""
    experts, n, _ = packed.blocking.shape
    params = Params(rows_of(packed), out, experts * n, n, out.shape[1])
    launch_strided(queue, find_bases, Bases(), params.rows, params)
