"""A tiled grouped GEMM.

Blocks take tiles in turn as they walk the experts. For each slab along K a block decodes weights
and copies activations into shared memory as float32, and each thread sums a patch of the tile.
"""

import functools
from dataclasses import dataclass

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32, reader, writer
from numbafp4.arithmetic.primitives import Float, Int, add, i32, multiply
from numbafp4.compat import SIMULATED, import_cuda, inline
from numbafp4.formats import E2M1, E8M0
from numbafp4.kernels import slabs
from numbafp4.kernels.convert import contiguous
from numbafp4.kernels.product import Product
from numbafp4.kernels.slabs import CODE_BYTES, HEADER_BYTES, SLAB_BYTES, SLAB_K, STRIP
from numbafp4.runtime.kernel import INT64, Items, Kernel, pointer_to
from numbafp4.runtime.queue import GPU, Queue

cuda = import_cuda()

_decode_code, _decode_scale = decoder(E2M1), decoder(E8M0)
_NO_GROUPS, _OFFSETS, _COUNTS = range(3)
# An odd pitch keeps the threads of a warp on different banks.
_PITCH = SLAB_K + 1
# The simulator's threads race to create a shared array, and agree on it only when they ask again.
_SHARED_REQUESTS = 2 if SIMULATED else 1


@dataclass(frozen=True)
class PortableTile:
    """A tile is one strip by `rows`; each of `row_threads x channel_threads` threads sums a patch of it."""

    rows: int
    row_threads: int
    channel_threads: int

    family = "the portable kernel"


TILES = (PortableTile(8, 8, 32), PortableTile(64, 16, 16))
SIMULATOR_TILE = PortableTile(4, 2, 2)


def choose_tile(rows: int, experts: int, gpu: GPU) -> PortableTile:
    if gpu.architecture == "simulator":
        return SIMULATOR_TILE
    return TILES[rows > 16 * experts]


