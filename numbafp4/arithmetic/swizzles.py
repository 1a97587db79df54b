"""Where other libraries' kernels expect each scale of a matrix.

A layout gives the `shape` of a swizzled matrix, and the flat `position` of a scale in it.
"""

from dataclasses import dataclass

from numbafp4.arithmetic.primitives import Int, ceil_div
from numbafp4.device.specialise import device


@dataclass(frozen=True)
class Tiles128x4:
    def shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return (ceil_div(rows, 128) * ceil_div(columns, 4) * 512,)

    @device
    def position(self, row: Int, column: Int, rows: int, columns: int) -> Int:
        tile = row // 128 * ceil_div(columns, 4) + column // 4
        return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


@dataclass(frozen=True)
class ColumnsOf4:
    def shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return ceil_div(columns, 4), 4 * rows

    @device
    def position(self, row: Int, column: Int, rows: int, columns: int) -> Int:
        return (column // 4 * rows + row) * 4 + column % 4


Layout = Tiles128x4 | ColumnsOf4
LAYOUTS: dict[str, Layout] = {"128x4": Tiles128x4(), "sm90": ColumnsOf4()}
