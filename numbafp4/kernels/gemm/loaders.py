"""Loaders bring a k_tile from global memory into a stage: with the copy engine (TMA), or with `cp.async`."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from numba import int32, int64

from numbafp4.arithmetic.primitives import Int, ceil_div, i32, maximum, minimum
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx.copies import CHUNK, copy_if_less, copy_whole
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.ptx.warp import block_index
from numbafp4.device.ptx.words import advanced
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.kernels.gemm.decoders import Decoder
from numbafp4.kernels.gemm.layout import HEADER_BYTES, K_TILE_BYTES, K_TILE_SCALE_BYTES, WARP_N
from numbafp4.kernels.gemm.problem import WARPGROUP, Params, Work, seat
from numbafp4.kernels.grid import udiv
from numbafp4.runtime.kernel import Address, TensorMap

_ROWS_A_TURN = WARPGROUP * CHUNK // K_TILE_BYTES
_ROWS_A_BRANCH = 32


class Source(NamedTuple):
    """Says where a tile's first k_tile of weights lies in the buffer. All are in bytes."""

    address: Int
    run_bytes: Int
    half_step: Int
    atom_step: Int


@dataclass(frozen=True)
class WeightRuns:
    """A k_tile of a tile's weights is a few runs of the buffer, which a stage holds one after the other.

    There is a run for each atom along K, and within that for each of the epilogue's `halves` of N.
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
        half_step = (problem.n >> 1) // WARP_N * codes.fragment_bytes if self.halves > 1 else 0
        return Source(address, i32(work.n_blocks * self.n_block_bytes), half_step, pitch)

    @device
    def fragment(self, start: Int, n_block: Int, n_blocks: int, thread: Int) -> tuple[Int, Int, Int]:
        """Return a decoder's arguments, for a k_tile that lies at `start` with room for `n_blocks`."""
        (half, reader), run_bytes = seat(thread, self.halves), n_blocks * self.n_block_bytes
        own = i32(half * run_bytes + (reader >> 5) * self.decoder.codes.fragment_bytes)
        return start + n_block * self.n_block_bytes + own, i32(reader & 31), self.halves * run_bytes

    @device
    def run_offset(self, source: Source, run: int, atoms_left: Int) -> Int:
        """Where the buffer ends within a k_tile, the last atom is read again, and meets zeros in `x`."""
        atom = (
            minimum(run // self.halves, atoms_left - 1) if self.decoder.may_end_early else run // self.halves
        )
        return atom * source.atom_step + run % self.halves * source.half_step

    @device
    def gap_before(self, source: Source, byte: Int) -> Int:
        """Return how much of the buffer a run skips before this byte of it."""
        return 0

    @device
    def load_in_bulk(self, source: Source, place: tuple, target: Int, n_blocks: int, signal: tuple) -> None:
        """Copy a k_tile with TMA, given its address and the atoms left, and the barrier and cache policy."""
        for run in unrolled(self.runs):
            own = place[0] + self.run_offset(source, run, place[1])
            tma.copy_bytes(target + run * n_blocks * self.n_block_bytes, own, source.run_bytes, *signal)

    @device
    def prefetch(self, source: Source, atom: Int) -> None:
        for half in unrolled(self.halves):
            offset = atom * source.atom_step + half * source.half_step
            tma.prefetch_bytes(source.address + offset, source.run_bytes)


@dataclass(frozen=True)
class TransposedRuns(WeightRuns):
    """A tile's n_blocks lie `half_step` apart in the buffer, and each one's k_tiles follow each other."""

    @device
    def source(self, params: Params, work: Work) -> Source:
        problem, size = params.problem, self.n_block_bytes
        atoms_before = (work.expert * problem.n_blocks + work.n_block) * problem.k_atoms + work.k_start
        address = params.weights + HEADER_BYTES + atoms_before * size
        return Source(address, i32(work.n_blocks * size), problem.k_atoms * size, size)

    @device
    def fragment(self, start: Int, n_block: Int, n_blocks: int, thread: Int) -> tuple[Int, Int, Int]:
        return start + n_block * self.n_block_bytes, i32(thread & 31), i32(thread >> 5)

    @device
    def gap_before(self, source: Source, byte: Int) -> Int:
        return udiv(byte, self.n_block_bytes) * (source.half_step - self.n_block_bytes)

    @device
    def load_in_bulk(self, source: Source, place: tuple, target: Int, n_blocks: int, signal: tuple) -> None:
        own, done = place[0], i32(0)
        while done < source.run_bytes:
            tma.copy_bytes(target + done, own, self.n_block_bytes, *signal)
            own, done = own + source.half_step, i32(done + self.n_block_bytes)

    @device
    def prefetch(self, source: Source, atom: Int) -> None:
        tma.prefetch_bytes(source.address + atom * source.atom_step, self.n_block_bytes)


def runs_for(decoder: Decoder, halves: int) -> WeightRuns:
    return (TransposedRuns if decoder.is_transposed else WeightRuns)(decoder, halves)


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


class IndexedRows(NamedTuple):
    rows: Rows
    tokens: Address  # int32: for each row of the product, its row of `x`


@dataclass(frozen=True)
class GatheredTokens:
    """Has a warpgroup copy each row from wherever it lies, 16 bytes a thread. TMA takes only neighbours."""

    m: int

    params: ClassVar = IndexedRows

    @device
    def own_tokens(self, x: IndexedRows, work: Work, thread: Int) -> tuple:
        """Return where the thread's rows start, in chunks. The last row is repeated past the end."""
        rows = tuple(minimum(row + (thread >> 3), work.rows - 1) for row in unrolled(0, self.m, _ROWS_A_TURN))
        first, load = x.tokens + 4 * work.row, load_words("global", 1)
        return tuple(
            i32(load(first + 4 * rows[turn])[0] * (x.rows.pitch >> 4))
            for turn in unrolled(self.m // _ROWS_A_TURN)
        )

    @device
    def load(self, x: Rows, tokens: tuple, rows: Int, k_tile: Int, target: Int, thread: Int) -> None:
        column, own = (
            k_tile * K_TILE_BYTES + (thread & 7) * CHUNK,
            i32(target + swizzled(thread >> 3, thread & 7)),
        )
        exists, start = i32(column < x.size), x.address + column
        for run in unrolled(self.m // _ROWS_A_BRANCH):  # every instruction here delays the consumers
            if run == 0 or run * _ROWS_A_BRANCH < rows:
                for row in unrolled(run * _ROWS_A_BRANCH, (run + 1) * _ROWS_A_BRANCH, _ROWS_A_TURN):
                    copy_whole(
                        own + row * K_TILE_BYTES, advanced(start, tokens[row // _ROWS_A_TURN], 16), exists
                    )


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
            own, size = cursor.w + self.weights.run_offset(source, run, cursor.atoms_left), i32(CHUNK)
            if self.weights.decoder.may_end_early and run // self.weights.halves >= cursor.atoms_left:
                size = i32(0)  # codes may be infinite here
            for turn in unrolled(self.turns_a_run):
                done = turn * WARPGROUP * CHUNK
                place = target + run * self.n_blocks * self.weights.n_block_bytes + done
                byte = done + thread * CHUNK
                copy_if_less(
                    place, own + done + self.weights.gap_before(source, byte), size, byte, source.run_bytes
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
            cursor.w + self.weights.decoder.k_atoms * source.atom_step,
            i32(cursor.atoms_left - self.weights.decoder.k_atoms),
        )
