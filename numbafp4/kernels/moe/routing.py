"""Sorting tokens by expert, stably and with no float atomics, so that every run gives the same rows.

A *slot* is one of a token's choices. Its row is the number of slots that sort before it. A block of threads
counts those within the slot's chunk, adds what a table says of the other chunks, and copies the token there.
A single chunk needs no table, so a small batch takes one launch.
"""

import functools
import math

import numpy as np

from numbafp4.compat import SIMULATED, import_cuda
from numbafp4.device.specialise import inline
from numbafp4.kernels.grid import SHARED_REQUESTS, quotient
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.unroll import collect, for_each_group

cuda = import_cuda()

_LEAST_CHUNK, _THREADS = (8, 2) if SIMULATED else (1024, 128)
# Loads that a thread has in flight as it copies a token.
_LOADS = 6
_WORDS = pointer_to(np.int32)


@cuda.jit(device=True)
def _block_sum(own: int) -> int:
    for _ in range(SHARED_REQUESTS):
        total = cuda.shared.array(1, np.int32)
        if cuda.threadIdx.x == 0:
            total[0] = 0
        cuda.syncthreads()
    if own:
        cuda.atomic.add(total, 0, np.int32(own))
    cuda.syncthreads()
    return np.int64(total[0])  # type: ignore[return-value]


@functools.cache
def count_kernel(dtype: np.dtype) -> OldKernel:
    def count_chunks(
        ids: Items, table: Items, slots: int, chunk_size: int, chunks: int, experts: int
    ) -> None:
        """`table[e, chunk]` is the number of the chunk's slots whose expert is below `e`."""
        for _ in range(SHARED_REQUESTS):
            counts = cuda.shared.array(_THREADS, np.int32)
            cuda.syncthreads()
        group, thread = quotient(cuda.blockIdx.x, chunks), cuda.threadIdx.x
        first, chunk = group * _THREADS, cuda.blockIdx.x - group * chunks
        counts[thread] = 0
        cuda.syncthreads()
        for slot in range(chunk * chunk_size + thread, min((chunk + 1) * chunk_size, slots), _THREADS):
            expert = np.int64(ids[slot])
            if 0 <= expert < first + _THREADS - 1:
                cuda.atomic.add(counts, max(expert + 1 - first, 0), np.int32(1))
        cuda.syncthreads()
        below = 0
        for other in range(_THREADS):
            below += counts[other] if other <= thread else 0
        if first + thread <= experts:
            table[(first + thread) * chunks + chunk] = below

    return OldKernel(
        f"count chunks {dtype}", count_chunks, (pointer_to(dtype), _WORDS, *[INT64] * 4), _THREADS
    )


@inline
def _load_item(i: int, row: tuple) -> tuple:
    items, start, first, length = row
    return (items[start + first + i * _THREADS] if first + i * _THREADS < length else np.uint16(0),)


@inline
def _store_item(i: int, value: tuple, row: tuple) -> None:
    items, start, first, length = row
    if first + i * _THREADS < length:
        items[start + first + i * _THREADS] = value[0]


_load_items, _store_items = collect(_load_item, _LOADS), for_each_group(_store_item, 1, _LOADS)


@functools.cache
def gather_kernel(dtype: np.dtype, unit: np.dtype) -> OldKernel:
    def gather_tokens(
        x: Items,
        ids: Items,
        table: Items,
        tokens: Items,
        offsets: Items,
        places: Items,
        slots: int,
        chunk_size: int,
        chunks: int,
        top_k: int,
        experts: int,
        length: int,
    ) -> None:
        """Blocks past the last slot find the offsets."""
        slot, thread = np.int64(cuda.blockIdx.x), np.int64(cuda.threadIdx.x)
        is_offset = slot >= slots
        expert = slot - slots if is_offset else np.int64(ids[slot])
        # The token is on its way while its row is found.
        source = quotient(min(slot, slots - 1), top_k) * length
        items = _load_items((x, source, thread, length))
        if not 0 <= expert < experts + is_offset:
            if thread == 0:
                places[slot] = -1
            return
        chunk, before = 0 if is_offset else quotient(slot, chunk_size), 0
        for other in range(chunk * chunk_size + thread, min((chunk + 1) * chunk_size, slots), _THREADS):
            rival = np.int64(ids[other])
            before += int((chunks == 1) & (rival >= 0) & (rival < expert))
            before += int((rival == expert) & (other < slot) & (slot < slots))
        for other in range(thread, chunks if chunks > 1 else 0, _THREADS):
            before += table[(expert + int(other < chunk)) * chunks + other]
        row = _block_sum(before)
        if is_offset:
            if thread == 0:
                offsets[expert] = row
            return
        if thread == 0:
            places[slot] = row
        _store_items(items, (tokens, row * length, thread, length))
        for first in range(thread + _LOADS * _THREADS, length, _LOADS * _THREADS):
            _store_items(_load_items((x, source, first, length)), (tokens, row * length, first, length))

    parameters = (pointer_to(unit), pointer_to(dtype), _WORDS, pointer_to(unit), _WORDS, _WORDS, *[INT64] * 6)
    return OldKernel(f"gather {dtype} {unit}", gather_tokens, parameters, _THREADS)


def sort_by_expert(
    queue: Queue, x: DeviceArray, ids: DeviceArray, experts: int
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """The sorted tokens, their offsets, and each slot's row, or -1 if its id is out of range."""
    slots, row_bytes = ids.size, x.shape[-1] * x.dtype.itemsize
    tokens, places = queue.temporary((slots, x.shape[-1]), x.dtype), queue.temporary(ids.shape, np.int32)
    # A slot reads its chunk and a word for each other chunk, which this balances.
    chunk_size = slots if slots <= _LEAST_CHUNK else max(_LEAST_CHUNK // 4, math.isqrt(slots))
    chunks, offsets, table = -(-slots // chunk_size), queue.temporary((experts + 1,), np.int32), None
    if chunks > 1:
        table = queue.temporary((experts + 1, chunks), np.int32)
        blocks = (experts // _THREADS + 1) * chunks
        queue.launch(count_kernel(ids.dtype), blocks, ids, table, slots, chunk_size, chunks, experts)
    unit = np.dtype(np.uint16 if (x.pointer | row_bytes) % 8 else np.uint64)
    sizes = (slots, chunk_size, chunks, ids.shape[-1], experts, row_bytes // unit.itemsize)
    arrays = (x, ids, table, tokens, offsets, places)
    queue.launch(gather_kernel(ids.dtype, unit), slots + experts + 1, *arrays, *sizes)
    return tokens, offsets, places
