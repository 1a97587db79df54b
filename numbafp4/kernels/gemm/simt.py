"""A tiled grouped GEMM in float32, for any GPU and for the simulator. It needs no tensor cores.

Blocks take tiles in turn as they walk the experts. For each atom along K a block decodes weights and copies
tokens into shared memory as float32, and each thread sums its own part of the tile.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.floats import FLOAT32, reader, split_scale, writer
from numbafp4.arithmetic.primitives import Float, Int, add, ceil_div, float_of, multiply
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import device, inline, registers, unrolled
from numbafp4.kernels.gemm.layout import ATOM_K, ATOM_N, HEADER_BYTES, WHOLE, Codes
from numbafp4.kernels.gemm.product import Product
from numbafp4.kernels.grid import SHARED_REQUESTS
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.runtime.kernel import INT64, Items, Kernel, LaunchConfig
from numbafp4.runtime.queue import GPU, Queue

cuda = import_cuda()

DESCRIPTION = "the SIMT kernel"

_NO_GROUPS, _OFFSETS, _COUNTS = range(3)
# An odd pitch keeps the threads of a warp on different banks.
_PITCH = ATOM_K + 1


@dataclass(frozen=True)
class SimtTile:
    """A tile is one n_block by `rows`, shared among `row_threads x channel_threads` threads."""

    rows: int
    row_threads: int
    channel_threads: int


TILES = (SimtTile(8, 8, 32), SimtTile(64, 16, 16))
SIMULATOR_TILE = SimtTile(4, 2, 2)


def choose_tile(rows: int, experts: int, gpu: GPU) -> SimtTile:
    return SIMULATOR_TILE if gpu.architecture == "simulator" else TILES[rows > 16 * experts]


class Params(NamedTuple):
    x: Annotated[Items, "x_dtype"]
    weights: Annotated[Items, np.int32]
    groups: Annotated[Items, "groups_dtype"]
    bias: Annotated[Items, np.float32]
    out: Annotated[Items, "out_dtype"]
    grouping: int64
    bias_pitch: int64  # -1 if there is no bias
    rows: int64
    experts: int64
    n: int64
    k: int64
    n_blocks: int64
    k_atoms: int64
    first_fp32_scale: int64  # as a word of `weights`
    span: int64
    spans: int64


class Work(NamedTuple):
    """One tile of the output."""

    expert: Int
    n_block: Int
    m_start: Int
    m_end: Int


@inline
def _end_of_rows(params: Params, expert: Int, start: Int) -> Int:
    """Return where an expert's rows end. Clamping keeps any counts or offsets within the arrays."""
    if params.grouping == _OFFSETS:
        return min(max(np.int64(params.groups[expert + 1]), start), params.rows)
    if params.grouping == _COUNTS:
        return start + min(max(np.int64(params.groups[expert]), 0), params.rows - start)
    return params.rows


@inline
def _fp32_scale(params: Params, work: Work, span: Int, channel: Int) -> Float:
    n_block = (work.expert * params.spans + span) * params.n_blocks + work.n_block
    return float_of(params.weights[params.first_fp32_scale + n_block * ATOM_N + channel])


