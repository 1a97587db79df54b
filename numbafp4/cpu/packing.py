"""Packing and unpacking rows of codes."""

import functools
from typing import Any

import numpy as np

from numbafp4.arithmetic.packing import code_in_group, load_group, respacer, store_group
from numbafp4.cpu.lanes import LANES, word_loader, word_storer
from numbafp4.cpu.loops import compiled
from numbafp4.cpu.pieces import Piece, pieces, read_only
from numbafp4.formats import ElementFormat, packed_length, packing_group
from numbafp4.runtime.threads import for_each

# Each lane of a vector takes four codes.
_STRIDE = 4 * LANES


@functools.cache
def _loops(element: ElementFormat) -> tuple[Any, Any]:
    bits, (group, size) = element.bits, packing_group(element)
    load_codes, squeeze, store_packed = word_loader(4), respacer(bits, 8, bits), word_storer(bits // 2)
    load_packed, spread, store_codes = word_loader(bits // 2), respacer(bits, bits, 8), word_storer(4)

    def pack_rows(codes: Any, data: Any) -> None:
        columns = codes.shape[1]
        whole = columns // _STRIDE * _STRIDE
        for row in range(codes.shape[0]):
            line, packed = codes[row], data[row]
            for column in range(0, whole, _STRIDE):
                store_packed(packed, column * bits >> 3, squeeze(load_codes(line, column)))
            for column in range(whole, columns, group):
                word: Any = 0
                for i in range(group):
                    word |= (np.int64(line[column + i]) if column + i < columns else 0) << bits * i
                store_group(packed, column // group * size, size, word)

    def unpack_rows(data: Any, codes: Any) -> None:
        columns = codes.shape[1]
        whole = columns // _STRIDE * _STRIDE
        for row in range(codes.shape[0]):
            line, packed = codes[row], data[row]
            for column in range(0, whole, _STRIDE):
                store_codes(line, column, spread(load_packed(packed, column * bits >> 3)))
            for column in range(whole, columns, group):
                word = load_group(packed, column // group * size, size)
                for i in range(group):
                    if column + i < columns:
                        line[column + i] = code_in_group(word, i, bits)

    return compiled(pack_rows, bits), compiled(unpack_rows, bits)


def bytes_of(piece: Piece, data: np.ndarray, element: ElementFormat) -> np.ndarray:
    """The packed bytes of a piece of codes: a view if `data` is contiguous."""
    size = packed_length(element, piece.columns)
    if len(piece.key) < data.ndim:
        return data[piece.key].reshape(piece.rows, size)
    start = packed_length(element, piece.column)
    return data[piece.key[:-1]][None, start : start + size]


def pack_piece(codes: np.ndarray, data: np.ndarray, element: ElementFormat) -> None:
    if element.bits == 8:
        data[...] = codes
    else:
        _loops(element)[0](read_only(codes, np.dtype(np.uint8)), data)


def unpack_piece(data: np.ndarray, columns: int, element: ElementFormat) -> np.ndarray:
    if element.bits == 8:
        return data
    codes = np.empty((len(data), columns), np.uint8)
    _loops(element)[1](read_only(data, np.dtype(np.uint8)), codes)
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
