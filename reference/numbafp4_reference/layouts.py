"""Byte layouts of codes and scales."""

from typing import Any

import numpy as np

from numbafp4_reference.elements import bits


def pack(codes: np.ndarray, format: Any) -> np.ndarray:
    """Return each row as a little-endian stream of bits, padded to whole groups."""
    width = bits(format)
    padded = _pad(np.asarray(codes, np.uint8), 8 // np.gcd(width, 8))
    stream = np.unpackbits(padded[..., None], axis=-1, count=width, bitorder="little")
    return np.packbits(
        stream.reshape(*padded.shape[:-1], padded.shape[-1] * width), axis=-1, bitorder="little"
    )


def unpack(data: np.ndarray, format: Any, length: int) -> np.ndarray:
    width = bits(format)
    stream = np.unpackbits(data, axis=-1, bitorder="little")[..., : length * width]
    return np.packbits(stream.reshape(*data.shape[:-1], length, width), axis=-1, bitorder="little")[..., 0]


def swizzle_scales(scales: np.ndarray, layout: str) -> np.ndarray:
    padded = _pad(scales, 4)
    *leading, rows, columns = padded.shape
    if layout == "sm90":
        groups = padded.reshape(*leading, rows, columns // 4, 4)
        return np.swapaxes(groups, -2, -3).reshape(*leading, columns // 4, 4 * rows)
    padded = _pad(padded.mT, 128).mT
    rows = padded.shape[-2]
    # Each 128 x 4 tile is stored as 32 rows of 16: a row of each of its four quarters.
    tiles = padded.reshape(*leading, rows // 128, 4, 32, columns // 4, 4)
    return np.swapaxes(tiles, -2, -4).reshape(*leading, rows * columns)


def _pad(array: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])
