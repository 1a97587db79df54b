"""Decoding MXFP4 to E5M2, which FP8 tensor cores multiply with E4M3 activations: *W4A8*.

Each block gets a table of its eight magnitudes over the channel's base, and one byte permute looks up four
codes in it. That rounds nothing.
"""

from dataclasses import dataclass
from typing import ClassVar

from numbafp4.arithmetic.primitives import Float, Int, bits_of, i32
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.ptx.mma import Multiply
from numbafp4.device.ptx.words import add_bytes, permute_bytes
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.formats import E5M2
from numbafp4.kernels.gemm.decoders import Decoder
from numbafp4.kernels.gemm.layout import MAGNITUDES

W4A8 = Multiply("e5m2", "e4m3")

_SIGNS = 0x80808080


@dataclass(frozen=True)
class NibblesToE5m2(Decoder):
    """A lane's four neighbours along K are a pair from each of two lanes of the bfloat16 multiply."""

    uses_bases: ClassVar = True

    @device
    def offset_for(self, base: Float) -> Int:
        """Return what takes four times a stored scale, read as signed, to the E5M2 code of its 1.0."""
        return i32(4 * (E5M2.bias + 256 - self.codes.placement - (bits_of(base) >> 23)))

    @device
    def operands(self, fragment: Int, lane: Int, atom_step: Int, offsets: tuple) -> tuple:  # type: ignore[override]
        """Return four registers for each of the four multiplies, given both channels' offsets."""
        return self.atom(fragment, lane, offsets) + self.atom(fragment + atom_step, lane, offsets)

    @device
    def atom(self, fragment: Int, lane: Int, offsets: tuple) -> tuple:
        # Half of the lanes load the second pair first, which keeps the loads in different banks.
        swap, load = lane >> 3 & 1, load_words("shared", 2)
        own = 16 * (lane & -4) + 32 * (lane & 1) + 4 * (lane & 2)
        first, second = load(fragment + i32(own + 16 * swap)), load(fragment + i32(own + 16 - 16 * swap))
        stored = load_words("shared", 1)(fragment + i32(lane & -4) + self.codes.code_bytes)[0]
        ones = tuple(add_bytes(offsets[i % 2], stored, 4 << 8 * i) for i in unrolled(4))
        order = i32(0x4444 * swap)
        return _step(first[0], second[0], order, ones[0], ones[1]) + _step(
            first[1], second[1], order, ones[2], ones[3]
        )


@inline
def _step(near: Int, far: Int, order: Int, first_one: Int, second_one: Int) -> tuple:
    """Even bytes hold the first channel's magnitudes and the second's signs, and odd bytes the reverse."""
    even, odd = permute_bytes(near, far, 0x6420 ^ order), permute_bytes(near, far, 0x7531 ^ order)
    first, second = _looked_up(even, first_one), _looked_up(odd, second_one)
    return (
        i32(permute_bytes(first[0], first[1], 0x6420) | odd << 4 & _SIGNS),
        i32(permute_bytes(second[0], second[1], 0x6420) | even << 4 & _SIGNS),
        i32(permute_bytes(first[0], first[1], 0x7531) | odd & _SIGNS),
        i32(permute_bytes(second[0], second[1], 0x7531) | even & _SIGNS),
    )


@inline
def _looked_up(codes: Int, one: Int) -> tuple[Int, Int]:
    """Zero is zero under any scale, so a block of zeros may have one that E5M2 lacks."""
    small = i32(one * 0x01010100 + 0x01FFFC00)  # 0, 0.5, 1, 1.5
    large = i32(one * 0x01010101 + 0x0A080604)  # 2, 3, 4, 6
    magnitudes = i32(codes & MAGNITUDES)
    return permute_bytes(small, large, magnitudes), permute_bytes(small, large, magnitudes >> 16)
