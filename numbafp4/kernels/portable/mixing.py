"""The expert layer's activation, where no epilogue applies it, and its weighted sum."""

import functools
import math

import numpy as np

from numbafp4.arithmetic.activations import activation, pairing
from numbafp4.arithmetic.floats import reader, writer
from numbafp4.arithmetic.primitives import Float, add, divide, multiply
from numbafp4.compat import SIMULATED, import_cuda, inline
from numbafp4.kernels.grid import THREADS, blocks_for, quotient
from numbafp4.runtime.kernel import INT64, Items, Kernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.unroll import for_each_group, map_groups

cuda = import_cuda()

_ONE = np.float32(1)
# Python's raises where a GPU's overflows.
_exp = np.exp if SIMULATED else math.exp
# Columns that one thread sums, so that it has several loads in flight.
_COLUMNS = 4


@inline
def _sigmoid(x: Float) -> Float:
    return divide(_ONE, add(_ONE, _exp(-x)))


@functools.cache
def activate_kernel(name: str, dtype: np.dtype) -> Kernel:
    activate_pair, write = activation(name, _sigmoid), writer(dtype)

    def activate_rows(hidden: Items, out: Items, rows: int, width: int, step: int, distance: int) -> None:
        for row in range(cuda.blockIdx.x, rows, cuda.gridDim.x):
            for column in range(cuda.threadIdx.x, width, THREADS):
                gate = 2 * row * width + column * step
                out[row * width + column] = write(activate_pair(hidden[gate], hidden[gate + distance]))

    parameters = (pointer_to(np.float32), pointer_to(dtype), *[INT64] * 4)
    return Kernel(f"activate {name} {dtype}", activate_rows, parameters, THREADS)


@functools.cache
def combine_kernel(source_dtype: np.dtype, share_dtype: np.dtype, dtype: np.dtype) -> Kernel:
    read, read_share, write = reader(source_dtype), reader(share_dtype), writer(dtype)

    @inline
    def add_share(i: int, total: tuple, context: tuple) -> tuple:
        outputs, start, column, n, share = context
        return (add(total[0], multiply(share, read(outputs[start + min(column + i * THREADS, n - 1)]))),)

    @inline
    def store(i: int, total: tuple, context: tuple) -> None:
        out, start, column, n = context
        if column + i * THREADS < n:
            out[start + column + i * THREADS] = write(total[0])

    add_all, store_all, zeros = (
        map_groups(add_share, 1, _COLUMNS),
        for_each_group(store, 1, _COLUMNS),
        (np.float32(0),) * _COLUMNS,
    )

    def combine_experts(
        outputs: Items, places: Items, shares: Items, out: Items, top_k: int, n: int, parts: int
    ) -> None:
        token = quotient(cuda.blockIdx.x, parts)
        column, totals = (cuda.blockIdx.x - token * parts) * (_COLUMNS * THREADS) + cuda.threadIdx.x, zeros
        for slot in range(token * top_k, (token + 1) * top_k):
            if places[slot] >= 0:
                totals = add_all(
                    totals, (outputs, np.int64(places[slot]) * n, column, n, read_share(shares[slot]))
                )
        store_all(totals, (out, token * n, column, n))

    arrays = [pointer_to(item) for item in (source_dtype, np.int32, share_dtype, dtype)]
    return Kernel(
        f"combine {source_dtype} {share_dtype} {dtype}", combine_experts, (*arrays, *[INT64] * 3), THREADS
    )


def activate(queue: Queue, hidden: DeviceArray, name: str, out: DeviceArray) -> None:
    rows, width = out.shape
    blocks = blocks_for(rows * THREADS, queue.gpu)
    queue.launch(activate_kernel(name, out.dtype), blocks, hidden, out, rows, width, *pairing(name, width))


def combine(
    queue: Queue, outputs: DeviceArray, places: DeviceArray, shares: DeviceArray, out: DeviceArray
) -> None:
    n, top_k = out.shape[-1], places.shape[-1]
    parts, kernel = -(-n // (_COLUMNS * THREADS)), combine_kernel(outputs.dtype, shares.dtype, out.dtype)
    queue.launch(kernel, out.size // n * parts, outputs, places, shares, out, top_k, n, parts)
