"""Codes in bytes: a row is a little-endian stream of bits."""

from dataclasses import dataclass
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32, i64
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.formats import ElementFormat, packing_group


@dataclass(frozen=True)
class Packing:
    """Writes *groups*: the fewest `codes` that fill whole bytes."""

    element: ElementFormat

    @property
    def codes(self) -> int:
        return packing_group(self.element)[0]

    @property
    def nbytes(self) -> int:
        return packing_group(self.element)[1]

    @device
    def store(self, data: Any, group: int, word: Int) -> None:
        for i in range(self.nbytes):
            data[group * self.nbytes + i] = (word >> 8 * i) & 0xFF

    @device
    def pack(self, codes: Any, start: int, count: int, data: Any, group: int) -> None:
        """Fill a group from the `count` codes at `start`, and with zeros if they are too few."""
        bits = self.element.bits
        word = i64(0)
        for i in range(min(self.codes, count)):
            word |= (i64(codes[start + i]) & (1 << bits) - 1) << bits * i
        self.store(data, group, word)


@inline
def code_in_row(data: Any, start: int, column: int, bits: int) -> Int:
    """Return one code of the packed row at `start`. It reads no byte that the code does not touch."""
    at, shift = start + (column * bits >> 3), column * bits & 7
    word = i32(data[at]) | (i32(data[at + 1]) << 8 if shift + bits > 8 else 0)
    return i32((word >> shift) & ((1 << bits) - 1))


@inline
def respaced(word: Int, bits: int, before: int, after: int) -> Int:
    """Move four codes from `before` bits apart to `after`. The three sizes should be constants."""
    if before == after == bits:
        return i32(word)
    moved = i32(word & 0)
    for i in unrolled(4):
        moved = i32(moved | ((word >> i * before) & (1 << bits) - 1) << i * after)
    return moved
