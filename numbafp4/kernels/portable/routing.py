"""Sorting tokens by expert, stably and with no float atomics, so that every run gives the same rows.

A *slot* is one of a token's choices. Its row is the number of slots that sort before it. A block of threads
counts those within the slot's chunk, adds what a table says of the other chunks, and copies the token there.
A single chunk needs no table, so a small batch takes one launch.
"""

import functools

import numpy as np

from numbafp4.compat import SIMULATED, import_cuda
from numbafp4.kernels.grid import SHARED_REQUESTS, THREADS, blocks_for
from numbafp4.runtime.kernel import INT64, Items, Kernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_CHUNK = 8 if SIMULATED else 512
_GATHER_THREADS = 2 if SIMULATED else 128
_WORDS = pointer_to(np.int32)


@functools.cache
def count_kernel(dtype: np.dtype) -> Kernel:
    def count_chunks(ids: Items, table: Items, slots: int, chunks: int, experts: int) -> None:
        """`table[chunk, e]` is the number of the chunk's slots whose expert is below `e`."""
        for index in range(cuda.grid(1), chunks * (experts + 1), cuda.gridsize(1)):
            chunk, expert = divmod(index, experts + 1)
            below = 0
            for slot in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, slots)):
                below += int(0 <= np.int64(ids[slot]) < expert)
            table[index] = below

    return Kernel(f"count chunks {dtype}", count_chunks, (pointer_to(dtype), _WORDS, *[INT64] * 3), THREADS)


def _sum_chunks(table: Items, sums: Items, chunks: int, experts: int) -> None:
    """`sums[chunk, e]` is the sum of the table's rows before it, and the last row is the offsets."""
    for expert in range(cuda.grid(1), experts + 1, cuda.gridsize(1)):
        total = 0
        sums[expert] = 0
        for chunk in range(chunks):
            total += table[chunk * (experts + 1) + expert]
            sums[(chunk + 1) * (experts + 1) + expert] = total


SUM_CHUNKS = Kernel("sum chunks", _sum_chunks, (_WORDS, _WORDS, INT64, INT64), THREADS)


@functools.cache
def gather_kernel(dtype: np.dtype, unit: np.dtype) -> Kernel:
    def gather_tokens(
        x: Items,
        ids: Items,
        sums: Items,
        tokens: Items,
        places: Items,
        slots: int,
        top_k: int,
        experts: int,
        length: int,
    ) -> None:
        """Blocks past the last slot find the offsets of a single chunk, into `sums`."""
        for _ in range(SHARED_REQUESTS):
            before = cuda.shared.array(1, np.int32)
            before[0] = 0
            cuda.syncthreads()
        slot, thread, is_one_chunk = np.int64(cuda.blockIdx.x), cuda.threadIdx.x, slots <= _CHUNK
        is_offset = slot >= slots
        expert, chunk = (slot - slots, 0) if is_offset else (np.int64(ids[slot]), slot // _CHUNK)
        own = 0
        for other in range(chunk * _CHUNK + thread, min((chunk + 1) * _CHUNK, slots), _GATHER_THREADS):
            rival = np.int64(ids[other])
            own += int((is_one_chunk and 0 <= rival < expert) or (rival == expert and other < slot < slots))
        if own:
            cuda.atomic.add(before, 0, np.int32(own))
        cuda.syncthreads()
        row, is_used = np.int64(before[0]), 0 <= expert < experts
        if is_offset:
            sums[expert] = row
            return
        if is_used and not is_one_chunk:
            at, offsets = chunk * (experts + 1) + expert, (slots + _CHUNK - 1) // _CHUNK * (experts + 1)
            row += sums[offsets + expert] + sums[at + 1] - sums[at]
        if thread == 0:
            places[slot] = row if is_used else -1
        source = slot // top_k * length
        for item in range(thread, length if is_used else 0, _GATHER_THREADS):
            tokens[row * length + item] = x[source + item]

    parameters = (pointer_to(unit), pointer_to(dtype), _WORDS, pointer_to(unit), _WORDS, *[INT64] * 4)
    return Kernel(f"gather {dtype} {unit}", gather_tokens, parameters, _GATHER_THREADS)


def sort_by_expert(
    queue: Queue, x: DeviceArray, ids: DeviceArray, experts: int
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """The sorted tokens, their offsets, and each slot's row, or -1 if its id is out of range."""
    slots, chunks, row_bytes = ids.size, -(-ids.size // _CHUNK), x.shape[-1] * x.dtype.itemsize
    tokens, places = queue.temporary((slots, x.shape[-1]), x.dtype), queue.temporary(ids.shape, np.int32)
    sums = queue.temporary((chunks + 1 if chunks > 1 else 1, experts + 1), np.int32)
    if chunks > 1:
        table = queue.temporary((chunks, experts + 1), np.int32)
        queue.launch(
            count_kernel(ids.dtype), blocks_for(table.size, queue.gpu), ids, table, slots, chunks, experts
        )
        queue.launch(SUM_CHUNKS, blocks_for(experts + 1, queue.gpu), table, sums, chunks, experts)
    unit = np.dtype(np.uint16 if (x.pointer | row_bytes) % 8 else np.uint64)
    sizes = (slots, ids.shape[-1], experts, row_bytes // unit.itemsize)
    blocks = slots + (experts + 1) * (chunks == 1)
    queue.launch(gather_kernel(ids.dtype, unit), blocks, x, ids, sums, tokens, places, *sizes)
    return tokens, sums.reinterpret((experts + 1,), offset=sums.nbytes - 4 * (experts + 1)), places
