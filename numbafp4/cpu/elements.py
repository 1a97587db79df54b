"""Encoding and decoding single elements, and the random bits that rounding takes."""

import functools
from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import decoder, encoder
from numbafp4.arithmetic.floats import FLOAT32, exact_reader, reader, stored_as, writer
from numbafp4.arithmetic.philox import COUNTER_BITS, random_words
from numbafp4.cpu.lanes import LANES, load, store
from numbafp4.cpu.loops import compiled
from numbafp4.cpu.pieces import LOOP_DTYPES, Piece, pieces, read_only
from numbafp4.formats import ElementFormat
from numbafp4.rounding import Rounding
from numbafp4.runtime.threads import for_each

_BYTES = np.dtype(np.uint8)
_NO_BITS = read_only(np.empty(0, np.uint8))


@compiled
def _generate(first_counter: int, seed: int, words: Any) -> None:
    for i in range(len(words) // 4):
        words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3] = random_words(
            first_counter + i, seed
        )


def random_bits(rounding: Rounding, piece: Piece, row_length: int) -> np.ndarray:
    """A piece's random bits, flat."""
    if not rounding.width:
        return _NO_BITS
    if rounding.bits is not None:
        return read_only(piece.of(rounding.bits).reshape(-1), np.dtype(f"u{rounding.width // 8}"))
    per_counter, count = COUNTER_BITS // rounding.width, piece.rows * piece.columns
    counter, skip = divmod(rounding.offset + piece.row * row_length + piece.column, per_counter)
    words = np.empty(-(-(skip + count) // per_counter) * 4, np.int32)
    _generate(counter, rounding.seed, words)
    return read_only(words.view(f"u{rounding.width // 8}")[skip : skip + count])


@functools.cache
def _narrow_loop(dtype: np.dtype) -> Any:
    read = exact_reader(dtype)

    def narrow(values: Any, narrowed: Any) -> None:
        for i in range(len(values)):
            narrowed[i] = read(values[i])

    return compiled(narrow, dtype)


@functools.cache
def _encode_loop(element: ElementFormat, mode: str, saturate: bool, dtype: np.dtype) -> Any:
    read, encode, is_random = reader(dtype), encoder(element, mode, saturate), bool(Rounding(mode).width)

    def encode_values(values: Any, random: Any, codes: Any) -> None:
        for at in range(0, len(values), LANES):
            count = len(values) - at
            bits = load(random, at, count if is_random else 0)
            store(codes, at, count, encode(read(load(values, at, count)), bits))

    return compiled(encode_values, element, mode, saturate, dtype)


def encode(
    x: np.ndarray, element: ElementFormat, rounding: Rounding, saturate: bool, codes: np.ndarray
) -> None:
    native = x.dtype.newbyteorder("=")

    def run(piece: Piece) -> None:
        values, dtype = read_only(piece.of(x).reshape(-1), native), native
        if dtype not in LOOP_DTYPES:
            narrowed = np.empty(len(values), np.float32)
            _narrow_loop(dtype)(values, narrowed)
            values, dtype = read_only(narrowed), FLOAT32
        loop = _encode_loop(element, rounding.mode, saturate, dtype)
        loop(values, random_bits(rounding, piece, x.shape[-1]), piece.of(codes).reshape(-1))

    for_each(run, pieces(x.shape))


@functools.cache
def _decode_loop(element: ElementFormat, dtype: np.dtype) -> Any:
    decode, write = decoder(element), writer(dtype)

    def decode_codes(codes: Any, values: Any) -> None:
        for at in range(0, len(codes), LANES):
            count = len(codes) - at
            store(values, at, count, write(decode(load(codes, at, count))))

    return compiled(decode_codes, element, dtype)


def decode(codes: np.ndarray, element: ElementFormat, out: np.ndarray) -> None:
    loop, stored = _decode_loop(element, out.dtype), out.view(stored_as(out.dtype))

    def run(piece: Piece) -> None:
        loop(read_only(piece.of(codes).reshape(-1), _BYTES), piece.of(stored).reshape(-1))

    for_each(run, pieces(codes.shape))
