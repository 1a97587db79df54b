"""How a stack of matrices is cut into blocks, as the generic kernels are told."""

from typing import Any, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.primitives import Int
from numbafp4.blocking import Blocking
from numbafp4.device.specialise import inline


class Blocks(NamedTuple):
    matrices: int64
    rows: int64
    columns: int64
    height: int64
    width: int64
    down: int64
    across: int64

    @classmethod
    def of(cls, blocking: Blocking) -> "Blocks":
        shape = (blocking.matrices, blocking.rows, blocking.columns)
        block = (blocking.block_rows, blocking.block_columns)
        return cls(*shape, *block, blocking.blocks_down, blocking.blocks_across)


@inline
def block_of(blocks: Blocks, row: Int, column: Int) -> Int:
    """Return the number of a value's block. Rows are counted through all the matrices."""
    matrix, own_row = divmod(row, blocks.rows)
    return (matrix * blocks.down + own_row // blocks.height) * blocks.across + column // blocks.width


def scale_dtype(spec: Any) -> type[np.integer]:
    """Kernels handle a float32 scale as its bits."""
    return np.uint8 if spec.format.scale else np.int32
