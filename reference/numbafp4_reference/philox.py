"""The random bits of stochastic rounding."""

import math

import numpy as np

_WORD = 0xFFFFFFFF


def philox(counters: np.ndarray, key: tuple[int, int]) -> np.ndarray:
    """Philox4x32-10 of `[..., 4]` counter words."""
    c0, c1, c2, c3 = np.moveaxis(np.asarray(counters, np.uint64), -1, 0)
    for round_number in range(10):
        k0, k1 = (key[0] + round_number * 0x9E3779B9) & _WORD, (key[1] + round_number * 0xBB67AE85) & _WORD
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & _WORD, (p0 >> 32) ^ c3 ^ k1, p0 & _WORD
    return np.stack([c0, c1, c2, c3], axis=-1).astype("<u4")


def random_bits(shape: tuple[int, ...], rounding: str, seed: int, offset: int = 0) -> np.ndarray:
    """Return the bits of the elements at positions `offset` onward, in C order."""
    dtype = np.dtype({"stochastic": "<u2", "stochastic_fast": "u1"}[rounding])
    lanes = 16 // dtype.itemsize
    positions = offset + np.arange(math.prod(shape), dtype=np.int64)
    counters, zeros = positions // lanes, np.zeros_like(positions)
    words = philox(
        np.stack([counters & _WORD, counters >> 32, zeros, zeros], axis=-1), (seed & _WORD, seed >> 32)
    )
    return words.view(dtype)[np.arange(len(positions)), positions % lanes].reshape(shape)
