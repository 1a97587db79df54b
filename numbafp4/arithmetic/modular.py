"""Residues of any modulus below 2**64, as unsigned words. A `modulus` is the word and its reciprocal."""

import math
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Float, Int, i64, u64
from numbafp4.compat import inline

Modulus = tuple[Int, Float]

HALF, LOW_HALF, ZERO = np.uint64(32), np.uint64(0xFFFFFFFF), np.uint64(0)
# Each term adds up to three halves to a word of `dot`.
MOST_DOT_TERMS = 1 << 30


@inline
def modulus_of(bits: Int) -> Modulus:
    return u64(bits), 1 / np.float64(u64(bits))


@inline
def residue(value: Int, modulus: Modulus) -> Int:
    """Of an integer of any dtype. One that is reduced already costs no division."""
    p = modulus[0]
    magnitude = ZERO - u64(value) if value < 0 else u64(value)
    rest = magnitude % p if magnitude >= p else magnitude
    return p - rest if value < 0 and rest else rest


@inline
def centred(r: Int, modulus: Modulus) -> Int:
    """The signed value nearest zero; for a tie, the negative one."""
    return i64(r - modulus[0] if r >= modulus[0] - r else r)


@inline
def add(a: Int, b: Int, modulus: Modulus) -> Int:
    room = modulus[0] - b
    return a - room if a >= room else a + b


@inline
def settle(low: Int, estimate: Float, modulus: Modulus) -> Int:
    """The residue of a number, from its low 64 bits and a float64 within an eighth of the modulus of it.

    The estimate gives the nearest multiple, and so the remainder but for its sign. The estimate shows
    that too, unless the remainder is so small that its own top bit does.
    """
    p, reciprocal = modulus
    turns = estimate * reciprocal
    nearest = i64(math.floor(turns + 0.5))
    rest, fraction = low - u64(nearest) * p, turns - nearest
    return rest + p if fraction < -0.25 or (fraction <= 0.25 and i64(rest) < 0) else rest


@inline
def scale_and_add(r: Int, factor: Int, addend: Int, modulus: Modulus) -> Int:
    """`r * factor + addend`, where that is within 2**46 times the modulus."""
    return settle(r * u64(factor) + u64(addend), np.float64(r) * factor + addend, modulus)


@inline
def dot(row: Any, column: Any, count: int, modulus: Modulus) -> Int:
    """With plain integer multiplies. Each operand is its items, the first index, and the step to the next."""
    (a, a_at, a_step), (b, b_at, b_step) = row, column
    first, second, third, fourth, is_wide = ZERO, ZERO, ZERO, ZERO, modulus[0] > LOW_HALF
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
