"""Sorting tokens by expert, stably and with no float atomics, so that every run gives the same rows.

A *slot* is one of a token's choices. Its row is the number of slots that sort before it. A few threads
count those within the slot's chunk, and add what a table says of the other chunks.
A single chunk needs no table, so a small batch takes one launch.
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.primitives import Int, ceil_div, i32, minimum
from numbafp4.compat import SIMULATED, import_cuda
from numbafp4.device.specialise import inline, registers, unrolled
from numbafp4.kernels.grid import SHARED_REQUESTS, Overlap, udiv
from numbafp4.runtime.kernel import Items, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_LEAST_CHUNK, _THREADS = (8, 2) if SIMULATED else (1024, 128)
# A thread has this many loads in flight as it copies a token, and as it counts.
_LOADS, _BATCH = 6, 4
# Slots share about this many threads, which is one wave of a large GPU.
_WAVE = 1 << 17


class Slots(NamedTuple):
    ids: Annotated[Items, "id_dtype"]
    table: Annotated[Items, np.int32]  # [e, chunk]: how many of the chunk's slots have an expert below `e`
    offsets: Annotated[Items, np.int32]
    places: Annotated[Items, np.int32]  # each slot's row, or -1 if its id is out of range
    total: int64
    top_k: int64
    chunk_size: int64
    chunks: int64
    experts: int64


class OrderParams(NamedTuple):
    slots: Slots
    order: Annotated[Items, np.int32]
    lanes: int64


class CopyParams(NamedTuple):
    slots: Slots
    x: Annotated[Items, "word"]
    tokens: Annotated[Items, "word"]
    row_words: int64


@dataclass(frozen=True)
class Sort:
    overlap: Overlap
    id_dtype: np.dtype
    word: type[np.integer] = np.int64  # tokens are copied in these

    @property
    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(_THREADS, uses_pdl=self.overlap.uses_pdl)


@cuda.jit
def count_chunks(spec: Sort, params: Slots) -> None:
    """Fill the table. A block takes one chunk, and an expert for each of its threads."""
    spec.overlap.wait()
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
def order_tokens(spec: Sort, params: OrderParams) -> None:
    """Note which token each row has. Each slot gets `lanes` threads."""
    spec.overlap.wait()
    group = udiv(cuda.threadIdx.x, params.lanes)
    slot, lane = (
        cuda.blockIdx.x * udiv(_THREADS, params.lanes) + group,
        cuda.threadIdx.x - group * params.lanes,
    )
    row = _place(params.slots, slot, group, lane, params.lanes)
    if row >= 0 and lane == 0:
        params.order[row] = udiv(slot, params.slots.top_k)


@cuda.jit
def copy_tokens(spec: Sort, params: CopyParams) -> None:
    """Copy a slot's token to its row. Each slot gets a block."""
    spec.overlap.wait()
    slots, slot, thread = params.slots, np.int64(cuda.blockIdx.x), np.int64(cuda.threadIdx.x)
    token, words = udiv(min(slot, slots.total - 1), slots.top_k), registers(_LOADS, spec.word)
    _load_words(params, token, thread, words)  # the token is on its way while its row is found
    row = _place(slots, slot, 0, thread, _THREADS)
    if row >= 0:
        _store_words(params, row, thread, words)
        for first in range(thread + _LOADS * _THREADS, params.row_words, _LOADS * _THREADS):
            _load_words(params, token, first, words)
            _store_words(params, row, first, words)


@inline
def _place(slots: Slots, slot: Int, group: Int, lane: Int, lanes: Int) -> Int:
    """Note a slot's row and return it, or -1. Slots past the last note the experts' offsets instead."""
    is_offset = slot >= slots.total
    expert = slot - slots.total if is_offset else np.int64(slots.ids[slot])
    exists = (expert >= 0) & (expert < slots.experts + is_offset)
    own = _count_earlier_slots(slots, slot, expert, lane, lanes) if exists else 0
    for _ in range(SHARED_REQUESTS):
        sums = cuda.shared.array(_THREADS, np.int32)
        sums[cuda.threadIdx.x] = 0
        cuda.syncthreads()
    if own:
        cuda.atomic.add(sums, group, np.int32(own))
    cuda.syncthreads()
    row = np.int64(sums[group]) if exists else -1
    if lane == 0 and not is_offset:
        slots.places[slot] = row
    elif lane == 0 and exists:
        slots.offsets[expert] = row
    return -1 if is_offset else row


