"""Walking a row of a piece a vector at a time, with the scale or factor of each vector's block."""

from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.hadamard import Rotation
from numbafp4.blocking import HADAMARD_SIZE, Blocking
from numbafp4.cpu.lanes import LANES
from numbafp4.cpu.loops import specialised
from numbafp4.cpu.pieces import Piece
from numbafp4.device.specialise import device, inline


class Place(NamedTuple):
    """Says where a piece lies among the blocks."""

    first_row: int
    rows: int  # of a matrix
    height: int
    first_block: int
    skip: int  # columns of the first block that come before the piece
    width: int
    shift: int  # the logarithm of the width if no vector straddles two blocks, and otherwise 0


def place_of(piece: Piece, blocking: Blocking, height: int) -> Place:
    width = blocking.block_columns
    shift = width.bit_length() - 1 if width.bit_count() == 1 and width >= LANES else 0
    return Place(piece.row, blocking.rows, height, *divmod(piece.column, width), width, shift)


@inline
def line_of(place: Any, row: int) -> tuple[int, int]:
    """Return the matrix of a piece's row, and its line of blocks there."""
    return (place.first_row + row) // place.rows, (place.first_row + row) % place.rows // place.height


@inline
def blocks_in(place: Any, columns: int) -> int:
    return (place.skip + columns + place.width - 1) // place.width


@inline
def columns_of(place: Any, block: int, columns: int) -> tuple[int, int]:
    """Return where a block starts and ends in the piece. Blocks count from the piece's first."""
    return max(block * place.width - place.skip, 0), min((block + 1) * place.width - place.skip, columns)


class RowWalker:
    """A record whose `step(index, count, block's item, arrays)` handles one vector."""

    step: Any

    @device
    def walk(self, place: Any, row: int, columns: int, per_block: Any, arrays: Any) -> None:
        if place.shift and columns % LANES == 0:
            for column in range(0, columns, LANES):
                item = per_block[np.uint64(place.skip + column >> place.shift)]
                self.step(row * columns + column, LANES, item, arrays)
            return
        for block in range(blocks_in(place, columns)):
            start, end = columns_of(place, block, columns)
            for column in range(start, end, LANES):
                self.step(row * columns + column, end - column, per_block[block], arrays)


@specialised
def _rotate(rotation: Rotation, values: Any) -> None:
    for start in range(0, len(values), HADAMARD_SIZE):
        rotation.in_place(values, start)


def rotate(values: np.ndarray, back: bool = False) -> None:
    """Rotate each run of a flat float32 array in place."""
    _rotate(Rotation(back), values)
