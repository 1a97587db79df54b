"""Turning prepared weights back into packed ones, of the same values.

Three kinds of bytes differ, since `repack` drops them: the codes under a zero or NaN scale, the sign of a
one-byte scale, which moves to its codes, and a row's padding.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.primitives import Int, i32, multiply
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import device
from numbafp4.kernels.gemm.layout import ATOM_K, ATOM_N, HEADER_BYTES, Codes, layout_of, span_of
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


class Params(NamedTuple):
    words: Annotated[Items, np.int32]
    floats: Annotated[Items, np.float32]
    data: Annotated[Items, np.uint8]
    scales: Annotated[Items, np.uint8]
    out_floats: Annotated[Items, np.float32]
    experts: int64
    n: int64
    k: int64
    n_blocks: int64
    k_atoms: int64
    row_bytes: int64
    row_scales: int64
    block: int64
    spans: int64
    float_rows: int64  # of an expert's float32 scales, or its bands
    rows_per_float: int64


@dataclass(frozen=True)
class ReadBack(Strided):
    codes: Codes

    @device
    def atom(self, params: Params, row: Int, column: Int) -> tuple[Int, Int]:
        """Return the word at which a weight's atom starts, and its channel there."""
        expert, channel = divmod(row, params.n)
        atom = (expert * params.k_atoms + column // ATOM_K) * params.n_blocks + channel // ATOM_N
        return HEADER_BYTES // 4 + atom * (self.codes.atom_bytes // 4), channel % ATOM_N

    @device
    def code(self, params: Params, row: Int, column: Int) -> Int:
        if column >= params.k:
            return i32(0)
        atom, channel = self.atom(params, row, column)
        return self.codes.read_code(params.words, atom, channel, column % ATOM_K)


@cuda.jit
def read_back_parts(spec: ReadBack, params: Params) -> None:
    codes, first, step, rows = spec.codes, cuda.grid(1), cuda.gridsize(1), params.experts * params.n
    for index in range(first, rows * params.row_bytes, step):
        row, byte = divmod(index, params.row_bytes)
        column, shift = divmod(8 * byte, codes.element.bits)
        word = i32(0)
        for i in range(8 // codes.element.bits + 2 * (8 % codes.element.bits > 0)):
            word = i32(word | spec.code(params, row, column + i) << codes.element.bits * i)
        params.data[index] = word >> shift & 0xFF
    if codes.scale is not None:
        for index in range(first, rows * params.row_scales, step):
            row, column = index // params.row_scales, index % params.row_scales * params.block
            atom, channel = spec.atom(params, row, column)
            stored = codes.read_scale(params.words, atom, channel, column % ATOM_K)
            params.scales[index] = codes.restore_scale(stored)
    for index in range(first, params.experts * params.float_rows * params.spans, step):
        (expert, line), span = divmod(index // params.spans, params.float_rows), index % params.spans
        source = (expert * params.spans + span) * params.n_blocks * ATOM_N + line * params.rows_per_float
        params.out_floats[index] = multiply(params.floats[source], codes.per_shortfall)


def read_back(queue: Queue, buffer: DeviceArray, out: Packed) -> None:
    """The blocking of `out` has an axis of experts, and is one that `can_read_back`."""
    blocking, layout = out.blocking, layout_of(out.blocking)
    floats = buffer.reinterpret(
        (layout.experts * layout.expert_floats,), np.float32, layout.fp32_scales_start
    )
    if blocking.format.scale:
        parts, lines = (out.scales, out.global_scale), (blocking.bands, blocking.band_rows)
    else:
        parts, lines = (None, out.scales), (blocking.scale_rows, blocking.rows_per_scale)
    sizes = (
        *blocking.shape,
        layout.n_blocks,
        layout.k_atoms,
        blocking.data_shape[-1],
        blocking.blocks_across,
    )
    params = Params(buffer, floats, out.data, *parts, *sizes, span_of(blocking), layout.spans, *lines)  # type: ignore[call-arg]
    launch_strided(queue, read_back_parts, ReadBack(layout.codes), out.data.size, params)
