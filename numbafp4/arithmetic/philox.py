"""Philox4x32-10, and the rule that gives every element its own random bits.

Element `i` takes 16-bit lane `i % 8` of counter `i // 8`, or byte `i % 16` of counter `i // 16`. So
its bits depend on nothing but the seed and its position.
"""

from numbafp4.arithmetic.primitives import Int, i32, multiply_high
from numbafp4.compat import inline

COUNTER_BITS = 128

_MULTIPLIER0, _MULTIPLIER1 = (int(i32(word)) for word in (0xD2511F53, 0xCD9E8D57))
_INCREMENT0, _INCREMENT1 = (int(i32(word)) for word in (0x9E3779B9, 0xBB67AE85))

Words = tuple[Int, Int, Int, Int]


@inline
def philox(counter: Words, key0: Int, key1: Int) -> Words:
    a, b, c, d = counter
    key0, key1 = i32(key0), i32(key1)
    for _ in range(10):
        a, b, c, d = (
            i32(multiply_high(c, _MULTIPLIER1) ^ b ^ key0),
            i32(c * _MULTIPLIER1),
            i32(multiply_high(a, _MULTIPLIER0) ^ d ^ key1),
            i32(a * _MULTIPLIER0),
        )
        key0, key1 = i32(key0 + _INCREMENT0), i32(key1 + _INCREMENT1)
    return a, b, c, d


@inline
def random_words(counter: Int, seed: Int) -> Words:
    """The 128 bits of a 64-bit counter, under a seed given as a signed 64-bit integer."""
    return philox((i32(counter), i32(counter >> 32), i32(0), i32(0)), seed, seed >> 32)