@inline
def _decode_word(words: Items, slab: int, index: int, decoded: Items) -> None:
    """One word's eight weights, to their places in `decoded[channel * _PITCH + k]`."""
    thread, step = index // 4, index % 4
    registers = slabs.unpack_fragment(i32(words[slab + index]))
    scales = i32(words[slab + CODE_BYTES // 4 + thread // 4]) >> 16 * (step // 2)
    for register in range(4):
        scale = _decode_scale(slabs.load_scale((scales >> 8 * (register % 2)) & 0xFF))
        channel, column = thread // 4 * 2 + register % 2, 16 * step + register // 2 * 8 + thread % 4 * 2
        for half in range(2):
            code = slabs.code_in(registers[register], half)
            decoded[channel * _PITCH + column + half] = multiply(_decode_code(code), scale)


@inline
def _clamp(value: Int, low: int, high: int) -> int:
    return min(max(value, low), high)


@functools.cache
def gemm_kernel(tile: PortableTile, x_dtype: np.dtype, groups_dtype: np.dtype, out_dtype: np.dtype) -> Kernel:
    tile_rows, row_threads, channel_threads = tile.rows, tile.row_threads, tile.channel_threads
    threads = row_threads * channel_threads
    own_rows, own_channels = tile_rows // row_threads, STRIP // channel_threads
    x_size, w_size, patch_size = tile_rows * _PITCH, STRIP * _PITCH, own_rows * own_channels
    read, write = reader(x_dtype), writer(out_dtype)

    @inline
    def stage_activations(
        x: Items, k: int, row: int, end: int, along: int, thread: int, staged: Items
    ) -> None:
        for index in range(thread, tile_rows * SLAB_K, threads):
            i, column = index // SLAB_K, along * SLAB_K + index % SLAB_K
            value: Float = np.float32(0)
            if row + i < end and column < k:
                value = read(x[(row + i) * k + column])
            staged[i * _PITCH + index % SLAB_K] = value

    @inline
    def accumulate(staged: Items, decoded: Items, depth: int, thread: int, sums: Items) -> None:
        for column in range(depth):
            for i in range(own_rows):
                value = staged[(thread // channel_threads + i * row_threads) * _PITCH + column]
                for j in range(own_channels):
                    weight = decoded[(thread % channel_threads + j * channel_threads) * _PITCH + column]
                    sums[i * own_channels + j] += value * weight

    def portable_gemm(
        x: Items,
        words: Items,
        groups: Items,
        bias: Items,
        out: Items,
        grouping: int,
        bias_pitch: int,
        rows: int,
        experts: int,
        n: int,
        k: int,
    ) -> None:
        for _ in range(_SHARED_REQUESTS):
            staged = cuda.shared.array(x_size, np.float32)
            decoded = cuda.shared.array(w_size, np.float32)
            cuda.syncthreads()
        sums = cuda.local.array(patch_size, np.float32)
        thread = cuda.threadIdx.x
        strips, depth = (n + STRIP - 1) // STRIP, (k + SLAB_K - 1) // SLAB_K
        end = _clamp(np.int64(groups[0]), 0, rows) if grouping == _OFFSETS else 0
        index: Int = np.int64(
            cuda.blockIdx.x
        )  # this block's next tile, counted from the current expert's first
        for expert in range(experts):
            start, end = end, rows
            if grouping == _OFFSETS:
                end = _clamp(np.int64(groups[expert + 1]), start, rows)
            elif grouping == _COUNTS:
                end = start + _clamp(np.int64(groups[expert]), 0, rows - start)
            tiles = (end - start + tile_rows - 1) // tile_rows * strips
            while index < tiles:
                row, strip = start + index // strips * tile_rows, index % strips
                for i in range(patch_size):
                    sums[i] = 0
                for along in range(depth):
                    slab = HEADER_BYTES // 4 + ((expert * depth + along) * strips + strip) * (SLAB_BYTES // 4)
                    for word in range(thread, CODE_BYTES // 4, threads):
                        _decode_word(words, slab, word, decoded)
                    stage_activations(x, k, row, end, along, thread, staged)
                    cuda.syncthreads()
                    accumulate(staged, decoded, min(SLAB_K, k - along * SLAB_K), thread, sums)
                    cuda.syncthreads()
                for i in range(patch_size):
                    out_row = row + thread // channel_threads + i // own_channels * row_threads
                    channel = strip * STRIP + thread % channel_threads + i % own_channels * channel_threads
                    if out_row < end and channel < n:
                        total = (
                            add(sums[i], bias[expert * bias_pitch + channel]) if bias_pitch >= 0 else sums[i]
                        )
                        out[out_row * n + channel] = write(total)
                index += cuda.gridDim.x
            index -= tiles

    arrays = [pointer_to(dtype) for dtype in (x_dtype, np.int32, groups_dtype, FLOAT32, out_dtype)]
    name = f"portable gemm {tile} {x_dtype} {groups_dtype} {out_dtype}"
    return Kernel(name, portable_gemm, (*arrays, *[INT64] * 6), threads)


def multiply_grouped(queue: Queue, product: Product, tile: PortableTile) -> None:
    groups, bias = product.groups, product.bias
    exact = product.x.dtype == BFLOAT16
    x = contiguous(queue, product.x, BFLOAT16 if exact else product.compute_dtype)
    kernel = gemm_kernel(tile, x.dtype, INT64 if groups is None else groups.dtype, product.out.dtype)
    most_tiles = (product.rows // tile.rows + min(product.experts, product.rows)) * slabs.strips_of(product.n)
    queue.launch(
        kernel,
        min(most_tiles, 4 * queue.gpu.multiprocessors),
        x,
        product.weights,
        groups,
        bias and contiguous(queue, bias, FLOAT32),
        product.out,
        _NO_GROUPS if groups is None else _COUNTS if product.has_counts else _OFFSETS,
        -1 if bias is None else product.bias_pitch,
        product.rows,
        product.experts,
        product.n,
        product.k,
    )
