"""Multiplying a k_tile.

A thread's accumulators `acc` are four for every eight tokens: its first channel's even and odd token, and
then its second channel's.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, bits_of, float_of, i32
from numbafp4.device.ptx import mma, wgmma
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.specialise import device, unrolled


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

    @device
    def words(self, acc: Any, group: int) -> tuple:
        """Return the bits of four sums."""
        return tuple(
            acc[4 * group + i] if self.are_integers else bits_of(acc[4 * group + i]) for i in unrolled(4)
        )

    @device
    def add_from_shared(self, acc: Any, start: Int, group_bytes: int) -> None:
        for group in unrolled(self.count // 4):
            words = load_words("shared", 4)(start + group * group_bytes)
            for i in unrolled(4):
                at = 4 * group + i
                acc[at] = i32(acc[at] + words[i]) if self.are_integers else acc[at] + float_of(words[i])


@dataclass(frozen=True)
class Wgmma:
    """Hopper's multiply, which reads `x` from shared memory, at the narrowest of `widths` that fits."""

    types: mma.Multiply
    widths: range
    may_restart: bool  # a k_tile's sums from zero

    @device
    def start(self, acc: Any, operands: tuple, descriptor: Int, width: Int, restarts: Int = 1) -> None:
        wgmma.multiply(self.widths, self.types, self.may_restart)(acc, operands, descriptor, width, restarts)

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