@inline
def _count_earlier_slots(slots: Slots, slot: Int, expert: Int, lane: Int, lanes: Int) -> Int:
    """Count this lane's share. A `slot` past the last sorts before all of its expert's."""
    total, chunks, is_slot = i32(slots.total), i32(slots.chunks), slot < slots.total
    chunk, own = udiv(slot, slots.chunk_size) if is_slot else i32(0), i32(0)
    before = i32(slot if is_slot else 0)
    first, end = i32(chunk * slots.chunk_size + lane), total if chunks == 1 else before
    while first < end:
        others = tuple(i32(first + i * lanes) for i in unrolled(_BATCH))
        rivals = tuple(np.int64(slots.ids[minimum(others[i], end - 1)]) for i in unrolled(_BATCH))
        for i in unrolled(_BATCH):
            is_lower = (chunks == 1) & (rivals[i] >= 0) & (rivals[i] < expert) & (others[i] < end)
            own = i32(own + int(is_lower | (rivals[i] == expert) & (others[i] < before)))
        first = i32(first + _BATCH * lanes)
    first = i32(lane if chunks > 1 else chunks)
    while first < chunks:
        for i in unrolled(_BATCH):
            other = minimum(first + i * lanes, chunks - 1)
            count = slots.table[(expert + int(other < chunk)) * chunks + other]
            own = i32(own + count * int(first + i * lanes < chunks))
        first = i32(first + _BATCH * lanes)
    return own


@inline
def _load_words(params: CopyParams, token: Int, first: Int, words: Items) -> None:
    for i in unrolled(_LOADS):
        column = first + i * _THREADS
        words[i] = params.x[token * params.row_words + column] if column < params.row_words else 0


@inline
def _store_words(params: CopyParams, row: Int, first: Int, words: Items) -> None:
    for i in unrolled(_LOADS):
        if first + i * _THREADS < params.row_words:
            params.tokens[row * params.row_words + first + i * _THREADS] = words[i]


def count_slots(queue: Queue, ids: DeviceArray, experts: int) -> Slots:
    """Start the sort. Either function below finishes it, and fills in the offsets and the places."""
    total, top_k = ids.size, ids.shape[-1]
    # A slot reads its chunk and a word for each other chunk, which this balances.
    chunk_size = total if total <= _LEAST_CHUNK else max(_LEAST_CHUNK // 4, math.isqrt(total))
    chunks = ceil_div(total, chunk_size)
    table = queue.temporary((experts + 1, chunks), np.int32) if chunks > 1 else None
    offsets, places = queue.temporary((experts + 1,), np.int32), queue.temporary(ids.shape, np.int32)
    slots = Slots(ids, table, offsets, places, total, top_k, chunk_size, chunks, experts)
    if chunks > 1:
        queue.launch(
            Kernel(count_chunks, _spec(queue, slots)), ceil_div(experts + 1, _THREADS) * chunks, slots
        )
    return slots


def token_order(queue: Queue, slots: Slots) -> DeviceArray:
    """Return each row's token."""
    order = queue.temporary((slots.total,), np.int32)
    lanes = min(max(_WAVE >> (slots.total - 1).bit_length(), 4), 32, _THREADS)
    blocks = ceil_div(slots.total + slots.experts + 1, _THREADS // lanes)
    queue.launch(Kernel(order_tokens, _spec(queue, slots)), blocks, OrderParams(slots, order, lanes))
    return order


def sorted_tokens(queue: Queue, slots: Slots, x: DeviceArray) -> DeviceArray:
    tokens, row_bytes = queue.temporary((slots.total, x.shape[-1]), x.dtype), x.shape[-1] * x.dtype.itemsize
    word = np.uint16 if (x.pointer | row_bytes) % 8 else np.int64
    params = CopyParams(slots, x, tokens, row_bytes // word().itemsize)
    queue.launch(Kernel(copy_tokens, _spec(queue, slots, word)), slots.total + slots.experts + 1, params)
    return tokens


def _spec(queue: Queue, slots: Slots, word: type[np.integer] = np.int64) -> Sort:
    return Sort(Overlap.on(queue.gpu.architecture), slots.ids.dtype, word)
