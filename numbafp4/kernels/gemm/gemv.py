"""The product for a few rows, as when a model generates text, on `cp.async` and `mma.sync`.

It is over in microseconds, so what counts is how soon all its loads are in flight. A block has only 16 to 64
channels, its warps share out K, and they meet once, to add their sums:

    warp 0   | k_tile 0 |          |          | k_tile 3 |          |  --\\
    warp 1   |          | k_tile 1 |          |          | k_tile 4 |  ---+--> add in order --> epilogue
    warp 2   |          |          | k_tile 2 |          |          |  --/
"""

import dataclasses
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numba import int32

from numbafp4.arithmetic.primitives import Int, i32, minimum, select
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.warp import block_index, from_lane, sync_threads, thread_index
from numbafp4.device.specialise import device, registers, unrolled
from numbafp4.kernels.gemm.epilogues import as_float, float_bits
from numbafp4.kernels.gemm.gemv_mainloop import Cursor, GemvMainloop, Share
from numbafp4.kernels.gemm.gemv_tiles import MOST_ROWS, GemvTile, candidates
from numbafp4.kernels.gemm.layout import WARP_N
from numbafp4.kernels.gemm.loaders import Rows
from numbafp4.kernels.gemm.mma import Accumulators
from numbafp4.kernels.gemm.plan import Parts
from numbafp4.kernels.gemm.problem import Params, Problem, Work
from numbafp4.kernels.gemm.scheduler import read_group
from numbafp4.kernels.grid import Overlap, ceil_udiv, udiv
from numbafp4.runtime.kernel import Address, LaunchConfig

cuda = import_cuda()

# About this many blocks can start beside the kernel before, and this many warps fit a multiprocessor.
_EARLY_BLOCKS, _RESIDENT_WARPS = 1024, 32
_SUM_BYTES = 16 * 32  # of a warp, for one fragment


class RoutedRows(NamedTuple):
    """With a `top_k`, a product's groups are each slot's expert, so that an expert layer needs no sort."""

    rows: Rows
    top_k: int32
    shares: Address  # each slot's weight
    share_dtype: int32  # its place in FLOAT_DTYPES


@cuda.jit
def gemv(spec: "Gemv", params: Params) -> None:
    warp, lane = from_lane(thread_index() >> 5, 0), i32(thread_index() & 31)
    index, column = spec.place(params)
    has_offsets = params.problem.groups != 0 and params.x.top_k == 0
    if spec.overlap.uses_pdl and has_offsets and block_index() < _EARLY_BLOCKS:
        # Earlier kernels may yet change the offsets, so this is only a guess.
        guess = spec.share(params, index, column, warp, 0)[1]
        if guess.rows > 0:
            spec.mainloop.prefetch(params, guess, lane)
    spec.overlap.wait()
    row, share = spec.share(params, index, column, warp, 1)
    if share.rows > 0:
        acc, totals = registers(spec.acc.count, np.float32), registers(4, np.float32)
        cursor = spec.mainloop.start(params, share, warp, lane)
        target = spec.aim(params, share, row, minimum(warp, spec.tile.fragments - 1), lane)
        spec.sum_share(params, share, cursor, warp, lane, acc)
        if spec.reduce(acc, warp, lane, totals):
            spec.epilogue.store(
                spec.epilogue.prepare(params, target), 0, (totals[0], totals[2]), (totals[1], totals[3])
            )


