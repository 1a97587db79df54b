"""Splitting a residue into small digits, and joining sums of their products.

Digits are those of a base, or else residues of the coprime `MODULI`, for which the base is `RESIDUES`.
"""

import math
from dataclasses import dataclass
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
from numbafp4.device.specialise import device, inline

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

    @property
    def bits(self) -> int:
        return self.base.bit_length() - 1

    @device
    def first_rest(self, residue: Int, modulus: Modulus) -> Int:
        """Return the value from which `next_digit` takes a residue's digits."""
        return centred(residue, modulus) if self.is_signed else i64(residue)

    @device
    def next_digit(self, rest: Int, index: int) -> tuple[Int, Int]:
        """Return digit `index`, and the rest from which the higher ones come."""
        if self.base == RESIDUES:
            return _small_residue(rest, index), rest
        if self == BASE_13:
            higher, remainder = rest // self.base, rest % self.base
            carry = _NEGATIVE_IN_BASE_13 >> remainder & 1
        else:
            higher, remainder = rest >> self.bits, rest & self.base - 1
            carry = i64(remainder > self.high)
        return i32(remainder - carry * self.base), higher + carry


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


@inline
def _small_residue(value: Int, index: int) -> Int:
    """Return the centred residue of a 64-bit value by one of the `MODULI`, with no division."""
    m = crt_modulus(index)
    low, middle, top = i32(value & _PIECE), i32(value >> _PIECE_BITS & _PIECE), i32(value >> 2 * _PIECE_BITS)
    folded = i32(
        low + middle * i32(_SPLITTING[index, 1]) + top * i32(_SPLITTING[index, 2]) + i32(_SPLITTING[index, 3])
    )
    times = i32((u64(np.uint32(folded)) * (u64(_SPLITTING[index, 4]) & LOW_HALF)) >> np.uint64(39))
    return i32(folded - times * m - (m >> 1))


@inline
def crt_modulus(index: int) -> Int:
    return i32(_SPLITTING[index, 0])


@inline
def crt_weight(index: int, count: int, modulus: Modulus) -> Int:
    """Return what a residue counts for. The one after the last is minus the product of all the moduli."""
    weight = scale_and_add(ZERO, 0, i64(_INVERSES[count, index]) if index < count else -1, modulus)
    for other in range(count):
        if other != index:
            weight = scale_and_add(weight, crt_modulus(other), 0, modulus)
    return weight


class Join(NamedTuple):
    """A joiner begins with its `start`, calls `absorb` on each of these sums, last first, and `finish`es."""

    sums: Int
    weights: Any  # each `crt_weight`, which only residues need
    modulus: Modulus


@dataclass(frozen=True)
class BaseJoiner:
    """Joins the sums for a base's digits by Horner's rule."""

    base: int
    is_narrow: bool
    start, needs_weights = ZERO, False

    @device
    def absorb(self, total: Int, value: Int, index: int, join: Join) -> Int:
        step = scale_and_add_narrow if self.is_narrow else scale_and_add
        return step(total, self.base, value, join.modulus)

    @device
    def finish(self, total: Int, join: Join) -> Int:
        return total


@dataclass(frozen=True)
class ResidueJoiner:
    """Joins residues by the Chinese remainder theorem.

    Their weighted sum is the true one plus a multiple of the moduli's product, which the fractions count.
    """

    start, needs_weights = (ZERO, ZERO, np.uint64(1 << 31)), True

    @device
    def absorb(self, state: Any, value: Int, index: int, join: Join) -> tuple:
        (high, low, turns), weight = state, u64(join.weights[index])
        r = u64(value if 0 <= value < 256 else value % crt_modulus(index)) & LOW_HALF
        fraction = u64(_FRACTIONS[join.sums, index])
        return high + r * (weight >> HALF), low + r * (weight & LOW_HALF), turns + r * fraction

    @device
    def finish(self, state: Any, join: Join) -> Int:
        (high, low, turns), weight = state, u64(join.weights[join.sums])
        excess = turns >> HALF
        high, low = high + excess * (weight >> HALF), low + excess * (weight & LOW_HALF)
        return settle((high << HALF) + low, np.float64(high) * 2.0**32 + np.float64(low), join.modulus)


Joiner = BaseJoiner | ResidueJoiner


def joiner_for(alphabet: Alphabet, is_narrow: bool) -> Joiner:
    return ResidueJoiner() if alphabet.base == RESIDUES else BaseJoiner(alphabet.base, is_narrow)
