"""How an array is cut into blocks, and the shapes of the parts that store it."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.formats import Block, BlockFormat, packed_length
from numbafp4.formats.checks import check_integer, checked_block

HADAMARD_SIZE = 16


@dataclass(frozen=True)
class Blocking:
    """`shape` has the block axis last: `[..., rows, columns]`, or `[columns]` for one row."""

    format: BlockFormat
    shape: tuple[int, ...]
    block: Block
    hadamard: bool
    bands: int = 1  # equal runs of a matrix's rows, each with its own global scale

    def __post_init__(self) -> None:
        if (
            self.hadamard
            and (self.columns % HADAMARD_SIZE or self.block_columns % HADAMARD_SIZE)
            and self.columns
        ):
            raise ValueError(
                f"hadamard=True needs the block axis and the block to be multiples of {HADAMARD_SIZE}, "
                f"but the axis has {self.columns} values and block is {self.block!r}"
            )

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def rows(self) -> int:
        return self.shape[-2] if len(self.shape) > 1 else 1

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def block_rows(self) -> int:
        if self.block == "tensor":
            return max(self.rows, 1)
        return min(self.block[0], max(self.rows, 1)) if isinstance(self.block, tuple) else 1

    @property
    def block_columns(self) -> int:
        """Never more than a row, so that kernels need not cope with huge values."""
        whole = max(self.columns, 1)
        if isinstance(self.block, str):
            return whole
        length = self.block[1] if isinstance(self.block, tuple) else self.block
        return length if length <= 128 else min(length, whole)

    @property
    def blocks_across(self) -> int:
        return 1 if isinstance(self.block, str) else -(-self.columns // self.block_columns)

    @property
    def blocks_down(self) -> int:
        return 1 if self.block == "tensor" else -(-self.rows // self.block_rows)

    @property
    def rows_per_scale(self) -> int:
        """Float32 scales are stored once for a block; one-byte scales again for each of its rows."""
        return self.block_rows if self.format.scale is None else 1

    @property
    def scale_rows(self) -> int:
        return self.blocks_down if self.format.scale is None else self.rows

    @property
    def data_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], packed_length(self.format.element, self.columns))

    @property
    def scales_shape(self) -> tuple[int, ...]:
        rows = (self.scale_rows,) if len(self.shape) > 1 else ()
        return (*self.shape[:-2], *rows, self.blocks_across)

    @property
    def global_scale_shape(self) -> tuple[int, ...]:
        return self.shape[:-2] + (self.bands,) * (self.bands > 1)

    @property
    def band_rows(self) -> int:
        return max(self.rows // self.bands, 1)

    @property
    def parts(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of the data, of the scales, and of any global scale."""
        byte, float32 = np.dtype(np.uint8), np.dtype(np.float32)
        parts = [(self.data_shape, byte), (self.scales_shape, byte if self.format.scale else float32)]
        return parts + [(self.global_scale_shape, float32)] * self.format.has_global_scale

    @property
    def has_scales_in_atoms(self) -> bool:
        """If not, a GPU prepares them as float32. A multiply takes 16 columns under one scale."""
        return self.format.fits_bfloat16 and (self.blocks_across <= 1 or self.block_columns % 16 == 0)

    @functools.cached_property
    def key(self) -> str:
        """It stands for the record in a key, since a string keeps its hash."""
        return repr(self)


def check_block(block: Any, format: BlockFormat) -> Block:
    return format.block if block is None else checked_block(block)


def check_axis(axis: Any, ndim: int) -> int:
    """Return the axis, counted from the front."""
    axis = check_integer(axis, "axis")
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis is {axis}, but an array of {ndim} dimensions has axes {-ndim} to {ndim - 1}")
    return axis % ndim


def axis_last(axis: int, ndim: int) -> tuple[int, ...]:
    """Return the transposition that moves `axis` last."""
    return (*range(axis), *range(axis + 1, ndim), axis)


def axis_restored(axis: int, ndim: int) -> tuple[int, ...]:
    """Return the transposition that undoes `axis_last`."""
    return (*range(axis), ndim - 1, *range(axis, ndim - 1))


def as_bands(scales: np.ndarray) -> np.ndarray:
    """Given a global scale for each row, return them for as few bands as can hold them."""
    rows = scales.shape[-1]
    changes = np.flatnonzero(np.diff(scales.view(np.int32)).any(axis=tuple(range(scales.ndim - 1)))) + 1
    step = math.gcd(rows, *changes.tolist())
    return scales[..., ::step].copy() if step < rows else scales[..., 0].copy()
