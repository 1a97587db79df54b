"""Hopper's consumers for FP8 in blocks: 1 x 128 activations by weights whose n_blocks share a scale.

These compute `x @ w.T` itself, with both operands in shared memory. A thread then has a few tokens and many
channels, so it needs few scales for each k_tile. The two warpgroups take *slices* of 64 tokens in turn.
Of each 16 channels a thread has four neighbours, and its eight sums for two tokens are in this order:

    token      first   first   second  second  first   first   second  second
    channel    0       2       0       2       1       3       1       3
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Float, Int, float_of, i32, minimum
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx import wgmma
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.mma import Multiply
from numbafp4.device.ptx.warp import from_lane, sync_warp
from numbafp4.device.specialise import device, inline, registers, unrolled
from numbafp4.kernels.gemm.epilogues import Target, bias_at
from numbafp4.kernels.gemm.layout import ATOM_N, K_TILE_BYTES, WARP_N
from numbafp4.kernels.gemm.loaders import swizzled
from numbafp4.kernels.gemm.pipeline import Slot, first_slot
from numbafp4.kernels.gemm.problem import Params, Role, Work
from numbafp4.kernels.gemm.scaling import ONES, token_place
from numbafp4.kernels.gemm.sm90 import Sm90Gemm

_BOX_ROWS = 16
_SLICE_ROWS, _SLICE_SUMS, _CHANNELS = 64, 64, 2 * ATOM_N
_BOX_BYTES = _BOX_ROWS * 2 * ATOM_N


@inline
def _first_row(role: Role, slice: int) -> Int:
    return i32((2 * slice + role.n_block) * _SLICE_ROWS)


@inline
def _float_at(address: Int) -> Float:
    return float_of(load_words("shared", 1)(address)[0])


@inline
def _pair(totals: Any, slice: int, fragment: int, token: int, pair: int) -> tuple:
    at = slice * _SLICE_SUMS + 8 * fragment + 2 * token + pair
    return totals[at], totals[at + 4]


@inline
def _promote(totals: Any, slice: int, acc: Any, scales: tuple) -> None:
    wgmma.pin(_SLICE_SUMS, False)(acc)
    for i in unrolled(_SLICE_SUMS):
        totals[slice * _SLICE_SUMS + i] += acc[i] * scales[i // 32 * 2 + i // 2 % 2]


@dataclass(frozen=True)
class BlockScaledGemm(Sm90Gemm):
    @device
    def consume(self, params: Params, role: Role) -> None:
        problem, slot = params.problem, first_slot()
        totals = registers(self.acc.count, np.float32)
        while True:
            work = self.pipeline.next_work(slot, problem)
            if work.rows == 0:
                break
            if work.n_blocks == 0:
                slot = self.skip_tile(work, role, slot)
                continue
            self.start_from_bias(params, work, role, totals)
            slot = self.sum_k_tiles(work, role, slot, totals)
            if self.reduce(totals, role, problem.splits):
                self.write(params, work, role, totals)
            sync_warp()
        tma.wait_for_stores()

    @device
    def start_from_bias(self, params: Params, work: Work, role: Role, totals: Any) -> None:
        self.acc.clear(totals)
        if params.out.bias and work.k_start == 0:
            first = work.n_block * ATOM_N + 4 * (role.thread & 3)
            for i in unrolled(_CHANNELS // 4):
                channel = minimum(first + i // 4 * WARP_N + i % 4, params.problem.n - 1)
                bias = bias_at(params.out, work.expert, channel)
                for row in unrolled(2 * self.slices):
                    totals[row // 2 * _SLICE_SUMS + i // 4 * 8 + i % 2 * 4 + row % 2 * 2 + i % 4 // 2] = bias

    @device
    def scales(self, slot: Slot, role: Role, slice: int) -> tuple:
        """Return the products of each n_block's scale with each of the thread's two tokens'."""
        channels, tokens = self.producer.regions[2:]
        row = _first_row(role, slice) + (role.thread >> 5) * 16 + token_place(role.thread >> 2 & 7)
        by_channel = tuple(_float_at(channels.address(slot, 0) + 4 * ATOM_N * i) for i in unrolled(2))
        by_token = tuple(_float_at(tokens.address(slot, 0) + i32(4 * row) + 32 * i) for i in unrolled(2))
        return tuple(by_channel[i // 2] * by_token[i % 2] for i in unrolled(4))

    @device
    def sum_k_tiles(self, work: Work, role: Role, slot: Slot, totals: Any) -> Slot:
        acc, remaining = registers(_SLICE_SUMS, np.float32), i32(work.k_end - work.k_start)
        self.clear(acc)
        if self.tile.streams:
            slot, remaining = self.sum_pairs(remaining, role, slot, acc, totals), i32(remaining & 1)
        while remaining > 0:
            self.pipeline.wait(slot)
            for slice in unrolled(self.slices):
                if _first_row(role, slice) < work.rows:
                    scales = self.multiply(slot, role, slice, acc)
                    wgmma.wait()
                    _promote(totals, slice, acc, scales)
            self.pipeline.release(slot, role.thread)
            remaining, slot = i32(remaining - 1), self.pipeline.advance(slot)
        return slot

    @device
    def sum_pairs(self, remaining: Int, role: Role, slot: Slot, acc: Any, totals: Any) -> Slot:
        """Promote one k_tile's sums under the multiplies of the next. Only a lone slice has the registers."""
        other = registers(_SLICE_SUMS, np.float32)
        self.clear(other)
        while remaining > 1:
            following = self.pipeline.advance(slot)
            self.pipeline.wait(slot)
            first = self.multiply(slot, role, 0, acc)
            self.pipeline.wait(following)
            second = self.multiply(following, role, 0, other)
            wgmma.wait_for_earlier()
            self.pipeline.release(slot, role.thread)
            _promote(totals, 0, acc, first)
            wgmma.wait()
            self.pipeline.release(following, role.thread)
            _promote(totals, 0, other, second)
            remaining, slot = i32(remaining - 2), self.pipeline.advance(following)
        return slot

    @device
    def clear(self, acc: Any) -> None:
        for i in unrolled(_SLICE_SUMS):
            acc[i] = 0
        wgmma.pin(_SLICE_SUMS, False)(acc)

    @device
    def multiply(self, slot: Slot, role: Role, slice: int, acc: Any) -> tuple:
        """Start a slice's multiplies, and return the scales for their sums."""
        x, w = self.producer.regions[:2]
        run_bytes = self.tile.n_blocks * self.producer.weights.n_block_bytes
        weights = tuple(wgmma.describe_core_matrices(w.address(slot, 0) + i * run_bytes) for i in unrolled(2))
        tokens = wgmma.describe_rows(x.address(slot, 0) + _first_row(role, slice) * K_TILE_BYTES)
        wgmma.multiply_from_shared(_CHANNELS, self.types)(acc, tokens, weights)
        return self.scales(slot, role, slice)

    @device
    def write(self, params: Params, work: Work, role: Role, totals: Any) -> None:
        warp = from_lane(role.thread >> 5, 0)
        tma.wait_for_stores()
        sync_warp()
        for slice in unrolled(self.slices):
            row = i32(_first_row(role, slice) + warp * _BOX_ROWS)
            if self.is_staged and row + _BOX_ROWS <= work.rows:
                self.store_in_bulk(params, work, row, role.thread & 31, totals, slice)
            elif row < work.rows:
                self.store_directly(params, work, row, role.thread & 31, totals, slice)

    @device
    def store_in_bulk(self, params: Params, work: Work, row: Int, lane: Int, totals: Any, slice: int) -> None:
        boxes = i32(shared_base() + self.tile.scratch_start + row * (2 * _BOX_BYTES // _BOX_ROWS))
        for fragment in unrolled(_CHANNELS // WARP_N):
            for token in unrolled(2):
                pairs = tuple(_pair(totals, slice, fragment, token, i) for i in unrolled(2))
                words = tuple(self.parts.epilogue.packed(pairs[i][0], pairs[i][1]) for i in unrolled(2))
                own = swizzled(8 * token + (lane >> 2), fragment % 4 * 2 + (lane >> 1 & 1)) + 8 * (lane & 1)
                store_words("shared", 2)(i32(boxes + own) + fragment // 4 * _BOX_BYTES, words)
        tma.fence_async_proxy()
        sync_warp()
        if tma.elected():
            for box in range(work.n_blocks):
                column = (work.n_block + box) * ATOM_N
                tma.store_box(params.out.matrix, column, work.row + row, boxes + box * _BOX_BYTES)

    @device
    def store_directly(
        self, params: Params, work: Work, row: Int, lane: Int, totals: Any, slice: int
    ) -> None:
        epilogue, n = self.parts.epilogue, params.problem.n
        row, first = row + (lane >> 2), i32(work.n_block * ATOM_N + 4 * (lane & 3))
        columns = minimum(n, (work.n_block + work.n_blocks) * ATOM_N) - first
        start = params.out.address + ((work.row + row) * n + first) * epilogue.dtype.itemsize
        for pair in unrolled(_CHANNELS // 8):
            column = pair // 2 * WARP_N + pair % 2 * 2
            rows = tuple(i32(work.rows - row) if column + i < columns else i32(0) for i in unrolled(2))
            address = start + column * epilogue.dtype.itemsize
            target = Target(address, n * epilogue.dtype.itemsize, rows, 0, ONES, ONES)
            for token in unrolled(2):
                epilogue.store_token(target, 8 * token, _pair(totals, slice, pair // 2, token, pair % 2))

    @property
    def slices(self) -> int:
        """Each warpgroup has this many."""
        return self.tile.m // (2 * _SLICE_ROWS)

    @property
    def is_staged(self) -> bool:
        """Each warp stages its own rows, so a cluster may split K too."""
        return self.parts.has_aligned_rows

    @property
    def output_box(self) -> tuple[int, int]:
        return _BOX_ROWS, self.epilogue.row_bytes

    @property
    def types(self) -> Multiply:
        return Multiply(self.parts.decoder.types.b, self.parts.decoder.types.a)
