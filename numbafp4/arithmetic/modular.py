"""Residues of any modulus below 2**64, as unsigned words."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float64, int64

from numbafp4.arithmetic.primitives import Float, Int, i32, i64, u64
from numbafp4.device.specialise import inline

HALF, LOW_HALF, ZERO = np.uint64(32), np.uint64(0xFFFFFFFF), np.uint64(0)
# Each term adds up to three halves to a word of `dot`.
MOST_DOT_TERMS = 1 << 30
# Up to here a residue times a base fits 32 bits, in which a GPU is much faster.
NARROW = 1 << 16


class Modulus(NamedTuple):
    p: Int
    reciprocal: Float
    fixed_reciprocal: Int  # times 2**32


class PackedModulus(NamedTuple):
    """A modulus as kernels and loops take it."""

    bits: int64  # the word, read as signed
    reciprocal: float64
    fixed_reciprocal: int64


def pack_modulus(p: int) -> PackedModulus:
    return PackedModulus(p - (p >> 63 << 64), 1 / p, min(2**32 // p, 2**31 - 1))


@inline
def unpack_modulus(packed: PackedModulus) -> Modulus:
    return Modulus(u64(packed.bits), packed.reciprocal, packed.fixed_reciprocal)


@inline
def residue(value: Int, modulus: Modulus) -> Int:
    """Reduce an integer of any dtype. One that is reduced already costs no division."""
    p = modulus.p
    magnitude = ZERO - u64(value) if value < 0 else u64(value)
    rest = magnitude % p if magnitude >= p else magnitude
    return p - rest if value < 0 and rest else rest


@inline
def centred(r: Int, modulus: Modulus) -> Int:
    """Return the signed value nearest zero; for a tie, the negative one."""
    return i64(r - modulus.p if r >= modulus.p - r else r)


@inline
def add(a: Int, b: Int, modulus: Modulus) -> Int:
    room = modulus.p - b
    return a - room if a >= room else a + b


@inline
def settle(low: Int, estimate: Float, modulus: Modulus) -> Int:
    """Reduce a number, given its low 64 bits and a float64 within an eighth of the modulus of it.

    The estimate gives the nearest multiple, and so the remainder but for its sign. The estimate shows
    that too, unless the remainder is so small that its own top bit does.
    """
    p, reciprocal, _ = modulus
    turns = estimate * reciprocal
    nearest = i64(math.floor(turns + 0.5))
    rest, fraction = low - u64(nearest) * p, turns - nearest
    return rest + p if fraction < -0.25 or (fraction <= 0.25 and i64(rest) < 0) else rest


@inline
def scale_and_add(r: Int, factor: Int, addend: Int, modulus: Modulus) -> Int:
    """Reduce `r * factor + addend`, where that is within 2**46 times the modulus."""
    return settle(r * u64(factor) + u64(addend), np.float64(r) * factor + addend, modulus)


@inline
def reduce_word(word: Int, p: Int, fixed_reciprocal: Int) -> Int:
    """Reduce a signed 32-bit word by a narrow modulus. The quotient is out by one at most."""
    rest = i32(i32(word) - i32(i64(i32(word)) * i32(fixed_reciprocal) >> 32) * i32(p))
    return i32(rest + i32(p) if rest < 0 else rest - i32(p) if rest >= i32(p) else rest)


@inline
def scale_and_add_narrow(r: Int, factor: Int, addend: Int, modulus: Modulus) -> Int:
    """Do as `scale_and_add` does, for a narrow modulus, a factor up to 256, and an addend of 32 bits."""
    p, _, reciprocal = modulus
    return u64(reduce_word(i32(r) * factor + reduce_word(addend, p, reciprocal), p, reciprocal) & NARROW - 1)


@inline
def dot(row: Any, column: Any, count: int, modulus: Modulus) -> Int:
    """Sum plain integer products. Each operand is its items, the first index, and the step to the next."""
    (a, a_at, a_step), (b, b_at, b_step) = row, column
    first, second, third, fourth, is_wide = ZERO, ZERO, ZERO, ZERO, modulus.p > LOW_HALF
    for i in range(count):
        x, y = residue(a[a_at + i * a_step], modulus), residue(b[b_at + i * b_step], modulus)
        low = (x & LOW_HALF) * (y & LOW_HALF)
        first, second = first + (low & LOW_HALF), second + (low >> HALF)
        if is_wide:
            left, right = (x >> HALF) * (y & LOW_HALF), (x & LOW_HALF) * (y >> HALF)
            high = (x >> HALF) * (y >> HALF)
            second += (left & LOW_HALF) + (right & LOW_HALF)
            third += (left >> HALF) + (right >> HALF) + (high & LOW_HALF)
            fourth += high >> HALF
    total = ZERO
    for word in (fourth, third, second, first):
        total = add(scale_and_add(total, 1 << 32, 0, modulus), residue(word, modulus), modulus)
    return total
