"""Hopper's loop along K for MXFP4 weights on FP8 tensor cores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, bits_of, i32, minimum
from numbafp4.device.ptx import mma, wgmma
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.packed import unpack_bf16x2
from numbafp4.device.ptx.warp import from_lane, thread_index, warp_maximum
from numbafp4.device.ptx.words import permute_bytes
from numbafp4.device.specialise import device, unrolled
from numbafp4.formats import E4M3
from numbafp4.kernels.gemm.decoders import BytesToBf16, NibblesToBf16
from numbafp4.kernels.gemm.e5m2_decoder import scale_offsets
from numbafp4.kernels.gemm.layout import Codes
from numbafp4.kernels.gemm.loaders import swizzled
from numbafp4.kernels.gemm.pipeline import Slot
from numbafp4.kernels.gemm.problem import Role, Work
from numbafp4.kernels.gemm.sm90_mainloop import Mainloop
from numbafp4.kernels.grid import udiv

_ZEROS = (np.int32(0),) * 4
_X_DECODER = BytesToBf16(Codes(E4M3, None, 0), has_special_values=True)


@dataclass(frozen=True)
class Stash:
    """Holds the top 16 bits of each of a thread's totals in shared memory, since no registers are left.

    FP8 multiplies cut each product to about 14 bits of the sum that it joins. With only the remainder left in
    the accumulator, that sum stays small, and moving the top bits out rounds nothing.
    """

    count: int
    offset: int

    @device
    def address(self, group: int) -> Int:
        own = (thread_index() >> 5) * 64 * self.count + 16 * (thread_index() & 31)
        return i32(shared_base() + self.offset + own) + 512 * group

    @device
    def clear(self) -> None:
        for group in unrolled(self.count // 8):
            store_words("shared", 4)(self.address(group), _ZEROS)

    @device
    def restore(self, acc: Any, group: int) -> None:
        words = load_words("shared", 4)(self.address(group))
        for i in unrolled(8):
            acc[8 * group + i] += unpack_bf16x2(words[i // 2])[i % 2]

    @device
    def promote(self, acc: Any) -> None:
        for group in unrolled(self.count // 8):
            self.restore(acc, group)
            bits = tuple(bits_of(acc[8 * group + i]) for i in unrolled(8))
            tops = tuple(permute_bytes(bits[2 * i], bits[2 * i + 1], 0x7632) for i in unrolled(4))
            store_words("shared", 4)(self.address(group), tops)
            for i in unrolled(8):
                acc[8 * group + i] -= unpack_bf16x2(tops[i // 2])[i % 2]


@dataclass(frozen=True)
class W4A8Mainloop(Mainloop):
    """Decodes weights over their channel's base, and multiplies by that at the end."""

    bases: Any
    stash: Stash

    @property
    def exact_decoder(self) -> NibblesToBf16:
        return NibblesToBf16(self.weights.decoder.codes, has_special_values=True)

    @device
    def run(self, work: Work, role: Role, slot: Slot, acc: Any) -> Slot:
        tile, decoder = self.pipeline.tile, self.weights.decoder
        width, remaining = self.start(work, acc, acc)
        if self.has_wide_channels(slot, role):
            return self.run_exactly(work, role, slot, acc)
        bases = self.bases.read(slot, 0, role)
        offsets, interval = scale_offsets(bases[0], bases[1]), decoder.promotion_interval * tile.split_k
        # Neighbours promote at different times, so that they keep the tensor cores busy for each other.
        neighbour = from_lane(work.n_block + role.n_block, 0)
        due = i32(remaining - interval + 2 * tile.split_k * (1 - neighbour + 3 * udiv(neighbour, 3)))
        has_stash = due > 2
        if has_stash:
            self.stash.clear()
        while True:
            self.pipeline.wait(slot)
            for turn in unrolled(tile.k_tiles // tile.split_k):
                k_tile = turn * tile.split_k + role.split
                if (tile.split_k == 1 and turn == 0) or k_tile < remaining:
                    fragment, lane, atom_step = self.fragment(slot, k_tile, role)
                    operands = decoder.relative_operands(fragment, lane, atom_step, offsets)
                    self.mma.start(acc, operands, self.descriptor(slot, turn, role), width)
                    wgmma.wait()
                    self.mma.pin(acc)
            self.pipeline.release(slot, role.thread)
            slot, remaining = self.pipeline.advance(slot), i32(remaining - tile.k_tiles)
            if remaining <= 0:
                break
            if remaining > 2 and remaining <= due:
                self.stash.promote(acc)
                self.mma.pin(acc)
                due = i32(due - interval)
        if has_stash:
            for group in unrolled(self.acc.count // 8):
                self.stash.restore(acc, group)
        for i in unrolled(self.acc.count):
            acc[i] *= bases[i // 2 % 2]
        return slot

    @device
    def has_wide_channels(self, slot: Slot, role: Role) -> Int:
        """Each warp reads all 64 bases, so the warpgroup agrees."""
        first, second = self.bases.read(slot, 0, Role(role.n_block, role.split, i32(4 * (role.thread & 31))))
        return warp_maximum(i32(bits_of(first) | bits_of(second) < 0))

    @device
    def run_exactly(self, work: Work, role: Role, slot: Slot, acc: Any) -> Slot:
        """Widen both operands to bfloat16 in registers. It is several times slower, and rarely needed."""
        tile, remaining = self.pipeline.tile, i32(work.k_end - work.k_start)
        while remaining > 0:
            self.pipeline.wait(slot)
            for k_tile in range(role.split, minimum(tile.k_tiles, remaining), tile.split_k):
                fragment, lane, atom_step = self.fragment(slot, k_tile, role)
                step = i32(0)
                while step < 8:
                    w = self.exact_decoder.operands(i32(fragment + (step >> 2) * atom_step), lane, 0)
                    own = tuple(w[4 * (step & 3) + i] for i in unrolled(4))
                    self.multiply_exactly(own, self.x.address(slot, k_tile), step, work.rows, acc)
                    step = i32(step + 1)
            self.pipeline.release(slot, role.thread)
            slot, remaining = self.pipeline.advance(slot), i32(remaining - tile.k_tiles)
        return slot

    @device
    def multiply_exactly(self, w: tuple, x: Int, step: Int, rows: Int, acc: Any) -> None:
        lane = thread_index() & 31
        for group in unrolled(self.acc.count // 4):
            own = i32(x + swizzled(minimum(8 * group + (lane >> 2), rows - 1), step) + 2 * (lane & 2))
            words = tuple(load_words("shared", 1)(own + 8 * half)[0] for half in unrolled(2))
            pairs = tuple(_X_DECODER.placed_pair(words[half], lane) for half in unrolled(2))
            tokens = tuple(_X_DECODER.scaler.apply(pairs[half], 0, 0, 0) for half in unrolled(2))
            sums = mma.multiply(mma.BF16)(tuple(acc[4 * group + i] for i in unrolled(4)), w, tokens, 0, 0)
            for i in unrolled(4):
                acc[4 * group + i] = sums[i]
