"""Rearranging packed weights into slabs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.arithmetic.packing import code_in_row
from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.blocking import Blocking
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import compiled, inline
from numbafp4.formats import E4M3, E8M0
from numbafp4.kernels.gemm.fp32_scales import fill_factors
from numbafp4.kernels.gemm.layout import (
    ATOM_K,
    ATOM_N,
    HEADER_BYTES,
    WARP_N,
    Codes,
    Layout,
    layout_of,
    pack_fragment,
    span_of,
)
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_STAGING_BYTES = 64 << 20


def _readers(codes: Codes) -> tuple[Callable[..., Int], Callable[..., Int]]:
    """`scale_at(source, row, column)` and `codes_at(source, row, column)`: those of one register.

    `row` is negative for a channel past the last. Codes past the edges are zero, whatever the padding holds.
    """
    bits, has_scales, is_e4m3 = codes.element.bits, codes.scale is not None, codes.scale == E4M3
    sign, max_code, count = 1 << bits - 1, codes.element.max_code, 2 if bits == 4 else 4
    spacing, ordinary_scale = 4 if bits == 4 else 8, 0x38 if is_e4m3 else 64

    @inline
    def scale_at(source: Any, row: int, column: int) -> Int:
        _, scales, _, k, _, width = source
        if not has_scales or row < 0 or column >= k:
            return i32(ordinary_scale)
        return i32(scales[row * ((k + width - 1) // width) + column // width])

    @inline
    def codes_at(source: Any, row: int, column: int) -> Int:
        data, _, header, k, row_bytes, _ = source
        scale, joined = scale_at(source, row, column), i32(0)
        # A stored scale has no sign and is never zero, so the codes take those on.
        is_void = (scale & 0x7F) in (0, 0x7F) if is_e4m3 else scale == 0xFF
        for i in range(0 if row < 0 or is_void else min(count, k - column)):
            code = code_in_row(data, row * row_bytes, column + i, bits) ^ (
                sign if is_e4m3 and scale >> 7 else 0
            )
            if code & (sign - 1) > max_code:
                header[0] = 1
            joined = i32(joined | (code & (sign - 1) | (code & sign) << spacing - bits) << spacing * i)
        return joined

    return scale_at, codes_at


@functools.cache
def repack_kernel(codes: Codes) -> OldKernel:
    (scale_at, codes_at), store_scale = _readers(codes), compiled(codes.store_scale)
    quarter_words, code_words = codes.fragment_bytes // 4, codes.code_bytes // 4
    slab_words, scale_words = 4 * quarter_words, max(codes.scale_words, 1)
    block, is_narrow = codes.block, codes.element.bits == 4
    small_from = codes.placement if codes.scale == E8M0 else 0

    @inline
    def code_word(source: Any, rows: Any, start: int, index: int) -> Int:
        first, second = rows
        if is_narrow:
            near = start + index % 4 * 16 + index // 4 % 4 * 2
            low = codes_at(source, first, near), codes_at(source, second, near)
            return pack_fragment(*low, codes_at(source, first, near + 8), codes_at(source, second, near + 8))
        return codes_at(
            source, rows[index % 2], start + index // 128 * 32 + index % 4 // 2 * 16 + index // 4 % 4 * 4
        )

    @inline
    def scale_word(source: Any, rows: Any, start: int, index: int) -> Int:
        word = i32(0)
        for byte in range(4):
            stored = store_scale(scale_at(source, rows[byte % 2], start + (index * 2 + byte // 2) * block))
            if stored < small_from:
                source[2][0] = 1
            word = i32(word | stored << 8 * byte)
        return word

    def repack_words(
        data: Items,
        scales: Items,
        header: Items,
        words: Items,
        count: int,
        n: int,
        k: int,
        depth: int,
        row_bytes: int,
        width: int,
    ) -> None:
        strips, source = (n + ATOM_N - 1) // ATOM_N, (data, scales, header, k, row_bytes, width)
        for position in range(cuda.grid(1), count, cuda.gridsize(1)):
            # Neighbouring slabs here go along K, where the rows that they read continue.
            in_slab, along = position % slab_words, position // slab_words % depth
            quarter, index = divmod(in_slab, quarter_words)
            expert, strip = divmod(position // slab_words // depth, strips)
            pair = index % 128 // 16 if index < code_words else (index - code_words) // scale_words
            channel = strip * ATOM_N + quarter * WARP_N + 2 * pair
            rows = (
                expert * n + channel if channel < n else -1,
                expert * n + channel + 1 if channel + 1 < n else -1,
            )
            if index < code_words:
                word = code_word(source, rows, along * ATOM_K, index)
            else:
                word = scale_word(source, rows, along * ATOM_K, (index - code_words) % scale_words)
            words[((expert * depth + along) * strips + strip) * slab_words + in_slab] = word

    arrays = [pointer_to(dtype) for dtype in (np.uint8, np.uint8, np.int32, np.int32)]
    return OldKernel(f"repack {codes}", repack_words, (*arrays, *[INT64] * 6), THREADS)


def size_of(blocking: Blocking) -> int:
    return layout_of(blocking).nbytes


def repack(queue: Queue, packed: Packed, buffer: DeviceArray) -> None:
    """Fill the buffer. Host weights go up a few experts at a time, through one staging area."""
    layout, parts = layout_of(packed.blocking), [part for part in packed[1:] if part is not None]
    queue.fill(buffer.reinterpret((HEADER_BYTES,)), 0)
    queue.fill(
        buffer.reinterpret((layout.nbytes - layout.fp32_scales_start,), offset=layout.fp32_scales_start), 0
    )
    if isinstance(packed.data, DeviceArray):
        _repack_experts(
            queue, Packed(packed.blocking, *[contiguous(queue, part) for part in parts]), layout, buffer, 0
        )
        return
    step = min(layout.experts, max(1, _STAGING_BYTES // max(packed.data[0].nbytes, 1)))
    staging = [queue.temporary((step, *part.shape[1:]), part.dtype.newbyteorder("=")) for part in parts]
    for first in range(0, layout.experts, step):
        pieces = [part[first : first + step] for part in parts]
        staged = [area.reinterpret(piece.shape) for area, piece in zip(staging, pieces, strict=True)]
        for area, piece in zip(staged, pieces, strict=True):
            queue.upload(area, piece)
        blocking = dataclasses.replace(packed.blocking, shape=(len(pieces[0]), *packed.blocking.shape[1:]))
        _repack_experts(queue, Packed(blocking, *staged), layout, buffer, first)


def _repack_experts(queue: Queue, packed: Packed, layout: Layout, buffer: DeviceArray, first: int) -> None:
    (experts, n, k), codes, channels = packed.blocking.shape, layout.codes, layout.n_blocks * ATOM_N
    start = HEADER_BYTES + first * layout.expert_bytes
    words = buffer.reinterpret((experts * layout.expert_bytes // 4,), np.int32, start)
    sizes = (words.size, n, k, layout.k_atoms, packed.data.shape[-1], span_of(packed.blocking))
    queue.launch(
        repack_kernel(codes),
        blocks_for(words.size, queue.gpu),
        packed.data,
        packed.scales,
        buffer,
        words,
        *sizes,
    )
    if layout.span:
        per_expert = layout.spans * channels
        factors = buffer.reinterpret(
            (experts * per_expert,), np.float32, layout.fp32_scales_start + 4 * first * per_expert
        )
        fill_factors(queue, packed, codes.scale is None, codes.shortfall, factors, (per_expert, channels))
