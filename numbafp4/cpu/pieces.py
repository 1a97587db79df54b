"""Cutting an array of any shape and strides into pieces that fit the cache."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32, stored_as
from numbafp4.cpu.loops import compiled

# A multiple of every packing group and of the Hadamard size, so a long row can be cut anywhere on it.
PIECE_ITEMS = 1 << 18

# What the compiled loops read; NumPy turns anything else into float32, a piece at a time.
LOOP_DTYPES = (FLOAT32, BFLOAT16, FLOAT16)

# Rows a power of two apart share cache sets, which hold about this many lines.
_TRANSPOSED_ROWS = 8


class Piece(NamedTuple):
    """Whole rows, or a part of one. Rows are counted through all the leading axes."""

    key: tuple
    row: int
    rows: int
    column: int
    columns: int

    def of(self, array: np.ndarray) -> np.ndarray:
        """Return its items as a matrix, which is a copy only where the strides force one."""
        return array[self.key].reshape(self.rows, self.columns)

    def put(self, array: np.ndarray, values: np.ndarray) -> None:
        target = array[self.key]
        target[...] = values.reshape(target.shape)


def pieces(shape: tuple[int, ...]) -> Iterator[Piece]:
    """Yield them in C order. An empty array has none."""
    if not math.prod(shape):
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= PIECE_ITEMS)
    length, columns = shape[axis], shape[-1]
    inner = math.prod(shape[axis + 1 :])
    step = PIECE_ITEMS // inner
    for position, leading in enumerate(np.ndindex(shape[:axis])):
        for start in range(0, length, step):
            count = min(step, length - start)
            index = (*leading, slice(start, start + count))
            if axis == len(shape) - 1:
                yield Piece(index, position, 1, start, count)
            else:
                yield Piece(
                    index,
                    (position * length + start) * inner // columns,
                    count * inner // columns,
                    0,
                    columns,
                )


def read_only(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """Contiguous, aligned and read-only: the one array type that loops are compiled for."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and (dtype is None or dtype == array.dtype):
        ready = array.view(stored_as(array.dtype))
        ready.setflags(write=False)
        return ready
    if array.ndim == 2 and abs(array.strides[0]) < abs(array.strides[1]) and min(array.shape) > 1:
        array = _gathered(array)
    with np.errstate(all="ignore"):
        ready = np.require(array, dtype, ["C", "A"])
    ready = ready.view(stored_as(ready.dtype))
    ready.flags.writeable = False
    return ready


def _gathered(transposed: np.ndarray) -> np.ndarray:
    """Return a copy in C order. NumPy's would miss the cache at every item."""
    compact, bits = np.empty(transposed.shape, transposed.dtype), f"u{transposed.itemsize}"
    _transpose(transposed.T.view(bits), compact.view(bits))
    return compact


@compiled
def _transpose(source: Any, target: Any) -> None:
    for first in range(0, len(source), _TRANSPOSED_ROWS):
        band = source[first : first + _TRANSPOSED_ROWS]
        for column in range(band.shape[1]):
            line = target[column, first:]
            for row in range(len(band)):
                line[row] = band[row, column]


def loop_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype in LOOP_DTYPES else FLOAT32
