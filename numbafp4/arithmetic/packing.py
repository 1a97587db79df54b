"""Codes in bytes: four neighbours make a little-endian word of two, three or four bytes."""

import functools
from collections.abc import Callable
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.specialise import inline
from numbafp4.unroll import fold


@inline
def load_group(data: Any, at: int, size: int) -> Int:
    """`size` bytes as a word."""
    word = 0
    for i in range(size):
        word |= i32(data[at + i]) << 8 * i
    return i32(word)


@inline
def store_group(data: Any, at: int, size: int, word: Int) -> None:
    for i in range(size):
        data[at + i] = (word >> 8 * i) & 0xFF


@inline
def code_in_group(word: Int, index: int, bits: int) -> Int:
    return i32((word >> bits * index) & ((1 << bits) - 1))


@inline
def code_in_row(data: Any, start: int, column: int, bits: int) -> Int:
    """One code of the packed row at `start`. It reads no byte that the code does not touch."""
    at, shift = start + (column * bits >> 3), column * bits & 7
    word = load_group(data, at, 2 if shift + bits > 8 else 1)
    return i32((word >> shift) & ((1 << bits) - 1))


@functools.cache
def respacer(bits: int, before: int, after: int) -> Callable[[Int], Int]:
    """`respace(word)` moves four codes from `before` bits apart to `after`."""
    mask = (1 << bits) - 1
    if before == after == bits:
        return i32
    move = fold(inline(lambda i, moved, word: i32(moved | ((word >> i * before) & mask) << i * after)), 4)
    return inline(lambda word: move(i32(word & 0), word))