@dataclass(frozen=True)
class SimtGemm:
    tile: SimtTile
    codes: Codes
    x_dtype: np.dtype
    groups_dtype: np.dtype
    out_dtype: np.dtype

    @property
    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(self.tile.row_threads * self.tile.channel_threads)

    @property
    def thread_tile(self) -> tuple[int, int]:
        """The rows and the channels that one thread sums."""
        return self.tile.rows // self.tile.row_threads, ATOM_N // self.tile.channel_threads

    @property
    def scales_sums(self) -> bool:
        return self.codes.has_fp32_scales

    @device
    def place(self, index: Int) -> tuple[Int, Int]:
        """Return the row and the channel, within the tile, of one of this thread's sums."""
        down, across, channels = self.tile.row_threads, self.tile.channel_threads, self.thread_tile[1]
        thread = cuda.threadIdx.x
        return thread // across + index // channels * down, thread % across + index % channels * across

    @device
    def load_weights(self, params: Params, work: Work, k_atom: Int, w_tile: Items) -> None:
        """Decode an atom. An fp32 scale that changes along K goes in here, as `dequantize` would put it."""
        atoms = (work.expert * params.k_atoms + k_atom) * params.n_blocks + work.n_block
        atom = HEADER_BYTES // 4 + atoms * (self.codes.atom_bytes // 4)
        channels = min(ATOM_N, params.n - work.n_block * ATOM_N)
        for index in range(cuda.threadIdx.x, channels * ATOM_K, self.launch_config.threads):
            channel, column = divmod(index, ATOM_K)
            if column < params.k - k_atom * ATOM_K:
                weight = self.codes.read_weight(params.weights, atom, channel, column)
                if self.codes.has_fp32_scales and params.span == WHOLE:
                    weight = multiply(weight, split_scale(_fp32_scale(params, work, 0, channel))[0])
                elif self.codes.has_fp32_scales and params.span:
                    span = (k_atom * ATOM_K + column) // params.span
                    weight = multiply(weight, _fp32_scale(params, work, span, channel))
                w_tile[channel * _PITCH + column] = weight

    @device
    def load_tokens(self, params: Params, work: Work, k_atom: Int, x_tile: Items) -> None:
        for index in range(cuda.threadIdx.x, self.tile.rows * ATOM_K, self.launch_config.threads):
            row, column = work.m_start + index // ATOM_K, k_atom * ATOM_K + index % ATOM_K
            value: Float = np.float32(0)
            if row < work.m_end and column < params.k:
                value = reader(self.x_dtype)(params.x[row * params.k + column])
            x_tile[index // ATOM_K * _PITCH + index % ATOM_K] = value

    @device
    def store(self, params: Params, work: Work, index: Int, total: Float) -> None:
        row, within = self.place(index)
        channel = work.n_block * ATOM_N + within
        if work.m_start + row < work.m_end and channel < params.n:
            if self.scales_sums and params.span == WHOLE:
                total = multiply(total, split_scale(_fp32_scale(params, work, 0, within))[1])
            if params.bias_pitch >= 0:
                total = add(total, params.bias[work.expert * params.bias_pitch + channel])
            params.out[(work.m_start + row) * params.n + channel] = writer(self.out_dtype)(total)

    @device
    def multiply_tile(self, params: Params, work: Work, x_tile: Items, w_tile: Items) -> None:
        sums = self.thread_tile[0] * self.thread_tile[1]
        acc = registers(sums, np.float32)
        for i in unrolled(sums):
            acc[i] = 0
        for k_atom in range(ceil_div(params.k, ATOM_K)):
            self.load_weights(params, work, k_atom, w_tile)
            self.load_tokens(params, work, k_atom, x_tile)
            cuda.syncthreads()
            for column in range(min(ATOM_K, params.k - k_atom * ATOM_K)):
                for i in unrolled(sums):
                    row, channel = self.place(i)
                    acc[i] += x_tile[row * _PITCH + column] * w_tile[channel * _PITCH + column]
            cuda.syncthreads()
        for i in unrolled(sums):
            self.store(params, work, i, acc[i])


@dataclass(frozen=True)
class TransposedSimtGemm(SimtGemm):
    """Its `n` and `k` are the weights' K and N, and so are its `n_blocks` and `k_atoms`."""

    @property
    def scales_sums(self) -> bool:
        return False

    @device
    def load_weights(self, params: Params, work: Work, k_atom: Int, w_tile: Items) -> None:
        atoms = (work.expert * params.n_blocks + work.n_block) * params.k_atoms + k_atom
        atom = HEADER_BYTES // 4 + atoms * (self.codes.atom_bytes // 4)
        channels = min(ATOM_N, params.k - k_atom * ATOM_N)
        for index in range(cuda.threadIdx.x, channels * ATOM_K, self.launch_config.threads):
            channel, column = divmod(index, ATOM_K)
            if column < params.n - work.n_block * ATOM_K:
                weight = self.codes.read_weight(params.weights, atom, channel, column)
                if self.codes.has_fp32_scales and params.span:
                    line = work.expert * params.spans + (work.n_block * ATOM_K + column) // params.span
                    own = params.first_fp32_scale + (line * params.k_atoms + k_atom) * ATOM_N + channel
                    weight = multiply(weight, float_of(params.weights[own]))
                w_tile[column * _PITCH + channel] = weight


@cuda.jit
def simt_gemm(spec: SimtGemm, params: Params) -> None:
    for _ in range(SHARED_REQUESTS):
        x_tile = cuda.shared.array(spec.tile.rows * _PITCH, np.float32)
        w_tile = cuda.shared.array(ATOM_N * _PITCH, np.float32)
        cuda.syncthreads()
    end = _end_of_rows(params, -1, 0) if params.grouping == _OFFSETS else 0
    index: Int = np.int64(cuda.blockIdx.x)  # this block's next tile, counted from the current expert's first
    for expert in range(params.experts):
        start, end = end, _end_of_rows(params, expert, end)
        tiles = ceil_div(end - start, spec.tile.rows) * params.n_blocks
        while index < tiles:
            m_block, n_block = divmod(index, params.n_blocks)
            work = Work(expert, n_block, start + m_block * spec.tile.rows, end)
            spec.multiply_tile(params, work, x_tile, w_tile)
            index += cuda.gridDim.x
        index -= tiles


def multiply_grouped(queue: Queue, product: Product, forced: SimtTile | None) -> None:
    groups, bias, layout, rows = product.groups, product.bias, product.layout, product.rows
    x, tile = contiguous(queue, product.x.values), forced or choose_tile(rows, layout.experts, queue.gpu)
    kind = SimtGemm
    if product.is_transposed:
        kind, layout = TransposedSimtGemm, layout._replace(n_blocks=layout.k_atoms, k_atoms=layout.n_blocks)
    spec = kind(tile, layout.codes, x.dtype, INT64 if groups is None else groups.dtype, product.out.dtype)
    arrays = (x, product.weights, groups, bias and contiguous(queue, bias, FLOAT32), product.out)
    params = Params(
        *arrays,
        grouping=_NO_GROUPS if groups is None else _COUNTS if product.has_counts else _OFFSETS,
        bias_pitch=-1 if bias is None else product.bias_pitch,
        rows=rows,
        experts=layout.experts,
        n=product.n,
        k=product.k,
        n_blocks=layout.n_blocks,
        k_atoms=layout.k_atoms,
        first_fp32_scale=product.layout.fp32_scales_start // 4,
        span=layout.span,
        spans=layout.spans,
    )
    most_tiles = (rows // tile.rows + min(layout.experts, rows)) * layout.n_blocks
    queue.launch(Kernel(simt_gemm, spec), min(most_tiles, 4 * queue.gpu.multiprocessors), params)
