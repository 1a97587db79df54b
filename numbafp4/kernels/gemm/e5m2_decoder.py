"""Decoding MXFP4 to E5M2, which FP8 tensor cores multiply with E4M3 activations: *W4A8*.

E5M2 is the top byte of a float16. So two codes are placed in float16s, where they are worth their values
times 2**-14, and one packed multiply applies their scale over the channel's base. That rounds nothing.
"""

from dataclasses import dataclass
from typing import ClassVar

from numbafp4.arithmetic.floats import FLOAT16
from numbafp4.arithmetic.primitives import Float, Int, bits_of, i32, select
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.ptx.mma import Multiply
from numbafp4.device.ptx.packed import multiply_by_half
from numbafp4.device.ptx.words import permute_bytes
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.kernels.gemm.bases import SCALES
from numbafp4.kernels.gemm.decoders import Decoder
from numbafp4.kernels.gemm.layout import unpack_for_float16

W4A8 = Multiply("e5m2", "e4m3")

_BOTH, _EACH_BYTE = 0x00010001, 0x01010101
_FLOAT16_ONE = 0x3C00


@dataclass(frozen=True)
class NibblesToE5m2(Decoder):
    """A lane's four neighbours along K are a pair of each of two lanes of the bfloat16 multiply."""

    promotion_interval: int = 8  # k_tiles

    uses_bases: ClassVar = True

    @device
    def relative_operands(self, fragment: Int, lane: Int, atom_step: Int, offsets: Int) -> tuple:
        """Return four registers for each of the four multiplies, given the channels' `scale_offsets`."""
        return self.atom(fragment, lane, offsets) + self.atom(fragment + atom_step, lane, offsets)

    @device
    def atom(self, fragment: Int, lane: Int, offsets: Int) -> tuple:
        # Half of the lanes load the second pair first, which keeps the loads in different banks.
        swap, load = 2 * (lane & 8), load_words("shared", 2)
        own = 16 * (lane & -4) + 32 * (lane & 1) + 4 * (lane & 2)
        first, second = load(fragment + i32(own + swap)), load(fragment + i32(own + 16 - swap))
        stored = load_words("shared", 1)(fragment + i32(lane & -4) + self.codes.code_bytes)[0]
        factors, top_bytes = _factors(stored, offsets), i32(select(swap, 0x3175, 0x7531))
        return tuple(
            register
            for block in unrolled(2)
            for register in self.step(first[block], second[block], factors, block, top_bytes)
        )

    @device
    def step(self, first: Int, second: Int, factors: tuple, block: int, top_bytes: Int) -> tuple:
        pairs = unpack_for_float16(first) + unpack_for_float16(second)
        scaled = tuple(_times(pairs[i], factors[i % 2], block) for i in unrolled(8))
        return tuple(permute_bytes(scaled[i], scaled[4 + i], top_bytes) for i in unrolled(4))


@inline
def scale_offsets(first_base: Float, second_base: Float) -> Int:
    """Return what takes a word of both channels' scales, modulo 16, to where the largest is 15."""
    first, second = ~(bits_of(first_base) >> 23) & SCALES - 1, ~(bits_of(second_base) >> 23) & SCALES - 1
    return i32((first | second << 8) * _BOTH)


@inline
def _factors(stored: Int, offsets: Int) -> tuple[Int, Int]:
    """Return each channel's float16 for both blocks. They lie from 1 to 2**15, whatever a scale is."""
    # Stored scales skip NaN's byte where they wrap round, so those before it are moved up by one.
    exponents = (stored & 0x0F * _EACH_BYTE) + (stored >> 7 & _EACH_BYTE) + offsets
    first, second = (exponents & 0x000F * _BOTH) << 10, (exponents & 0x0F00 * _BOTH) << 2
    return i32(first + _FLOAT16_ONE * _BOTH), i32(second + _FLOAT16_ONE * _BOTH)


@inline
def _times(pair: Int, factors: Int, block: int) -> Int:
    return (
        multiply_by_half(1, FLOAT16)(pair, factors) if block else multiply_by_half(0, FLOAT16)(pair, factors)
    )
