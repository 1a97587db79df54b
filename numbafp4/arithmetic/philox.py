"""Philox4x32-10, and the rule that gives every element its own random bits.

Element `i` takes 16-bit lane `i % 8` of counter `i // 8`, or byte `i % 16` of counter `i // 16`. So
its bits depend on nothing but the seed and its position.
"""

from numbafp4.arithmetic.primitives import Int, i32, multiply_wide
from numbafp4.compat import inline
from numbafp4.unroll import fold

COUNTER_BITS = 128

_MULTIPLIER0, _MULTIPLIER1 = (int(i32(word)) for word in (0xD2511F53, 0xCD9E8D57))
_INCREMENT0, _INCREMENT1 = (int(i32(word)) for word in (0x9E3779B9, 0xBB67AE85))

Words = tuple[Int, Int, Int, Int]


@inline
def _round(number: int, counter: Words, key: tuple[Int, Int]) -> Words:
    a, b, c, d = counter
    key0, key1 = i32(key[0] + number * _INCREMENT0), i32(key[1] + number * _INCREMENT1)
    (a_high, a_low), (c_high, c_low) = multiply_wide(a, _MULTIPLIER0), multiply_wide(c, _MULTIPLIER1)
    return i32(c_high ^ b ^ key0), c_low, i32(a_high ^ d ^ key1), a_low


# `philox(counter, key)`: four words from four and two.
philox = fold(_round, 10)


@inline
def random_words(counter: Int, seed: Int) -> Words:
    """The 128 bits of a 64-bit counter, under a seed given as a signed 64-bit integer."""
    return philox((i32(counter), i32(counter >> 32), i32(0), i32(0)), (i32(seed), i32(seed >> 32)))


@inline
def random_field(position: Int, width: int, seed: Int) -> Int:
    """The bits at `position` in the seed's stream, cut into fields of 8, 16 or 32."""
    per_counter = COUNTER_BITS // width
    words, start = random_words(position // per_counter, seed), position % per_counter * width
    return i32((words[start >> 5] >> (start & 31)) & ((1 << width) - 1))
