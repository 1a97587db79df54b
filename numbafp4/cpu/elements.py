"""Encoding and decoding single elements, and the random bits that rounding takes."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import RANDOM_BITS, decoder, encoder
from numbafp4.arithmetic.floats import FLOAT32, exact_reader, reader, stored_as, writer
from numbafp4.arithmetic.philox import COUNTER_BITS, PHILOX, Philox
from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.cpu.lanes import LANES, load, store
from numbafp4.cpu.loops import specialised
from numbafp4.cpu.pieces import LOOP_DTYPES, Piece, pieces, read_only
from numbafp4.formats import ElementFormat
from numbafp4.rounding import SKIP_SHIFT, Rounding
from numbafp4.runtime.threads import for_each

_BYTES = np.dtype(np.uint8)
_NO_BITS = read_only(np.empty(0, np.uint8))


@specialised
def _generate(philox: Philox, first: int, seed: int, words: Any) -> None:
    for i in range(len(words) // 4):
        words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3] = philox.words(first + i, seed)


def random_bits(rounding: Rounding, piece: Piece, row_length: int) -> np.ndarray:
    """Return a piece's random bits, flat."""
    if not rounding.width:
        return _NO_BITS
    if rounding.bits is not None:
        return read_only(piece.of(rounding.bits).reshape(-1), np.dtype(f"u{rounding.width // 8}"))
    per_counter, count = COUNTER_BITS // rounding.width, piece.rows * piece.columns
    first = rounding.offset + (0 if rounding.skip is None else rounding.skip.item() << SKIP_SHIFT)
    counter, skip = divmod(first + piece.row * row_length + piece.column, per_counter)
    words = np.empty(ceil_div(skip + count, per_counter) * 4, np.int32)
    _generate(PHILOX, counter, rounding.seed, words)
    return read_only(words.view(f"u{rounding.width // 8}")[skip : skip + count])


@specialised
def _narrow(dtype: np.dtype, values: Any, narrowed: Any) -> None:
    for i in range(len(values)):
        narrowed[i] = exact_reader(dtype)(values[i])


@specialised
def _encode(spec: tuple, values: Any, random: Any, codes: Any) -> None:
    element, mode, saturate, dtype = spec
    encode, read = encoder(element, mode, saturate), reader(dtype)
    for at in range(0, len(values), LANES):
        count = len(values) - at
        bits = load(random, at, count if RANDOM_BITS[mode] else 0)
        store(codes, at, count, encode(read(load(values, at, count)), bits))


def encode(
    x: np.ndarray, element: ElementFormat, rounding: Rounding, saturate: bool, codes: np.ndarray
) -> None:
    native = x.dtype.newbyteorder("=")

    def run(piece: Piece) -> None:
        values, dtype = read_only(piece.of(x).reshape(-1), native), native
        if dtype not in LOOP_DTYPES:
            narrowed = np.empty(len(values), np.float32)
            _narrow(dtype, values, narrowed)
            values, dtype = read_only(narrowed), FLOAT32
        random = random_bits(rounding, piece, x.shape[-1])
        _encode((element, rounding.mode, saturate, dtype), values, random, piece.of(codes).reshape(-1))

    for_each(run, pieces(x.shape))


@specialised
def _decode(spec: tuple, codes: Any, values: Any) -> None:
    element, dtype = spec
    for at in range(0, len(codes), LANES):
        count = len(codes) - at
        store(values, at, count, writer(dtype)(decoder(element)(load(codes, at, count))))


def decode(codes: np.ndarray, element: ElementFormat, out: np.ndarray) -> None:
    spec, stored = (element, out.dtype), out.view(stored_as(out.dtype))

    def run(piece: Piece) -> None:
        _decode(spec, read_only(piece.of(codes).reshape(-1), _BYTES), piece.of(stored).reshape(-1))

    for_each(run, pieces(codes.shape))
