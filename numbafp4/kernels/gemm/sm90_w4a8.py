"""Hopper's loop along K for MXFP4 weights on FP8 tensor cores."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from numbafp4.arithmetic.primitives import Int, bits_of, i32, minimum
from numbafp4.device.ptx import mma
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.packed import add_bf16x2, pack_bf16x2, unpack_bf16x2
from numbafp4.device.ptx.warp import thread_index, warp_maximum
from numbafp4.device.specialise import device, unrolled
from numbafp4.formats import E4M3
from numbafp4.kernels.gemm.decoders import BytesToBf16, NibblesToBf16
from numbafp4.kernels.gemm.e5m2_decoder import NibblesToE5m2
from numbafp4.kernels.gemm.layout import Codes
from numbafp4.kernels.gemm.loaders import swizzled
from numbafp4.kernels.gemm.pipeline import Slot
from numbafp4.kernels.gemm.problem import Role, Work
from numbafp4.kernels.gemm.sm90_mainloop import Mainloop, Stretch
from numbafp4.kernels.gemm.staging import reclaim

# The k_tiles between promotions. Each rounds the totals, so their number is limited too.
INTERVAL, LONGEST_K = 8, 1 << 15

_X_DECODER = BytesToBf16(Codes(E4M3, None, 0), has_special_values=True)


@dataclass(frozen=True)
class Stash:
    """Holds a thread's totals as bfloat16 in shared memory, since no registers are left for them.

    FP8 multiplies cut each product to about 14 bits of the sum that it joins. That loses a fifth of a long
    sum of one sign, so it is moved here before it grows. Rounding to nearest has no such bias.
    """

    count: int
    offset: int
    holds_output: bool  # between tiles

    @device
    def address(self, group: int) -> Int:
        own = (thread_index() >> 5) * 64 * self.count + 16 * (thread_index() & 31)
        return i32(shared_base() + self.offset + own) + 512 * group

    @device
    def promote(self, acc: Any, is_first: bool) -> None:
        for group in unrolled(self.count // 8):
            words = tuple(
                pack_bf16x2(acc[8 * group + 2 * i], acc[8 * group + 2 * i + 1]) for i in unrolled(4)
            )
            if not is_first:
                held = load_words("shared", 4)(self.address(group))
                words = tuple(add_bf16x2(words[i], held[i]) for i in unrolled(4))
            store_words("shared", 4)(self.address(group), words)

    @device
    def restore(self, acc: Any) -> None:
        for group in unrolled(self.count // 8):
            words = load_words("shared", 4)(self.address(group))
            for i in unrolled(8):
                acc[8 * group + i] += unpack_bf16x2(words[i // 2])[i % 2]


@dataclass(frozen=True)
class W4A8Mainloop:
    """Has a `loop` decode weights over their channel's base, by which the epilogue multiplies."""

    loop: Mainloop
    bases: Any
    stash: Stash

    @property
    def decoder(self) -> NibblesToE5m2:
        return cast(NibblesToE5m2, self.loop.weights.decoder)

    @property
    def exact_decoder(self) -> NibblesToBf16:
        return NibblesToBf16(self.loop.weights.decoder.codes, has_special_values=True)

    @device
    def run(self, work: Work, role: Role, slot: Slot, acc: Any) -> Slot:
        decoder, ways = self.decoder, self.loop.pipeline.tile.split_k
        width, remaining = self.loop.start(work, acc, acc)
        bases = self.bases.read(slot, 0, role)
        if self.has_wide_channels(slot, role):
            return self.run_exactly(work, role, slot, bases, acc)
        offsets, has_promoted = (decoder.offset_for(bases[0]), decoder.offset_for(bases[1])), i32(0)
        while True:
            # Every warpgroup must have a k_tile in the last stretch, to restart its sums with.
            count = i32(INTERVAL * ways) if remaining > (INTERVAL + 1) * ways else remaining
            slot = self.loop.sum(Stretch(count, width, has_promoted, (offsets,)), role, slot, acc, acc)
            remaining = i32(remaining - count)
            if remaining <= 0:
                break
            if has_promoted:
                self.stash.promote(acc, False)
            else:
                if self.stash.holds_output:
                    reclaim(role)
                self.stash.promote(acc, True)
            has_promoted = i32(1)
        if has_promoted:
            self.stash.restore(acc)
        return slot

    @device
    def has_wide_channels(self, slot: Slot, role: Role) -> Int:
        """Each warp reads all 64 bases, so the warpgroup agrees."""
        first, second = self.bases.read(slot, 0, Role(role.n_block, role.split, i32(4 * (role.thread & 31))))
        return warp_maximum(i32(bits_of(first) | bits_of(second) < 0))

    @device
    def run_exactly(self, work: Work, role: Role, slot: Slot, bases: tuple, acc: Any) -> Slot:
        """Widen both operands to bfloat16 in registers. It is several times slower, and rarely needed."""
        tile, remaining = self.loop.pipeline.tile, i32(work.k_end - work.k_start)
        while remaining > 0:
            self.loop.pipeline.wait(slot)
            for k_tile in range(role.split, minimum(tile.k_tiles, remaining), tile.split_k):
                fragment, lane, atom_step = self.loop.fragment(slot, k_tile, role)
                step = i32(0)
                while step < 8:
                    w = self.exact_decoder.operands(i32(fragment + (step >> 2) * atom_step), lane, 0)
                    own = tuple(w[4 * (step & 3) + i] for i in unrolled(4))
                    self.multiply_exactly(own, self.loop.x.address(slot, k_tile), step, work.rows, acc)
                    step = i32(step + 1)
            self.loop.pipeline.release(slot, role.thread)
            slot, remaining = self.loop.pipeline.advance(slot), i32(remaining - tile.k_tiles)
        inverses = np.float32(1) / bases[0], np.float32(1) / bases[1]
        for i in unrolled(self.loop.acc.count):
            acc[i] *= inverses[i // 2 % 2]
        return slot

    @device
    def multiply_exactly(self, w: tuple, x: Int, step: Int, rows: Int, acc: Any) -> None:
        lane = thread_index() & 31
        for group in unrolled(self.loop.acc.count // 4):
            own = i32(x + swizzled(minimum(8 * group + (lane >> 2), rows - 1), step) + 2 * (lane & 2))
            words = tuple(load_words("shared", 1)(own + 8 * half)[0] for half in unrolled(2))
            pairs = tuple(_X_DECODER.placed_pair(words[half], lane) for half in unrolled(2))
            tokens = tuple(_X_DECODER.scaler.apply(pairs[half], 0, 0, 0) for half in unrolled(2))
            sums = mma.multiply(mma.BF16)(tuple(acc[4 * group + i] for i in unrolled(4)), w, tokens, 0, 0)
            for i in unrolled(4):
                acc[4 * group + i] = sums[i]
