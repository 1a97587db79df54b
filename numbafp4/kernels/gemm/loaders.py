"""Loaders bring a k_tile from global memory into a stage: with the copy engine (TMA), or with `cp.async`."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from numba import int32, int64

from numbafp4.arithmetic.primitives import Int, ceil_div, i32, maximum, minimum
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx.copies import CHUNK, copy_if_less
from numbafp4.device.ptx.warp import block_index
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.kernels.gemm.decoders import Decoder
from numbafp4.kernels.gemm.layout import HEADER_BYTES, K_TILE_BYTES, K_TILE_SCALE_BYTES, WARP_N
from numbafp4.kernels.gemm.problem import WARPGROUP, Params, Work, seat
from numbafp4.runtime.kernel import Address, TensorMap

_ROWS_A_TURN = WARPGROUP * CHUNK // K_TILE_BYTES


class Source(NamedTuple):
    """Says where a tile's first k_tile of weights lies in the buffer. All are in bytes."""

    address: Int
    run_bytes: Int
    run_step: Int
    k_tile_step: Int


@dataclass(frozen=True)
class WeightRuns:
    """A k_tile of a tile's weights is a few runs of the buffer, which a stage holds one after the other.

    There is a run for each atom along K, or else for each of the epilogue's `halves` of N.
    """

    decoder: Decoder
    halves: int

    @property
    def runs(self) -> int:
        return self.decoder.k_atoms * self.halves

    @property
    def n_block_bytes(self) -> int:
        """An n_block's share of one run."""
        return self.decoder.k_tile_bytes // self.runs

    @device
    def source(self, params: Params, work: Work) -> Source:
        problem, codes = params.problem, self.decoder.codes
        pitch = problem.n_blocks * codes.atom_bytes
        atoms_before = work.expert * problem.k_atoms + work.k_start * self.decoder.k_atoms
        address = params.weights + HEADER_BYTES + atoms_before * pitch + work.n_block * self.n_block_bytes
        run_step = (problem.n >> 1) // WARP_N * codes.fragment_bytes if self.halves > 1 else pitch
        return Source(
            address, i32(work.n_blocks * self.n_block_bytes), run_step, self.decoder.k_atoms * pitch
        )

    @device
    def fragment(self, start: Int, n_block: Int, n_blocks: int, thread: Int) -> tuple[Int, Int, Int]:
        """Return a decoder's arguments, for a k_tile that lies at `start` with room for `n_blocks`."""
        (half, reader), run_bytes = seat(thread, self.halves), n_blocks * self.n_block_bytes
        own = i32(half * run_bytes + (reader >> 5) * self.decoder.codes.fragment_bytes)
        return start + n_block * self.n_block_bytes + own, i32(reader & 31), run_bytes

    @device
    def load_in_bulk(self, source: Source, address: Int, target: Int, n_blocks: int, signal: tuple) -> None:
        """Copy the k_tile at `address` with TMA. `signal` is the barrier and the cache policy."""
        for run in unrolled(self.runs):
            place = target + run * n_blocks * self.n_block_bytes
            tma.copy_bytes(place, address + run * source.run_step, source.run_bytes, signal[0], signal[1])


class Boxes(NamedTuple):
    matrix: TensorMap
    box_rows: int32


