"""From codes and scales back to values."""

import functools
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import magnitude_bits
from numbafp4.arithmetic.hadamard import rotate_back
from numbafp4.arithmetic.primitives import Float, Int, float_of, i32, minimum, multiply
from numbafp4.arithmetic.scales import multiplier_for, safe_multiplier, scaled_value
from numbafp4.blocking import Blocking
from numbafp4.device.ptx.memory import load_integer
from numbafp4.device.specialise import inline
from numbafp4.formats import BlockFormat
from numbafp4.kernels.quant.vectorized import tiles as patches
from numbafp4.kernels.quant.vectorized.codec import run_decoder
from numbafp4.kernels.quant.vectorized.tiles import (
    ALIGNMENT,
    LARGEST,
    PATCH_ROWS,
    PLANE_PARAMETERS,
    RUN,
    THREADS,
    TILE_COLUMNS,
    Planes,
    is_inside,
    position_of,
)
from numbafp4.kernels.quant.vectorized.transfer import patch_storer, quad_loader
from numbafp4.runtime.kernel import ADDRESS, INT32, OldKernel
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.unroll import collect, map_values

_load_word = load_integer(np.dtype(np.int32))
# A tall, narrow warp writes whole cache lines of a transposed result.
_TRANSPOSED_WARP_RUNS = 2


class Target(NamedTuple):
    dtype: np.dtype
    transposed: bool
    hadamard: bool

    @property
    def run(self) -> int:
        """One 16-byte store where it can be, since longer runs write half a sector at a time."""
        return RUN if self.transposed or self.hadamard else ALIGNMENT // self.dtype.itemsize


def scale_shifts(blocking: Blocking) -> tuple[int, int] | None:
    """The logarithms of the rows and columns that one stored scale covers, if this kernel can handle them."""
    height = LARGEST if blocking.scale_rows == 1 else blocking.rows_per_scale
    width = LARGEST if blocking.blocks_across == 1 else blocking.block_columns
    if height.bit_count() > 1 or width.bit_count() > 1 or width < RUN:
        return None
    return height.bit_length() - 1, width.bit_length() - 1


@functools.cache
def dequantize_kernel(format: BlockFormat, target: Target, architecture: str) -> OldKernel:
    element, run, has_global_scale = format.element, target.run, format.has_global_scale
    bits, scale_size = element.bits, 4 if format.scale is None else 1
    find_patch, multiplier_of = (
        patches.patch_finder(run, _TRANSPOSED_WARP_RUNS if target.transposed else None),
        multiplier_for(format),
    )
    load_codes, load_scale = quad_loader(bits, run), load_integer(np.dtype(f"u{scale_size}"))
    decode, store = (
        run_decoder(element, bits, run, architecture),
        patch_storer(target.dtype, run, target.transposed),
    )
    multiply_run, saturate_run = map_values(multiply, run), map_values(scaled_value, run)
    cannot_overflow = safe_multiplier(element)
    finish = rotate_back if target.hadamard else inline(lambda values, saturate: values)

    @inline
    def load_row(i: Int, context: Any) -> tuple:
        patch, data, scales, row_shift, column_shift = context
        i = minimum(i, patch.rows - 1 - patch.row)
        down, across = (
            i32((i32(patch.rows - 1) >> row_shift) + 1),
            i32((i32(patch.columns - 1) >> column_shift) + 1),
        )
        line = patch.matrix * down + i32(i32(patch.row + i) >> row_shift)
        scale = load_scale(scales + (line * across + i32(patch.column >> column_shift)) * scale_size)
        return ((load_codes(data + (position_of(patch, i) >> 2) * (bits // 2)), i32(scale)),)

    @inline
    def decode_row(loaded: Any, global_scale: Float) -> tuple:
        values, multiplier = decode(loaded[0]), multiplier_of(loaded[1], global_scale)
        if magnitude_bits(multiplier) <= cannot_overflow:
            return finish(multiply_run(values, multiplier), False)
        return finish(saturate_run(values, multiplier), True)

    load_rows, decode_rows = collect(load_row, PATCH_ROWS), map_values(decode_row, PATCH_ROWS)

    def dequantize_tiles(
        out: Int,
        matrix_pitch: Int,
        pitch: Int,
        rows: Int,
        columns: Int,
        data: Int,
        scales: Int,
        global_scales: Int,
        row_shift: Int,
        column_shift: Int,
    ) -> None:
        patch = find_patch(rows, columns)
        if is_inside(patch, 0):
            global_scale = float_of(_load_word(global_scales + 4 * patch.matrix) if has_global_scale else 0)
            runs = decode_rows(load_rows((patch, data, scales, row_shift, column_shift)), global_scale)
            store(runs, out + patch.matrix * matrix_pitch, pitch, patch)

    parameters = (*PLANE_PARAMETERS, *[ADDRESS] * 3, INT32, INT32)
    return OldKernel(
        f"dequantize tiles {format} {target} {architecture}", dequantize_tiles, parameters, THREADS
    )


def dequantize(
    queue: Queue,
    parts: tuple[DeviceArray, DeviceArray, DeviceArray | None],
    blocking: Blocking,
    shifts: tuple[int, int],
    planes: Planes,
    dtype: np.dtype,
    architecture: str,
) -> None:
    format, target, width = (
        blocking.format,
        Target(dtype, planes.transposed, blocking.hadamard),
        1 << shifts[1],
    )
    if blocking.scale_rows == blocking.blocks_across == 1:
        planes = patches.flattened(planes, dtype.itemsize, join_matrices=False)
    elif blocking.rows_per_scale == 1 and width <= TILE_COLUMNS and planes.columns % width == 0:
        planes = patches.flattened(planes, dtype.itemsize, join_matrices=not format.has_global_scale)
        shifts = (0, shifts[1])
    kernel = dequantize_kernel(format, target, architecture)
    queue.launch(kernel, planes.tiles(target.run), *planes.arguments, *parts, *shifts)
