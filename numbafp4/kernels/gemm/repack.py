"""Rearranging packed weights into the atoms that `layout` describes. A thread makes a word."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import INFINITY, magnitude_bits
from numbafp4.arithmetic.packing import code_in_row
from numbafp4.arithmetic.primitives import Int, ceil_div, i32
from numbafp4.blocking import Blocking
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.formats import E4M3, E8M0
from numbafp4.kernels.gemm import repack_nibbles
from numbafp4.kernels.gemm.bases import fill_bases
from numbafp4.kernels.gemm.fp32_scales import fill_fp32_scales
from numbafp4.kernels.gemm.layout import (
    ATOM_K,
    ATOM_N,
    HEADER_BYTES,
    WARP_N,
    Codes,
    Layout,
    layout_of,
    pack_word,
)
from numbafp4.kernels.gemm.packed_rows import PackedRows, rows_of, scale_at
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.kernels.quant.casts import instruction_set
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import Items, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_STAGING_BYTES = 64 << 20


class Params(NamedTuple):
    source: PackedRows
    header: Annotated[Items, np.int32]
    words: Annotated[Items, np.int32]
    total: int64
    n: int64
    k_atoms: int64


@dataclass(frozen=True)
class Repack:
    """A channel past the last has a negative row."""

    codes: Codes
    launch_config = LaunchConfig(THREADS)

    @property
    def ordinary_scale(self) -> int:
        return 0x38 if self.codes.scale == E4M3 else 64 if self.codes.is_folded else 0

    @device
    def register(self, params: Params, row: Int, column: Int) -> Int:
        """Return the codes of one register. Those past the edges are zero, whatever the padding holds."""
        if row < 0 or column >= params.source.k:
            return i32(0)
        codes, element = self.codes, self.codes.element
        source, joined, is_void, flip = params.source, i32(0), False, 0
        # A folded scale has no sign and is never zero, so the codes take those on.
        if codes.folded is not None:
            scale = scale_at(source, row, column, self.ordinary_scale)
            is_void = (scale & 0x7F) in (0, 0x7F) if codes.scale == E4M3 else scale == 0xFF
            flip = 1 << element.bits - 1 if codes.scale == E4M3 and scale >> 7 else 0
        for i in range(0 if is_void else min(codes.bits // 2, source.k - column)):
            code = code_in_row(source.data, row * source.row_bytes, column + i, element.bits) ^ flip
            if element.has_nan and magnitude_bits(decoder(element)(code)) >= INFINITY:
                params.header[0] = 1
            joined = i32(joined | codes.store_code(code) << codes.bits * i)
        return joined

    @device
    def code_word(self, params: Params, expert: Int, first: Int, start: Int, index: Int) -> Int:
        """Return a word of the warp fragment whose first channel and column these are."""
        if self.codes.bits == 4:
            rows = _rows_of_lane(params.n, expert, first + index // 16 * 2)
            column = start + index % 2 * 32 + index // 2 % 2 * 8 + index // 4 % 4 * 2
            pairs = tuple(self.register(params, rows[i // 2], column + i % 2 * 16) for i in unrolled(4))
            return pack_word(*pairs) if rows[0] >= 0 else i32(0)
        rows = _rows_of_lane(params.n, expert, first + index % 32 // 4 * 2)
        return self.register(params, rows[index // 128], start + index // 32 % 4 * 16 + index % 4 * 4)

    @device
    def scale_word(self, params: Params, rows: tuple, start: Int, index: Int) -> Int:
        word = i32(0)
        for byte in range(4):
            column = start + (index * 2 + byte // 2) * self.codes.block
            scale = scale_at(params.source, rows[byte % 2], column, self.ordinary_scale)
            stored = self.codes.store_scale(scale)
            if self.codes.scale == E8M0 and scale + self.codes.placement >= 0xFF:
                params.header[0] = 1
            word = i32(word | stored << 8 * byte)
        return word


@inline
def _rows_of_lane(n: Int, expert: Int, channel: Int) -> tuple:
    return tuple(expert * n + channel + i if channel + i < n else -1 for i in unrolled(2))


@cuda.jit
def repack_words(spec: Repack, params: Params) -> None:
    atom_words, code_words = spec.codes.atom_bytes // 4, spec.codes.code_bytes // 4
    n_blocks = ceil_div(params.n, ATOM_N)
    for position in range(cuda.grid(1), params.total, cuda.gridsize(1)):
        # Neighbouring atoms here go along K, where the rows that they read continue.
        atom, in_atom = divmod(position, atom_words)
        (expert, n_block), k_atom = divmod(atom // params.k_atoms, n_blocks), atom % params.k_atoms
        fragment, index = divmod(in_atom, atom_words // 4)
        first = n_block * ATOM_N + fragment * WARP_N
        if spec.codes.scale is None or index < code_words:
            word = spec.code_word(params, expert, first, k_atom * ATOM_K, index)
        else:
            pair, index = divmod(index - code_words, spec.codes.scale_words)
            rows = _rows_of_lane(params.n, expert, first + 2 * pair)
            word = spec.scale_word(params, rows, k_atom * ATOM_K, index)
        params.words[((expert * params.k_atoms + k_atom) * n_blocks + n_block) * atom_words + in_atom] = word


def size_of(blocking: Blocking) -> int:
    return layout_of(blocking).nbytes


def repack(queue: Queue, packed: Packed, buffer: DeviceArray) -> None:
    """Fill the buffer. Host weights go up a few experts at a time, through one staging area."""
    layout, parts = layout_of(packed.blocking), [part for part in packed[1:] if part is not None]
    buffer = buffer.reinterpret((layout.nbytes,), np.uint8)
    if isinstance(packed.data, DeviceArray):
        resident = Packed(packed.blocking, *[contiguous(queue, part) for part in parts])
        # A fill is a launch that the next cannot overlap, and only the slow kernel or a flag needs these.
        if layout.codes.may_have_special_values or not _is_vectorized(queue, resident, layout):
            _clear(queue, layout, buffer)
        _repack_experts(queue, resident, layout, buffer, 0)
        return
    _clear(queue, layout, buffer)
    step = min(layout.experts, max(1, _STAGING_BYTES // max(packed.data[0].nbytes, 1)))
    staging = [queue.temporary((step, *part.shape[1:]), part.dtype.newbyteorder("=")) for part in parts]
    for first in range(0, layout.experts, step):
        pieces = [part[first : first + step] for part in parts]
        staged = [area.reinterpret(piece.shape) for area, piece in zip(staging, pieces, strict=True)]
        for area, piece in zip(staged, pieces, strict=True):
            queue.upload(area, piece)
        blocking = dataclasses.replace(packed.blocking, shape=(len(pieces[0]), *packed.blocking.shape[1:]))
        _repack_experts(queue, Packed(blocking, *staged), layout, buffer, first)


def _clear(queue: Queue, layout: Layout, buffer: DeviceArray) -> None:
    queue.fill(buffer[:HEADER_BYTES,], 0)
    queue.fill(buffer[layout.fp32_scales_start :,], 0)


def _is_vectorized(queue: Queue, packed: Packed, layout: Layout) -> bool:
    return bool(instruction_set(queue.gpu)) and repack_nibbles.can_serve(packed, layout.codes)


def _repack_experts(queue: Queue, packed: Packed, layout: Layout, buffer: DeviceArray, first: int) -> None:
    (experts, n, _), codes, channels = packed.blocking.shape, layout.codes, layout.n_blocks * ATOM_N
    start = HEADER_BYTES + first * layout.expert_bytes
    words = buffer.reinterpret((experts * layout.expert_bytes // 4,), np.int32, start)
    start = layout.fp32_scales_start + 4 * first * layout.expert_floats
    scales = buffer.reinterpret((experts, layout.spans + codes.has_bases, channels), np.float32, start)
    if _is_vectorized(queue, packed, layout):
        repack_nibbles.repack(queue, packed, layout, (buffer, words, scales))
    else:
        params = Params(rows_of(packed), buffer, words, words.size, n, layout.k_atoms)
        queue.launch(Kernel(repack_words, Repack(codes)), blocks_for(words.size, queue.gpu), params)
        if layout.span:
            fill_fp32_scales(
                queue, packed, codes.scale is None, codes.shortfall, scales, layout.spans * channels
            )
    if codes.has_bases:
        fill_bases(queue, packed, scales.reinterpret((experts, channels)))