@dataclass(frozen=True)
class TmaTokens:
    """Copies rows of `x` in boxes, swizzled for wgmma. In a cluster each block copies half for both."""

    has_one_box: bool
    cluster: int

    params: ClassVar = Boxes

    @device
    def copied_rows(self, x: Boxes, work: Work) -> Int:
        rows = x.box_rows
        while rows < work.rows:
            rows = i32(rows + x.box_rows)
        return rows

    @device
    def load(self, x: Boxes, first_row: Int, rows: Int, k_tile: Int, target: Int, barrier: Int) -> None:
        copy = tma.copy_box_to_pair if self.cluster > 1 else tma.copy_box
        row = i32((block_index() & self.cluster - 1) * x.box_rows)
        while self.cluster == 1 or row < rows:
            copy(
                target + row * K_TILE_BYTES, x.matrix, k_tile * (K_TILE_BYTES // 2), first_row + row, barrier
            )
            row = i32(row + self.cluster * x.box_rows)
            if self.has_one_box or row >= rows:
                break


class Rows(NamedTuple):
    """The rows of `x`, each with `size` bytes and then any scales, `pitch` bytes apart. All are aligned."""

    address: Address
    size: int64
    pitch: int64


class Cursor(NamedTuple):
    """Says where a thread's copies of the next k_tile come from."""

    x: Int
    x_left: Int  # bytes of the row from there on
    x_scales: Int
    w: Int
    atoms_left: Int


@inline
def swizzled(row: Int, chunk: Int) -> Int:
    """Place a chunk so that eight rows' chunks at one K lie in different banks."""
    return i32(row * K_TILE_BYTES + (chunk ^ row & 7) * CHUNK)


@dataclass(frozen=True)
class AsyncLoader:
    """Has each thread of a warpgroup copy 16 bytes at a time. A stage is `x`, its scales, then weights."""

    m: int
    n_blocks: int
    weights: WeightRuns

    params: ClassVar = Rows

    @property
    def has_scales(self) -> bool:
        return bool(self.weights.decoder.types.scale)

    @property
    def weights_offset(self) -> int:
        return self.m * (K_TILE_BYTES + K_TILE_SCALE_BYTES * self.has_scales)

    @property
    def turns_a_run(self) -> int:
        return ceil_div(self.n_blocks * self.weights.n_block_bytes, WARPGROUP * CHUNK)

    @device
    def start(self, params: Params, work: Work, source: Source, thread: Int) -> Cursor:
        x, column = params.x, (thread & 7) * CHUNK + work.k_start * K_TILE_BYTES
        return Cursor(
            x.address + (work.row + (thread >> 3)) * x.pitch + column,
            i32(min(x.size - column, (1 << 31) - 1)),
            x.address + (work.row + thread) * x.pitch + x.size + work.k_start * K_TILE_SCALE_BYTES,
            source.address + thread * CHUNK,
            i32(params.problem.k_atoms - work.k_start * self.weights.decoder.k_atoms),
        )

    @device
    def load(self, cursor: Cursor, stage: Int, source: Source, pitch: Int, rows: Int, thread: Int) -> None:
        target = i32(stage + swizzled(thread >> 3, thread & 7))
        size = maximum(minimum(cursor.x_left, CHUNK), 0)
        for turn in unrolled(self.m // _ROWS_A_TURN):
            row = turn * _ROWS_A_TURN
            copy_if_less(target + row * K_TILE_BYTES, cursor.x + row * pitch, size, row + (thread >> 3), rows)
        target = i32(stage + self.weights_offset + thread * CHUNK)
        for run in unrolled(self.weights.runs):
            # Only buffers for multiplies that take scales can end in the middle of a k_tile.
            size = i32(CHUNK * (run < cursor.atoms_left) if self.has_scales else CHUNK)
            for turn in unrolled(self.turns_a_run):
                done = turn * WARPGROUP * CHUNK
                place = target + run * self.n_blocks * self.weights.n_block_bytes + done
                copy_if_less(
                    place,
                    cursor.w + run * source.run_step + done,
                    size,
                    done + thread * CHUNK,
                    source.run_bytes,
                )
        if self.has_scales:
            target = i32(stage + self.m * K_TILE_BYTES + thread * K_TILE_SCALE_BYTES)
            copy_if_less(target, cursor.x_scales, K_TILE_SCALE_BYTES, thread, rows)

    @device
    def advance(self, cursor: Cursor, source: Source) -> Cursor:
        return Cursor(
            cursor.x + K_TILE_BYTES,
            i32(cursor.x_left - K_TILE_BYTES),
            cursor.x_scales + K_TILE_SCALE_BYTES,
            cursor.w + source.k_tile_step,
            i32(cursor.atoms_left - self.weights.decoder.k_atoms),
        )
