"""Where other libraries' kernels expect each scale of a matrix."""

from collections.abc import Callable
from typing import NamedTuple

from numbafp4.arithmetic.primitives import Int
from numbafp4.device.specialise import inline


class Layout(NamedTuple):
    name: str
    shape: Callable[[int, int], tuple[int, ...]]  # of a swizzled matrix, from rows and columns
    position: Callable[[Int, Int, int, int], Int]  # flat, from row, column, rows and columns


@inline
def _position_128x4(row: Int, column: Int, rows: int, columns: int) -> Int:
    tile = row // 128 * ((columns + 3) // 4) + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


@inline
def _position_sm90(row: Int, column: Int, rows: int, columns: int) -> Int:
    return (column // 4 * rows + row) * 4 + column % 4


LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("128x4", lambda rows, columns: (-(-rows // 128) * -(-columns // 4) * 512,), _position_128x4),
        Layout("sm90", lambda rows, columns: (-(-columns // 4), 4 * rows), _position_sm90),
    )
}
