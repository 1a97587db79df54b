"""Multiplying a k_tile, and adding up sums that were split along K.

A thread's accumulators `acc` are four for every eight tokens: its first channel's even and odd token, and
then its second channel's.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, bits_of, float_of, i32
from numbafp4.device.ptx import mma, wgmma
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.warp import sync_threads
from numbafp4.device.specialise import device, unrolled
from numbafp4.kernels.gemm.problem import WARPGROUP, Role

_GROUP_BYTES = 16 * WARPGROUP


@dataclass(frozen=True)
class Accumulators:
    count: int
    are_integers: bool

    @property
    def dtype(self) -> type[np.generic]:
        return np.int32 if self.are_integers else np.float32

    @device
    def clear(self, acc: Any) -> None:
        for i in unrolled(self.count):
            acc[i] = 0


@dataclass(frozen=True)
class Wgmma:
    """Hopper's multiply, which reads `x` from shared memory, at the narrowest of `widths` that fits."""

    types: mma.Multiply
    widths: range
    overwrites: bool  # each k_tile's sums start from zero

    @device
    def start(self, acc: Any, operands: tuple, descriptor: Int, width: Int) -> None:
        wgmma.multiply(self.widths, self.types, self.overwrites)(acc, operands, descriptor, width)

    @device
    def pin(self, acc: Any) -> None:
        wgmma.pin(self.widths[-1] // 2, self.types.is_integer)(acc)


@dataclass(frozen=True)
class MmaSync:
    """The warp-wide multiply, which takes both operands in registers."""

    types: mma.Multiply

    @device
    def accumulate(
        self, sums: tuple, w: tuple, w_scales: tuple, x: tuple, x_scales: tuple, half: int
    ) -> tuple:
        """Add a k_tile for the first or second `half` of the sixteen tokens whose matrices are in `x`."""
        for step in unrolled(4):
            a, b = tuple(w[4 * step + i] for i in unrolled(4)), (x[step][2 * half], x[step][2 * half + 1])
            sums = mma.multiply(self.types)(sums, a, b, w_scales[step], x_scales[step])
        return sums


@dataclass(frozen=True)
class SplitK:
    """Adds the sums of `ways` warpgroups into the first's, through shared memory and in a fixed order."""

    ways: int
    acc: Accumulators
    offset: int

    @device
    def reduce(self, acc: Any, role: Role) -> None:
        groups = self.acc.count // 4
        split_bytes = groups * _GROUP_BYTES
        start = i32(
            shared_base() + self.offset + role.n_block * (self.ways - 1) * split_bytes + 16 * role.thread
        )
        if role.split:
            own = i32(start + (role.split - 1) * split_bytes)
            for group in unrolled(groups):
                words = tuple(self.word_of(acc[4 * group + i]) for i in unrolled(4))
                store_words("shared", 4)(own + group * _GROUP_BYTES, words)
        sync_threads(1 + role.n_block, WARPGROUP * self.ways)
        if not role.split:
            for other in range(self.ways - 1):
                for group in unrolled(groups):
                    words = load_words("shared", 4)(i32(start + other * split_bytes) + group * _GROUP_BYTES)
                    for i in unrolled(4):
                        at = 4 * group + i
                        acc[at] = (
                            i32(acc[at] + words[i]) if self.acc.are_integers else acc[at] + float_of(words[i])
                        )
        sync_threads(1 + role.n_block, WARPGROUP * self.ways)  # before the next tile's sums overwrite these

    @device
    def word_of(self, value: Any) -> Int:
        return value if self.acc.are_integers else bits_of(value)
