"""From a slab in shared memory to wgmma's register operand, in packed bfloat16 arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32, select
from numbafp4.compat import inline
from numbafp4.kernels.slabs import CODE_BYTES, SCALE_OFFSET, unpack_fragment
from numbafp4.ptx.memory import load_words
from numbafp4.ptx.packed import multiply_by_half

_load_codes, _load_scales = load_words("shared", 4), load_words("shared", 1)
_EXPONENTS = 0x7F807F80
_BOTH_HALVES = 0x00800080


@inline
def load_slab(slab: Int, thread: Int) -> tuple[Any, Int]:
    """This thread's four words of codes and its word of scales."""
    return _load_codes(slab + 16 * thread), _load_scales(slab + CODE_BYTES + (thread & -4))[0]


@functools.cache
def block_decoder(block: int, large_scales: bool) -> Callable[[Any, Int], tuple]:
    """`decode(words, scales)`: the eight registers of a slab's first or second block of 32.

    Without `large_scales` it takes one multiply a register, and is right only where none is large.
    """
    multiply = multiply_by_half(block)

    @inline
    def scaled(fragment: Any, first: Int, second: Int) -> tuple:
        a, b, c, d = fragment
        return multiply(a, first), multiply(b, second), multiply(c, first), multiply(d, second)

    @inline
    def decode_small(words: Any, scales: Int) -> tuple:
        first, second = i32((scales << 7) & _EXPONENTS), i32((scales >> 1) & _EXPONENTS)
        low, high = unpack_fragment(words[2 * block]), unpack_fragment(words[2 * block + 1])
        return scaled(low, first, second) + scaled(high, first, second)

    @inline
    def decode_any(words: Any, scales: Int) -> tuple:
        first, first_rest = _two_factors((scales >> 16 * block) & 0xFF)
        second, second_rest = _two_factors((scales >> 16 * block + 8) & 0xFF)
        low = scaled(unpack_fragment(words[2 * block]), first, second)
        high = scaled(unpack_fragment(words[2 * block + 1]), first, second)
        return scaled(low, first_rest, second_rest) + scaled(high, first_rest, second_rest)

    return decode_any if large_scales else decode_small


@inline
def _two_factors(stored: Int) -> tuple[Int, Int]:
    large = stored < SCALE_OFFSET
    return i32(select(large, 254, stored) * _BOTH_HALVES), i32(
        select(large, stored + 128, 127) * _BOTH_HALVES
    )
