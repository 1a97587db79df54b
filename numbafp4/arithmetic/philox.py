"""Philox4x32-10, and the rule that gives every element its own random bits.

Element `i` takes 16-bit lane `i % 8` of counter `i // 8`, or byte `i % 16` of counter `i // 16`. So
its bits depend on nothing but the seed and its position.
"""

from dataclasses import dataclass

from numbafp4.arithmetic.primitives import Int, i32, multiply_wide
from numbafp4.device.specialise import device, inline, unrolled

COUNTER_BITS = 128

_MULTIPLIER0, _MULTIPLIER1 = (int(i32(word)) for word in (0xD2511F53, 0xCD9E8D57))
_INCREMENT0, _INCREMENT1 = (int(i32(word)) for word in (0x9E3779B9, 0xBB67AE85))

Words = tuple[Int, Int, Int, Int]


@dataclass(frozen=True)
class Philox:
    """The generator. A subclass may `multiply` by an instruction."""

    multiply = staticmethod(multiply_wide)

    @device
    def encrypt(self, counter: Words, key: tuple[Int, Int]) -> Words:
        a, b, c, d = counter
        for turn in unrolled(10):
            key0, key1 = i32(key[0] + turn * _INCREMENT0), i32(key[1] + turn * _INCREMENT1)
            (a_low, a_high), (c_low, c_high) = self.multiply(a, _MULTIPLIER0), self.multiply(c, _MULTIPLIER1)
            a, b, c, d = i32(c_high ^ b ^ key0), c_low, i32(a_high ^ d ^ key1), a_low
        return a, b, c, d

    @device
    def words(self, counter: Int, seed: Int) -> Words:
        """Return 128 random bits. The counter and the seed are signed 64-bit integers."""
        return self.encrypt((i32(counter), i32(counter >> 32), i32(0), i32(0)), (i32(seed), i32(seed >> 32)))


PHILOX = Philox()


@inline
def field_of(words: tuple, index: Int, width: int) -> Int:
    """Cut words into fields of 8, 16 or 32 bits, and return one."""
    start = index * width
    return i32((words[start >> 5] >> (start & 31)) & ((1 << width) - 1))


@inline
def random_field(position: Int, width: int, seed: Int) -> Int:
    """Return the field at `position` in the seed's stream."""
    per_counter = COUNTER_BITS // width
    return field_of(PHILOX.words(position // per_counter, seed), position % per_counter, width)
