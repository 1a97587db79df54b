"""Sorting tokens by expert, stably and with no float atomics, so that every run gives the same rows.

A *slot* is one of a token's choices. Its row is the number of slots that sort before it. A block of threads
counts those within the slot's chunk, adds what a table says of the other chunks, and copies the token there.
A single chunk needs no table, so a small batch takes one launch.
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.primitives import Int, ceil_div
from numbafp4.compat import SIMULATED, import_cuda
from numbafp4.device.specialise import inline, registers, unrolled
from numbafp4.kernels.grid import SHARED_REQUESTS, udiv
from numbafp4.runtime.kernel import Items, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_LEAST_CHUNK, _THREADS = (8, 2) if SIMULATED else (1024, 128)
# A thread has this many loads in flight as it copies a token.
_LOADS = 6


class Slots(NamedTuple):
    ids: Annotated[Items, "id_dtype"]
    table: Annotated[Items, np.int32]  # [e, chunk]: how many of the chunk's slots have an expert below `e`
    total: int64
    chunk_size: int64
    chunks: int64
    experts: int64


class Params(NamedTuple):
    slots: Slots
    x: Annotated[Items, "word"]
    tokens: Annotated[Items, "word"]
    offsets: Annotated[Items, np.int32]
    places: Annotated[Items, np.int32]
    top_k: int64
    row_words: int64


@dataclass(frozen=True)
class Sort:
    id_dtype: np.dtype
    word: type[np.integer] = np.int64  # tokens are copied in these
    launch_config = LaunchConfig(_THREADS)


@cuda.jit
def count_chunks(spec: Sort, params: Slots) -> None:
    """Fill the table. A block takes one chunk, and an expert for each of its threads."""
    for _ in range(SHARED_REQUESTS):
        counts = cuda.shared.array(_THREADS, np.int32)
        cuda.syncthreads()
    group, thread = udiv(cuda.blockIdx.x, params.chunks), cuda.threadIdx.x
    first, chunk = group * _THREADS, cuda.blockIdx.x - group * params.chunks
    counts[thread] = 0
    cuda.syncthreads()
    start = chunk * params.chunk_size
    for slot in range(start + thread, min(start + params.chunk_size, params.total), _THREADS):
        expert = np.int64(params.ids[slot])
        if 0 <= expert < first + _THREADS - 1:
            cuda.atomic.add(counts, max(expert + 1 - first, 0), np.int32(1))
    cuda.syncthreads()
    below = 0
    for other in range(_THREADS):
        below += counts[other] if other <= thread else 0
    if first + thread <= params.experts:
        params.table[(first + thread) * params.chunks + chunk] = below


@cuda.jit
def gather_tokens(spec: Sort, params: Params) -> None:
    """Copy a slot's token to its row. Blocks past the last slot find the experts' offsets."""
    slots, slot, thread = params.slots, np.int64(cuda.blockIdx.x), np.int64(cuda.threadIdx.x)
    is_offset, words = slot >= slots.total, registers(_LOADS, spec.word)
    expert = slot - slots.total if is_offset else np.int64(slots.ids[slot])
    token = udiv(min(slot, slots.total - 1), params.top_k)
    _load_words(params, token, thread, words)  # the token is on its way while its row is found
    if not 0 <= expert < slots.experts + is_offset:
        if thread == 0:
            params.places[slot] = -1
        return
    row = _count_earlier_slots(slots, slot, expert, thread)
    if is_offset:
        if thread == 0:
            params.offsets[expert] = row
        return
    if thread == 0:
        params.places[slot] = row
    _store_words(params, row, thread, words)
    for first in range(thread + _LOADS * _THREADS, params.row_words, _LOADS * _THREADS):
        _load_words(params, token, first, words)
        _store_words(params, row, first, words)


@inline
def _count_earlier_slots(slots: Slots, slot: Int, expert: Int, thread: Int) -> Int:
    """Count with the whole block. A `slot` past the last sorts before all of its expert's."""
    ids, table, total, chunk_size, chunks, _ = slots
    chunk, own = udiv(slot, chunk_size) if slot < total else 0, 0
    for other in range(chunk * chunk_size + thread, min((chunk + 1) * chunk_size, total), _THREADS):
        rival = np.int64(ids[other])
        own += int((chunks == 1) & (rival >= 0) & (rival < expert))
        own += int((rival == expert) & (other < slot) & (slot < total))
    for other in range(thread, chunks if chunks > 1 else 0, _THREADS):
        own += table[(expert + int(other < chunk)) * chunks + other]
    for _ in range(SHARED_REQUESTS):
        block_sum = cuda.shared.array(1, np.int32)
        if thread == 0:
            block_sum[0] = 0
        cuda.syncthreads()
    if own:
        cuda.atomic.add(block_sum, 0, np.int32(own))
    cuda.syncthreads()
    return np.int64(block_sum[0])


@inline
def _load_words(params: Params, token: Int, first: Int, words: Items) -> None:
    for i in unrolled(_LOADS):
        column = first + i * _THREADS
        words[i] = params.x[token * params.row_words + column] if column < params.row_words else 0


@inline
def _store_words(params: Params, row: Int, first: Int, words: Items) -> None:
    for i in unrolled(_LOADS):
        if first + i * _THREADS < params.row_words:
            params.tokens[row * params.row_words + first + i * _THREADS] = words[i]


def sort_by_expert(
    queue: Queue, x: DeviceArray, ids: DeviceArray, experts: int
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Return the sorted tokens, their offsets, and each slot's row, or -1 if its id is out of range."""
    total, row_bytes = ids.size, x.shape[-1] * x.dtype.itemsize
    tokens, places = queue.temporary((total, x.shape[-1]), x.dtype), queue.temporary(ids.shape, np.int32)
    # A slot reads its chunk and a word for each other chunk, which this balances.
    chunk_size = total if total <= _LEAST_CHUNK else max(_LEAST_CHUNK // 4, math.isqrt(total))
    chunks, offsets = ceil_div(total, chunk_size), queue.temporary((experts + 1,), np.int32)
    table = queue.temporary((experts + 1, chunks), np.int32) if chunks > 1 else None
    slots = Slots(ids, table, total, chunk_size, chunks, experts)
    if chunks > 1:
        queue.launch(Kernel(count_chunks, Sort(ids.dtype)), ceil_div(experts + 1, _THREADS) * chunks, slots)
    word = np.uint16 if (x.pointer | row_bytes) % 8 else np.int64
    params = Params(slots, x, tokens, offsets, places, ids.shape[-1], row_bytes // word().itemsize)
    queue.launch(Kernel(gather_tokens, Sort(ids.dtype, word)), total + experts + 1, params)
    return tokens, offsets, places
