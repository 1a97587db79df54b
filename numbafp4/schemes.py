"""How a modular product is made of small exact ones: the digits of each method, and their bounds.

With L digits of a base, `a` is laid out as its digits side by side along K. `b` is laid out as the digits of
`base**i * b`, with `i` along K and the digit along N. One ordinary product of M x LK x LN then gives L sums
to join. With residues, each modulus has a product of its own.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.digits import BASE_13, BYTES, CRT, CRT_MARGIN, MODULI, Alphabet, balanced

ALPHABETS = {"base256": BYTES, "base128": balanced(7), "crt": CRT, "base13": BASE_13}
METHODS = ("auto", *ALPHABETS, "simt")

# Each holds every whole number up to this.
EXACT_UP_TO = {
    np.dtype(np.int32): 2**31 - 1,
    np.dtype(np.float32): 2**24 - 1,
    np.dtype(np.float64): 2**53 - 1,
}


class Shape(NamedTuple):
    m: int
    n: int
    k: int


class Scheme(NamedTuple):
    modulus: int
    alphabet: Alphabet
    digits: int

    @property
    def is_crt(self) -> bool:
        return self.alphabet == CRT

    @property
    def shifts(self) -> int:
        """The multiples of `b` that are split, and so the products that share a sum."""
        return 1 if self.is_crt else self.digits

    @property
    def products(self) -> int:
        return self.shifts * self.digits

    @property
    def largest(self) -> int:
        """A base beyond a byte is the CPU's, which always reduces its operands first."""
        return (
            self.alphabet.largest
            if self.alphabet.base <= 256
            else min(self.alphabet.largest, self.modulus // 2)
        )

    def most_k(self, accumulator: np.dtype) -> int:
        """The longest K that gives exact sums, whatever the entries."""
        most = EXACT_UP_TO[accumulator] // self.largest**2 // self.shifts
        return min(most, _crt_reach(self.digits, self.modulus)) if self.is_crt else most


def _crt_reach(count: int, modulus: int) -> int:
    return math.prod(MODULI[:count]) * (CRT_MARGIN - 1) // (CRT_MARGIN * 2 * (modulus // 2) ** 2)


@functools.lru_cache(maxsize=1024)
def scheme_for(modulus: int, alphabet: Alphabet, k: int) -> Scheme:
    """Choose the fewest digits. Residues serve sums of `k` terms, or the most that an int32 holds."""
    terms = min(k, EXACT_UP_TO[np.dtype(np.int32)] // CRT.largest**2)

    def is_enough(count: int) -> bool:
        if alphabet == CRT:
            return _crt_reach(count, modulus) >= max(terms, 1)
        span = alphabet.base**count
        ones = (span - 1) // (alphabet.base - 1)
        low, high = (-(modulus // 2), (modulus - 1) // 2) if alphabet.is_signed else (0, modulus - 1)
        # A carry out of the last digit does no harm if the modulus divides it.
        return span % modulus == 0 or (alphabet.low * ones <= low and high <= alphabet.high * ones)

    return Scheme(modulus, alphabet, next(filter(is_enough, itertools.count(1))))


def block_for(scheme: Scheme, shape: Shape, accumulator: np.dtype, items: int) -> Shape:
    """The part of a product to do at once: within the bound, and with about `items` in any one array."""
    k = min(shape.k, scheme.most_k(accumulator), max(items // (64 * scheme.products), 1))
    n = min(shape.n, max(items // (scheme.products * max(k, 128)), 1))
    return Shape(min(shape.m, max(items // (scheme.digits * max(k, n, 128)), 1)), n, k)


def spans(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
