"""Philox4x32-10, and the rule that gives every element its own random bits.

Element `i` takes 16-bit lane `i % 8` of counter `i // 8`, or byte `i % 16` of counter `i // 16`. So
its bits depend on nothing but the seed and its position.
"""

import functools
from collections.abc import Callable

from numbafp4.arithmetic.primitives import Int, i32, multiply_wide
from numbafp4.device.specialise import inline
from numbafp4.unroll import fold

COUNTER_BITS = 128

_MULTIPLIER0, _MULTIPLIER1 = (int(i32(word)) for word in (0xD2511F53, 0xCD9E8D57))
_INCREMENT0, _INCREMENT1 = (int(i32(word)) for word in (0x9E3779B9, 0xBB67AE85))

Words = tuple[Int, Int, Int, Int]


@functools.cache
def generator(
    multiply: Callable[[Int, Int], tuple],
) -> tuple[Callable[..., Words], Callable[[Int, Int], Words]]:
    """`philox(counter, key)` on words, and `random_words(counter, seed)` on signed 64-bit integers.

    `multiply` is `multiply_wide`, or an instruction that does the same.
    """

    @inline
    def one_round(number: int, counter: Words, key: tuple[Int, Int]) -> Words:
        a, b, c, d = counter
        key0, key1 = i32(key[0] + number * _INCREMENT0), i32(key[1] + number * _INCREMENT1)
        (a_low, a_high), (c_low, c_high) = multiply(a, _MULTIPLIER0), multiply(c, _MULTIPLIER1)
        return i32(c_high ^ b ^ key0), c_low, i32(a_high ^ d ^ key1), a_low

    rounds = fold(one_round, 10)

    @inline
    def words(counter: Int, seed: Int) -> Words:
        return rounds((i32(counter), i32(counter >> 32), i32(0), i32(0)), (i32(seed), i32(seed >> 32)))

    return rounds, words


philox, random_words = generator(multiply_wide)


@inline
def random_field(position: Int, width: int, seed: Int) -> Int:
    """The bits at `position` in the seed's stream, cut into fields of 8, 16 or 32."""
    per_counter = COUNTER_BITS // width
    words, start = random_words(position // per_counter, seed), position % per_counter * width
    return i32((words[start >> 5] >> (start & 31)) & ((1 << width) - 1))
