"""Splitting a residue into small digits, and joining sums of their products.

Digits are those of a base, or else residues of the coprime `MODULI`, for which the base is `RESIDUES`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.modular import (
    HALF,
    LOW_HALF,
    ZERO,
    Modulus,
    centred,
    scale_and_add,
    scale_and_add_narrow,
    settle,
)
from numbafp4.arithmetic.primitives import Int, i32, i64, u64
from numbafp4.device.specialise import inline

RESIDUES = 0


def _coprimes(count: int) -> tuple[int, ...]:
    found = [256]
    while len(found) < count:
        found.append(next(m for m in range(found[-1], 0, -1) if math.gcd(m, math.prod(found)) == 1))
    return tuple(found)


# Enough for 64 bits, and the longest sum that 32 bits hold.
MODULI = _coprimes(19)


class Alphabet(NamedTuple):
    """A digit is its value's remainder, less the base where that makes it one of these."""

    base: int
    largest: int  # in magnitude
    low: int  # every digit from here to `high` exists
    high: int

    @property
    def is_signed(self) -> bool:
        return self.low < 0


def balanced(bits: int) -> Alphabet:
    half = 1 << bits - 1
    return Alphabet(2 * half, half, -half, half - 1)


BYTES, CRT = Alphabet(256, 255, 0, 255), Alphabet(RESIDUES, 128, -128, 127)
# With 6 and 8, and their negatives, in place of 5 and 7, half of each digit is an E2M1 value.
BASE_13, _NEGATIVE_IN_BASE_13 = Alphabet(13, 8, -4, 4), sum(1 << r for r in (5, 7, 9, 10, 11, 12))

_PIECE_BITS, _PIECE = 21, (1 << 21) - 1
# A modulus, what two higher pieces are worth, an offset to make sums positive, and 2**39 over the modulus.
_SPLITTING = np.array(
    [
        [
            m,
            *[((1 << i * _PIECE_BITS) + 128) % m - 128 for i in (1, 2)],
            2**30 // m * m + m // 2,
            -(-(2**39) // m),
        ]
        for m in MODULI
    ]
).astype(np.int32)
# For each number of moduli, the inverse of the others' product, and that over the modulus in 32 bits.
_INVERSES = np.array(
    [
        [pow(math.prod(MODULI[:n]) // m, -1, m) if m in MODULI[:n] else 0 for m in MODULI]
        for n in range(len(MODULI) + 1)
    ]
)
_FRACTIONS = ((_INVERSES << 32) // MODULI).astype(np.uint32)
# Those fractions are truncated, so a sum must keep this share of the product away from its ends.
CRT_MARGIN = 1 << 16


@functools.cache
def splitter(
    alphabet: Alphabet,
) -> tuple[Callable[[Int, Modulus], Int], Callable[[Int, int], tuple[Int, Int]]]:
    """`rest = start(residue, modulus)`, and then `digit, rest = next_digit(rest, index)` for each."""
    base, high, is_base_13 = alphabet.base, alphabet.high, alphabet == BASE_13
    bits = base.bit_length() - 1

    @inline
    def next_digit(rest: Int, index: int) -> tuple[Int, Int]:
        higher, remainder = (rest // base, rest % base) if is_base_13 else (rest >> bits, rest & base - 1)
        carry = _NEGATIVE_IN_BASE_13 >> remainder & 1 if is_base_13 else i64(remainder > high)
        return i32(remainder - carry * base), higher + carry

    start = centred if alphabet.is_signed else inline(lambda r, modulus: i64(r))
    return start, _next_residue if base == RESIDUES else next_digit


@inline
def _next_residue(value: Int, index: int) -> tuple[Int, Int]:
    m = crt_modulus(index)
    low, middle, top = i32(value & _PIECE), i32(value >> _PIECE_BITS & _PIECE), i32(value >> 2 * _PIECE_BITS)
    folded = i32(
        low + middle * i32(_SPLITTING[index, 1]) + top * i32(_SPLITTING[index, 2]) + i32(_SPLITTING[index, 3])
    )
    times = i32((u64(np.uint32(folded)) * (u64(_SPLITTING[index, 4]) & LOW_HALF)) >> np.uint64(39))
    return i32(folded - times * m - (m >> 1)), value


@inline
def crt_modulus(index: int) -> Int:
    return i32(_SPLITTING[index, 0])


@inline
def crt_weight(index: int, count: int, modulus: Modulus) -> Int:
    """What a residue counts for. The one after the last is minus the product of all the moduli."""
    weight = scale_and_add(ZERO, 0, i64(_INVERSES[count, index]) if index < count else -1, modulus)
    for other in range(count):
        if other != index:
            weight = scale_and_add(weight, crt_modulus(other), 0, modulus)
    return weight


class Joiner(NamedTuple):
    """From `start`, `state = absorb(state, sum, index, join)` for each sum, last first; then `finish`.

    `join` is the number of sums, the weights that residues need, and the modulus.
    """

    start: Any
    absorb: Callable[[Any, Int, int, Any], Any]
    finish: Callable[[Any, Any], Int]


@functools.cache
def joiner(alphabet: Alphabet, is_narrow: bool) -> Joiner:
    base, step = alphabet.base, scale_and_add_narrow if is_narrow else scale_and_add
    if base == RESIDUES:
        return Joiner((ZERO, ZERO, np.uint64(1 << 31)), _absorb_residue, _finish_residues)
    return Joiner(
        ZERO,
        inline(lambda total, value, _, join: step(total, base, value, join[2])),
        inline(lambda total, _: total),
    )


@inline
def _absorb_residue(state: Any, value: Int, index: int, join: Any) -> tuple[Int, Int, Int]:
    (high, low, turns), (count, weights, _) = state, join
    r, weight = u64(value if 0 <= value < 256 else value % crt_modulus(index)) & LOW_HALF, u64(weights[index])
    return (
        high + r * (weight >> HALF),
        low + r * (weight & LOW_HALF),
        turns + r * u64(_FRACTIONS[count, index]),
    )


@inline
def _finish_residues(state: Any, join: Any) -> Int:
    """The weighted sum is the true one plus a multiple of the moduli's product, which the fractions count."""
    (high, low, turns), (count, weights, modulus) = state, join
    excess, weight = turns >> HALF, u64(weights[count])
    high, low = high + excess * (weight >> HALF), low + excess * (weight & LOW_HALF)
    return settle((high << HALF) + low, np.float64(high) * 2.0**32 + np.float64(low), modulus)
