"""A tiled grouped GEMM.

Blocks take tiles in turn as they walk the experts. For each slab along K a block decodes weights
and copies activations into shared memory as float32, and each thread sums a patch of the tile.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import FLOAT32, reader, writer
from numbafp4.arithmetic.primitives import Float, Int, add, float_of, multiply
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import compiled, inline
from numbafp4.kernels.gemm.layout import ATOM_K, ATOM_N, HEADER_BYTES, WHOLE, Codes
from numbafp4.kernels.gemm.product import Product
from numbafp4.kernels.grid import SHARED_REQUESTS
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import GPU, Queue

cuda = import_cuda()

DESCRIPTION = "the portable kernel"

_NO_GROUPS, _OFFSETS, _COUNTS = range(3)
# An odd pitch keeps the threads of a warp on different banks.
_PITCH = ATOM_K + 1


@dataclass(frozen=True)
class SimtTile:
    """A tile is one strip by `rows`; each of `row_threads x channel_threads` threads sums a patch of it."""

    rows: int
    row_threads: int
    channel_threads: int


TILES = (SimtTile(8, 8, 32), SimtTile(64, 16, 16))
SIMULATOR_TILE = SimtTile(4, 2, 2)


def choose_tile(rows: int, experts: int, gpu: GPU) -> SimtTile:
    if gpu.architecture == "simulator":
        return SIMULATOR_TILE
    return TILES[rows > 16 * experts]


@inline
def _clamp(value: Int, low: int, high: int) -> int:
    return min(max(value, low), high)


@functools.cache
def gemm_kernel(
    tile: SimtTile, codes: Codes, x_dtype: np.dtype, groups_dtype: np.dtype, out_dtype: np.dtype
) -> OldKernel:
    tile_rows, row_threads, channel_threads = tile.rows, tile.row_threads, tile.channel_threads
    threads = row_threads * channel_threads
    own_rows, own_channels = tile_rows // row_threads, ATOM_N // channel_threads
    x_size, w_size, patch_size = tile_rows * _PITCH, ATOM_N * _PITCH, own_rows * own_channels
    read, write = reader(x_dtype), writer(out_dtype)
    read_weight, slab_words = compiled(codes.read_weight), codes.atom_bytes // 4

    @inline
    def stage_weights(
        words: Items, slab: int, corner: Any, factors: Any, thread: int, decoded: Items
    ) -> None:
        """A factor that changes along K goes into the weights here, as `dequantize` would put it."""
        channels, depth, start = corner
        first, pitch, span = factors
        for index in range(thread, channels * ATOM_K, threads):
            channel, column = divmod(index, ATOM_K)
            if column < depth:
                weight = read_weight(words, slab, channel, column)
                if 0 < span < WHOLE:
                    weight = multiply(
                        weight, float_of(words[first + (start + column) // span * pitch + channel])
                    )
                decoded[channel * _PITCH + column] = weight

    @inline
    def stage_activations(
        x: Items, k: int, row: int, end: int, along: int, thread: int, staged: Items
    ) -> None:
        for index in range(thread, tile_rows * ATOM_K, threads):
            i, column = index // ATOM_K, along * ATOM_K + index % ATOM_K
            value: Float = np.float32(0)
            if row + i < end and column < k:
                value = read(x[(row + i) * k + column])
            staged[i * _PITCH + index % ATOM_K] = value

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
        slabs: int,
        span: int,
        spans: int,
    ) -> None:
        for _ in range(SHARED_REQUESTS):
            staged = cuda.shared.array(x_size, np.float32)
            decoded = cuda.shared.array(w_size, np.float32)
            cuda.syncthreads()
        sums = cuda.local.array(patch_size, np.float32)
        thread = cuda.threadIdx.x
        strips = (n + ATOM_N - 1) // ATOM_N
        first_factor = HEADER_BYTES // 4 + experts * slabs * strips * slab_words
        end = _clamp(np.int64(groups[0]), 0, rows) if grouping == _OFFSETS else 0
        # This block's next tile, counted from the current expert's first.
        index: Int = np.int64(cuda.blockIdx.x)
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
                factors = (first_factor + (expert * spans * strips + strip) * ATOM_N, strips * ATOM_N, span)
                for along in range((k + ATOM_K - 1) // ATOM_K):
                    slab = HEADER_BYTES // 4 + ((expert * slabs + along) * strips + strip) * slab_words
                    corner = (
                        min(ATOM_N, n - strip * ATOM_N),
                        min(ATOM_K, k - along * ATOM_K),
                        along * ATOM_K,
                    )
                    stage_weights(words, slab, corner, factors, thread, decoded)
                    stage_activations(x, k, row, end, along, thread, staged)
                    cuda.syncthreads()
                    accumulate(staged, decoded, corner[1], thread, sums)
                    cuda.syncthreads()
                for i in range(patch_size):
                    out_row = row + thread // channel_threads + i // own_channels * row_threads
                    within = thread % channel_threads + i % own_channels * channel_threads
                    channel, total = strip * ATOM_N + within, sums[i]
                    if out_row < end and channel < n:
                        if span == WHOLE:
                            total = multiply(total, float_of(words[factors[0] + within]))
                        if bias_pitch >= 0:
                            total = add(total, bias[expert * bias_pitch + channel])
                        out[out_row * n + channel] = write(total)
                index += cuda.gridDim.x
            index -= tiles

    arrays = [pointer_to(dtype) for dtype in (x_dtype, np.int32, groups_dtype, FLOAT32, out_dtype)]
    name = f"portable gemm {tile} {codes} {x_dtype} {groups_dtype} {out_dtype}"
    return OldKernel(name, portable_gemm, (*arrays, *[INT64] * 9), threads)


def multiply_grouped(queue: Queue, product: Product, forced: SimtTile | None) -> None:
    groups, bias, layout, x = (
        product.groups,
        product.bias,
        product.layout,
        contiguous(queue, product.x.values),
    )
    tile = forced or choose_tile(product.rows, layout.experts, queue.gpu)
    kernel = gemm_kernel(
        tile, layout.codes, x.dtype, INT64 if groups is None else groups.dtype, product.out.dtype
    )
    most_tiles = (product.rows // tile.rows + min(layout.experts, product.rows)) * layout.n_blocks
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
        layout.experts,
        product.n,
        product.k,
        layout.k_atoms,
        layout.span,
        layout.spans,
    )
