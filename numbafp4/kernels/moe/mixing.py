"""The expert layer's activation, where no epilogue applies it, and its weighted sum."""

import functools
import math

import numpy as np

from numbafp4.arithmetic.activations import activation, pairing
from numbafp4.arithmetic.floats import reader, writer
from numbafp4.arithmetic.primitives import Float, add, divide, multiply
from numbafp4.compat import SIMULATED, import_cuda
from numbafp4.device.specialise import inline
from numbafp4.kernels.grid import THREADS, blocks_for, quotient
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.unroll import collect, fold, for_each_group, map_groups, reduce_values

cuda = import_cuda()

_ONE = np.float32(1)
# Python's raises where a GPU's overflows.
_exp = np.exp if SIMULATED else math.exp
# What a thread reads at once, so that it has many loads in flight.
_SLOTS, _WORDS = 4, 3


@inline
def _sigmoid(x: Float) -> Float:
    return divide(_ONE, add(_ONE, _exp(-x)))


@functools.cache
def activate_kernel(name: str, dtype: np.dtype) -> OldKernel:
    activate_pair, write = activation(name, _sigmoid), writer(dtype)

    def activate_rows(hidden: Items, out: Items, rows: int, width: int, step: int, distance: int) -> None:
        for row in range(cuda.blockIdx.x, rows, cuda.gridDim.x):
            for column in range(cuda.threadIdx.x, width, THREADS):
                gate = 2 * row * width + column * step
                out[row * width + column] = write(activate_pair(hidden[gate], hidden[gate + distance]))

    parameters = (pointer_to(np.float32), pointer_to(dtype), *[INT64] * 4)
    return OldKernel(f"activate {name} {dtype}", activate_rows, parameters, THREADS)


@functools.cache
def combine_kernel(source_dtype: np.dtype, share_dtype: np.dtype, dtype: np.dtype, items: int) -> OldKernel:
    """A thread takes a few words of a token, each a single item or four of 16 bits."""
    read, read_share, write = reader(source_dtype), reader(share_dtype), writer(dtype)
    zeros = (np.float32(0),) * items * _WORDS
    if items == 1:
        unpack, pack = inline(lambda word: (read(word),)), inline(lambda values: write(values[0]))
    else:
        unpack = collect(inline(lambda i, word: (read(np.uint16(word >> 16 * i & 0xFFFF)),)), items)
        join = fold(inline(lambda i, word, values: word | np.int64(write(values[i])) << 16 * i), items)
        pack = inline(lambda values: join(np.int64(0), values))

    add_item = map_groups(inline(lambda i, total, c: (add(total[0], multiply(c[0], c[1][i])),)), 1, items)
    add_words = map_groups(
        inline(lambda i, totals, c: add_item(totals, (c[0], unpack(c[1][i])))), items, _WORDS
    )
    load_words = collect(inline(lambda i, c: (c[0][c[1] + min(c[2] + i * THREADS, c[3] - 1)],)), _WORDS)

    @inline
    def fetch(i: int, context: tuple) -> tuple:
        outputs, places, shares, first, end, column, words = context
        slot = min(first + i, end - 1)
        row = np.int64(places[slot])
        loaded = load_words((outputs, max(row, 0) * words, column, words))
        return (((row >= 0) & (first + i < end), shares[slot], loaded),)

    @inline
    def add_slot(totals: tuple, fetched: tuple) -> tuple:
        exists, share, loaded = fetched
        return add_words(totals, (read_share(share), loaded)) if exists else totals

    @inline
    def store_word(i: int, totals: tuple, context: tuple) -> None:
        out, start, column, words = context
        if column + i * THREADS < words:
            out[start + column + i * THREADS] = pack(totals)

    fetch_all, add_all = collect(fetch, _SLOTS), reduce_values(add_slot, _SLOTS)
    store_all = for_each_group(store_word, items, _WORDS)

    def combine_experts(
        outputs: Items, places: Items, shares: Items, out: Items, top_k: int, words: int, parts: int
    ) -> None:
        token = quotient(cuda.blockIdx.x, parts)
        column = (cuda.blockIdx.x - token * parts) * _WORDS * THREADS + cuda.threadIdx.x
        totals, end = zeros, (token + 1) * top_k
        for first in range(end - top_k, end, _SLOTS):
            totals = add_all(totals, fetch_all((outputs, places, shares, first, end, column, words)))
        store_all(totals, (out, token * words, column, words))

    source, target = (source_dtype, dtype) if items == 1 else (INT64, INT64)
    arrays = [pointer_to(item) for item in (source, np.int32, share_dtype, target)]
    name = f"combine {source_dtype} {share_dtype} {dtype} {items}"
    return OldKernel(name, combine_experts, (*arrays, *[INT64] * 3), THREADS)


def activate(queue: Queue, hidden: DeviceArray, name: str, out: DeviceArray) -> None:
    rows, width = out.shape
    blocks = blocks_for(rows * THREADS, queue.gpu)
    queue.launch(activate_kernel(name, out.dtype), blocks, hidden, out, rows, width, *pairing(name, width))


def combine(
    queue: Queue, outputs: DeviceArray, places: DeviceArray, shares: DeviceArray, out: DeviceArray
) -> None:
    n, top_k = out.shape[-1], places.shape[-1]
    items = 4 if outputs.dtype.itemsize == out.dtype.itemsize == 2 and not (out.pointer | 2 * n) % 8 else 1
    parts, kernel = (
        -(-n // (items * _WORDS * THREADS)),
        combine_kernel(outputs.dtype, shares.dtype, out.dtype, items),
    )
    queue.launch(kernel, out.size // n * parts, outputs, places, shares, out, top_k, n // items, parts)
