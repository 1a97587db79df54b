"""Rearranging packed MXFP4 weights into slabs."""

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.compat import import_cuda, inline
from numbafp4.kernels import slabs
from numbafp4.kernels.convert import contiguous
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.kernels.slabs import CODE_BYTES, HEADER_BYTES, NAN_SCALE, SLAB_BYTES, SLAB_K, STRIP
from numbafp4.runtime.kernel import INT64, Items, Kernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray, View

cuda = import_cuda()

_PADDING_SCALE = 127
_STAGING_BYTES = 64 << 20


@inline
def _scale(scales: Items, row: int, block: int, k: int) -> Int:
    """`row` is negative for a channel past the last."""
    if row < 0 or 32 * block >= k:
        return i32(_PADDING_SCALE)
    return i32(scales[row * ((k + 31) // 32) + block])


@inline
def _pair(data: Items, row: int, column: int, k: int, scale: Int) -> Int:
    """Two codes from an even `column` on; zero past the edges, whatever the caller's padding holds."""
    if row < 0 or column >= k or scale == NAN_SCALE:
        return i32(0)
    return i32(data[row * ((k + 1) // 2) + column // 2]) & (0xF if column + 1 == k else 0xFF)


def _repack(data: Items, scales: Items, header: Items, words: Items, count: int, n: int, k: int) -> None:
    strips, depth = (n + STRIP - 1) // STRIP, (k + SLAB_K - 1) // SLAB_K
    for index in range(cuda.grid(1), count, cuda.gridsize(1)):
        # Neighbouring warps go along K, where the rows that they read continue.
        thread, along = index % 128, index // 128 % depth
        strip, expert = index // 128 // depth % strips, index // 128 // depth // strips
        channel = strip * STRIP + thread // 4 * 2
        first = expert * n + channel if channel < n else -1
        second = first + 1 if channel + 1 < n else -1
        slab = ((expert * depth + along) * strips + strip) * (SLAB_BYTES // 4)
        stored = 0
        for block in range(2):
            scale0, scale1 = (
                _scale(scales, first, 2 * along + block, k),
                _scale(scales, second, 2 * along + block, k),
            )
            stored |= (slabs.store_scale(scale0) | slabs.store_scale(scale1) << 8) << 16 * block
            if min(slabs.store_scale(scale0), slabs.store_scale(scale1)) < slabs.SCALE_OFFSET:
                header[0] = 1
            for step in range(2 * block, 2 * block + 2):
                column = along * SLAB_K + 16 * step + thread % 4 * 2
                words[slab + 4 * thread + step] = slabs.pack_fragment(
                    _pair(data, first, column, k, scale0),
                    _pair(data, second, column, k, scale1),
                    _pair(data, first, column + 8, k, scale0),
                    _pair(data, second, column + 8, k, scale1),
                )
        if thread % 4 == 0:
            words[slab + CODE_BYTES // 4 + thread // 4] = i32(stored)


_BYTES, _WORDS = pointer_to(np.uint8), pointer_to(np.int32)
REPACK = Kernel("repack mxfp4", _repack, (_BYTES, _BYTES, _WORDS, _WORDS, INT64, INT64, INT64), THREADS)


def size_of(data: View, k: int) -> int:
    """The bytes of the buffer for `[experts, N, bytes]` weights."""
    return slabs.buffer_bytes(data.shape[0], data.shape[1], k)


def repack(queue: Queue, data: View, scales: View, k: int, buffer: DeviceArray) -> None:
    """Fill the buffer. Host weights go up a few experts at a time, through one staging area."""
    queue.zero(buffer.reinterpret((HEADER_BYTES,)))
    if isinstance(data, DeviceArray) or isinstance(scales, DeviceArray):
        data, scales = (contiguous(queue, queue.resident(part)) for part in (data, scales))
        _repack_experts(queue, data, scales, k, buffer, 0)
        return
    step = min(len(data), max(1, _STAGING_BYTES // max(data[0].nbytes, 1)))
    staging = [queue.temporary((step, *part.shape[1:]), np.uint8) for part in (data, scales)]
    for first in range(0, len(data), step):
        parts = [part[first : first + step] for part in (data, scales)]
        staged = [area.reinterpret(part.shape) for area, part in zip(staging, parts, strict=True)]
        for area, part in zip(staged, parts, strict=True):
            queue.upload(area, part)
        _repack_experts(queue, staged[0], staged[1], k, buffer, first)


def _repack_experts(
    queue: Queue, data: DeviceArray, scales: DeviceArray, k: int, buffer: DeviceArray, first_expert: int
) -> None:
    experts, n, _ = data.shape
    count = experts * slabs.slabs_of(k) * slabs.strips_of(n)
    words = buffer.reinterpret((count * SLAB_BYTES,), offset=slabs.buffer_bytes(first_expert, n, k))
    queue.launch(REPACK, blocks_for(128 * count, queue.gpu), data, scales, buffer, words, 128 * count, n, k)
