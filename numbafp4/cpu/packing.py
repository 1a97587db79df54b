"""Packing and unpacking rows of codes."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.packing import Packing, code_in_row, respaced
from numbafp4.cpu.lanes import LANES, word_loader, word_storer
from numbafp4.cpu.loops import specialised
from numbafp4.cpu.pieces import Piece, pieces, read_only
from numbafp4.formats import ElementFormat, packed_length
from numbafp4.runtime.threads import for_each

# Each lane of a vector takes four codes, if those fill whole bytes.
_STRIDE = 4 * LANES


@specialised
def _pack_rows(packing: Packing, codes: Any, data: Any) -> None:
    bits = packing.element.bits
    whole = 0 if bits % 2 else codes.shape[1] // _STRIDE * _STRIDE
    for row in range(codes.shape[0]):
        line, packed = codes[row], data[row]
        for column in range(0, whole, _STRIDE):
            squeezed = respaced(word_loader(4)(line, column), bits, 8, bits)
            word_storer(bits // 2)(packed, column * bits >> 3, squeezed)
        for column in range(whole, len(line), packing.codes):
            packing.pack(line, column, len(line) - column, packed, column // packing.codes)


@specialised
def _unpack_rows(bits: int, data: Any, codes: Any) -> None:
    whole = 0 if bits % 2 else codes.shape[1] // _STRIDE * _STRIDE
    for row in range(codes.shape[0]):
        line, packed = codes[row], data[row]
        for column in range(0, whole, _STRIDE):
            loaded = word_loader(bits // 2)(packed, column * bits >> 3)
            word_storer(4)(line, column, respaced(loaded, bits, bits, 8))
        for column in range(whole, len(line)):
            line[column] = code_in_row(packed, 0, column, bits)


def bytes_of(piece: Piece, data: np.ndarray, element: ElementFormat) -> np.ndarray:
    """Return the packed bytes of a piece of codes: a view if `data` is contiguous."""
    size = packed_length(element, piece.columns)
    if len(piece.key) < data.ndim:
        return data[piece.key].reshape(piece.rows, size)
    start = packed_length(element, piece.column)
    return data[piece.key[:-1]][None, start : start + size]


def pack_piece(codes: np.ndarray, data: np.ndarray, element: ElementFormat) -> None:
    if element.bits == 8:
        data[...] = codes
    else:
        _pack_rows(Packing(element), read_only(codes, np.dtype(np.uint8)), data)


def unpack_piece(data: np.ndarray, columns: int, element: ElementFormat) -> np.ndarray:
    if element.bits == 8:
        return data
    codes = np.empty((len(data), columns), np.uint8)
    _unpack_rows(element.bits, read_only(data, np.dtype(np.uint8)), codes)
    return codes


def pack(codes: np.ndarray, element: ElementFormat, data: np.ndarray) -> None:
    for_each(
        lambda piece: pack_piece(piece.of(codes), bytes_of(piece, data, element), element),
        pieces(codes.shape),
    )


def unpack(data: np.ndarray, element: ElementFormat, codes: np.ndarray) -> None:
    def run(piece: Piece) -> None:
        piece.put(codes, unpack_piece(bytes_of(piece, data, element), piece.columns, element))

    for_each(run, pieces(codes.shape))