@cuda.jit
def mixing_gemv(spec: "MixingGemv", params: Params) -> None:
    """Do an expert layer's second product, and add each token's slots by their shares.

    A block has one token, and its warps share out the slots as well as K.
    """
    warp, lane, epilogue = from_lane(thread_index() >> 5, 0), i32(thread_index() & 31), spec.epilogue
    token, column = spec.place(params)
    spec.overlap.wait()
    share = spec.slot_share(params, token, column, warp)
    acc, totals = registers(spec.acc.count, np.float32), registers(4, np.float32)
    spec.acc.clear(acc)
    if share.rows > 0:
        cursor = spec.mainloop.start(params, share, warp, lane)
        targets = tuple(spec.aim(params, share, token, i, lane) for i in unrolled(spec.tile.fragments))
        bits = float_bits(params.x.shares, params.x.share_dtype, share.row)
        spec.sum_share(params, share, cursor, warp, lane, acc)
        for i in unrolled(2 * spec.tile.fragments):
            own = epilogue.prepare(params, targets[i // 2])
            bias = own.biases[i % 2] if share.first == 0 else np.float32(0)
            acc[2 * i] = (acc[2 * i] * own.scales[i % 2] + bias) * as_float(params.x.share_dtype, bits)
    if spec.reduce(acc, warp, lane, totals):
        target = spec.aim(params, Share(0, token, i32(1), column, 0, 0), token, warp, lane)
        epilogue.store_token(target, 0, (totals[0], totals[2]))


@dataclass(frozen=True)
class Gemv:
    """The kernel's spec."""

    tile: GemvTile
    parts: Parts
    overlap: Overlap

    x: ClassVar = SimpleNamespace(params=RoutedRows)

    @device
    def place(self, params: Params) -> tuple[Int, Int]:
        """Return the block's place down the output, and across it."""
        columns = ceil_udiv(params.problem.n, WARP_N * self.tile.fragments)
        index = udiv(block_index(), columns) if block_index() >= columns else i32(0)
        return index, i32(block_index() - index * columns)

    @device
    def share(self, params: Params, index: Int, column: Int, warp: Int, attempt: int) -> tuple[Int, Share]:
        """Return the block's first row of the output, and the warp's work."""
        problem, step = params.problem, i32(self.tile.warps)
        if params.x.top_k:
            expert = read_group(problem, index, problem.experts, problem.experts)
            return index, Share(
                expert, udiv(index, params.x.top_k), i32(expert < problem.experts), column, warp, step
            )
        if problem.groups:
            expert, rows = self.m_block_from(problem, index, attempt)
            return index, Share(expert, index, rows, column, warp, step)
        row = i32(index * MOST_ROWS)
        return row, Share(i32(0), row, minimum(problem.rows - row, MOST_ROWS), column, warp, step)

    @device
    def m_block_from(self, problem: Problem, row: Int, attempt: int) -> tuple[Int, Int]:
        """Return the expert and the rows of the m_block that starts at this row, or no rows if none does.

        Where experts have few rows most start one, so every row gets blocks. Each thread looks at
        a run of experts, and the one whose run has the row bisects it.
        """
        m, threads, answer = MOST_ROWS, 32 * self.tile.warps, shared_base() + self.answers + 4 * attempt
        if thread_index() == 0:
            store_words("shared", 1)(answer, (i32(0),))
        sync_threads(0, threads)
        run = ceil_udiv(problem.experts, threads)
        first = minimum(thread_index() * run, problem.experts)
        last = minimum(first + run, problem.experts)
        start, end = read_group(problem, first, 0, problem.rows), read_group(problem, last, 0, problem.rows)
        if start <= row < end:
            while last - first > 1:
                middle = i32((first + last) >> 1)
                offset = read_group(problem, middle, 0, problem.rows)
                first, start = (
                    i32(select(offset <= row, middle, first)),
                    i32(select(offset <= row, offset, start)),
                )
                last, end = i32(select(offset <= row, last, middle)), i32(select(offset <= row, end, offset))
            if (row - start) % m == 0:
                store_words("shared", 1)(answer, (i32(first << 4 | minimum(end - row, m)),))
        sync_threads(0, threads)
        word = load_words("shared", 1)(answer)[0]
        return i32(word >> 4), i32(word & 15)

    @device
    def aim(self, params: Params, share: Share, row: Int, fragment: Int, lane: Int) -> Any:
        """Epilogues take a warp as one of the four that have an n_block."""
        place, zero = i32(share.column * self.tile.fragments + fragment), i32(0)
        work = Work(share.expert, row, share.rows, i32(place >> 2), zero, zero, zero, zero)
        return self.epilogue.aim(params, work, zero, i32(32 * (place & 3) + lane))

    @device
    def sum_share(self, params: Params, share: Share, cursor: Cursor, warp: Int, lane: Int, acc: Any) -> None:
        self.acc.clear(acc)
        if self.special_mainloop and load_words("global", 1)(params.weights)[0]:
            self.special_mainloop.run(params, share, cursor, warp, lane, acc)
        else:
            self.mainloop.run(params, share, cursor, warp, lane, acc)

    @device
    def reduce(self, acc: Any, warp: Int, lane: Int, totals: Any) -> bool:
        """Add the warps' sums in order. The first few warps get a fragment's totals each, and say so."""
        for fragment in unrolled(self.tile.fragments):
            own = i32(self.mainloop.ring(warp) + fragment * _SUM_BYTES + 16 * lane)
            store_words("shared", 4)(own, self.acc.words(acc, fragment))
        sync_threads(0, 32 * self.tile.warps)
        if warp >= self.tile.fragments:
            return False
        self.totals.clear(totals)
        for other in unrolled(self.tile.warps):
            self.totals.add_from_shared(
                totals, i32(self.mainloop.ring(other) + warp * _SUM_BYTES + 16 * lane), 0
            )
        return True

    def alternatives(self, architecture: str, batch_invariant: bool) -> list["Gemv"]:
        """Return the specs that other sizes of the same product can be given."""
        return [dataclasses.replace(self, tile=tile) for tile in candidates(self.parts)]

    @property
    def launch_config(self) -> LaunchConfig:
        warps = self.tile.warps
        return LaunchConfig(
            32 * warps,
            self.answers + 8,
            _RESIDENT_WARPS // warps,
            self.overlap.uses_pdl,
        )

    @property
    def answers(self) -> int:
        """After the rings, shared memory has a word for each search of the offsets."""
        return self.tile.warps * self.mainloop.ring_bytes

    @property
    def epilogue(self) -> Any:
        return self.parts.epilogue

    @property
    def acc(self) -> Accumulators:
        return Accumulators(4 * self.tile.fragments, False)

    @property
    def totals(self) -> Accumulators:
        return Accumulators(4, False)

    @property
    def mainloop(self) -> GemvMainloop:
        return GemvMainloop(self.tile, self.parts.decoder, self.epilogue.halves, self.parts.promotion)

    @property
    def special_mainloop(self) -> GemvMainloop | None:
        decoder = self.parts.decoder.for_special_values
        return None if decoder is None else dataclasses.replace(self.mainloop, decoder=decoder)


@dataclass(frozen=True)
class MixingGemv(Gemv):
    @device
    def slot_share(self, params: Params, token: Int, column: Int, warp: Int) -> Share:
        """Each of the token's slots gets as many warps. Any that are left over get no rows."""
        problem, top_k = params.problem, params.x.top_k
        ways = udiv(self.tile.warps, top_k)
        choice = udiv(warp, ways)
        slot = i32(token * top_k + minimum(choice, top_k - 1))
        expert = read_group(problem, slot, problem.experts, problem.experts)
        return Share(
            expert,
            slot,
            i32((choice < top_k) & (expert < problem.experts)),
            column,
            i32(warp - choice * ways),
            ways,
        )

    def alternatives(self, architecture: str, batch_invariant: bool) -> list["Gemv"]:
        return [self]
