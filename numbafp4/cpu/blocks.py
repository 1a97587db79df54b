"""Walking a row of a piece a vector at a time, with the scale or factor of each vector's block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.blocking import Blocking
from numbafp4.cpu.lanes import LANES
from numbafp4.cpu.pieces import Piece
from numbafp4.device.specialise import inline


class Place(NamedTuple):
    """Where a piece lies among the blocks."""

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
    """The matrix of a piece's row, and its line of blocks there."""
    return (place.first_row + row) // place.rows, (place.first_row + row) % place.rows // place.height


@inline
def blocks_in(place: Any, columns: int) -> int:
    return (place.skip + columns + place.width - 1) // place.width


@inline
def columns_of(place: Any, block: int, columns: int) -> tuple[int, int]:
    """Where a block starts and ends in the piece. Blocks count from the piece's first."""
    return max(block * place.width - place.skip, 0), min((block + 1) * place.width - place.skip, columns)


def row_walker(step: Callable[[int, int, Any, Any], None]) -> Callable[[Any, int, int, Any, Any], None]:
    """`walk(place, row, columns, per_block, context)` calls `step(index, count, block's item, context)`."""

    @inline
    def walk(place: Any, row: int, columns: int, per_block: Any, context: Any) -> None:
        if place.shift and columns % LANES == 0:
            for column in range(0, columns, LANES):
                item = per_block[np.uint64(place.skip + column >> place.shift)]
                step(row * columns + column, LANES, item, context)
            return
        for block in range(blocks_in(place, columns)):
            start, end = columns_of(place, block, columns)
            for column in range(start, end, LANES):
                step(row * columns + column, end - column, per_block[block], context)

    return walk
