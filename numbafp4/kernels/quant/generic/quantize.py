"""Block quantisation in steps: find each block's largest magnitude, choose scales, then encode."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import FLOAT32, INFINITY, reader
from numbafp4.arithmetic.packing import Packing
from numbafp4.arithmetic.primitives import Float, Int, add, bits_of, i32
from numbafp4.arithmetic.scales import FOUR_OVER_SIX, is_nan, recipe_for, scaled_to_four, squared_error
from numbafp4.blocking import Blocking
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import compiled, inline
from numbafp4.formats import BlockFormat, packing_group
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.kernels.quant import convert
from numbafp4.kernels.quant.amax import Amax, global_rule
from numbafp4.kernels.quant.generic import hadamard
from numbafp4.kernels.quant.generic.elements import Rounder, value_encoder
from numbafp4.kernels.quant.generic.maxima import block_maxima, matrix_maxima
from numbafp4.rounding import Rounding
from numbafp4.runtime.kernel import INT32, INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_FLOATS = pointer_to(np.float32)


def _error_summer(format: BlockFormat, dtype: np.dtype) -> Callable[[Items, Any, Any, Float], Float]:
    read, error = reader(dtype), squared_error(format.element)

    @inline
    def total_error(x: Items, block: Any, choice: Any, matrix_amax: Float) -> Float:
        start, height, width, pitch = block
        total = np.float32(0)
        for row in range(height):
            for column in range(width):
                total = add(
                    total, error(read(x[start + row * pitch + column]), choice[0], choice[1], matrix_amax)
                )
        return total

    return total_error


@functools.cache
def scales_kernel(format: BlockFormat, recipe: str, dtype: np.dtype) -> OldKernel:
    matrix_rule, block_rule = global_rule(format, recipe), recipe_for(format, recipe).block
    has_global_scale, repeats_scales = format.has_global_scale, format.scale is not None
    tries_four, total_error = recipe == FOUR_OVER_SIX, _error_summer(format, dtype)

    def choose_scales(
        x: Items,
        maxima: Items,
        factors: Items,
        scales: Items,
        global_scales: Items,
        amax: Items,
        amax_bits: Int,
        has_amax: int,
        matrices: int,
        rows: int,
        columns: int,
        height: int,
        width: int,
        down: int,
        across: int,
    ) -> None:
        if has_global_scale:
            for matrix in range(cuda.grid(1), matrices, cuda.gridsize(1)):
                global_scales[matrix] = matrix_rule(bits_of(amax[matrix]) if has_amax else amax_bits)[2]
        for block in range(cuda.grid(1), matrices * down * across, cuda.gridsize(1)):
            matrix, row, column = (
                block // across // down,
                block // across % down * height,
                block % across * width,
            )
            first_row, own_rows = matrix * rows + row, min(height, rows - row)
            matrix_amax, working, _ = matrix_rule(bits_of(amax[matrix]) if has_amax else amax_bits)
            largest = bits_of(maxima[block])
            choice = block_rule(largest, working)
            if tries_four and largest < INFINITY:
                other = scaled_to_four(largest, working)
                place = (first_row * columns + column, own_rows, min(width, columns - column), columns)
                if total_error(x, place, other, matrix_amax) < total_error(x, place, choice, matrix_amax):
                    choice = other
            factors[block] = choice[1]
            if repeats_scales:
                for line in range(first_row, first_row + own_rows):
                    scales[line * across + block % across] = choice[0]
            else:
                scales[block] = choice[0]

    scales = pointer_to(np.uint8 if repeats_scales else np.int32)
    parameters = (pointer_to(dtype), _FLOATS, _FLOATS, scales, _FLOATS, _FLOATS, INT32, *[INT64] * 8)
    return OldKernel(f"scales {format} {recipe} {dtype}", choose_scales, parameters, THREADS)


@functools.cache
def codes_kernel(format: BlockFormat, recipe: str, dtype: np.dtype, rounder: Rounder) -> OldKernel:
    read, apply, encode = reader(dtype), recipe_for(format, recipe).apply, value_encoder(rounder)
    code_bits, packing = format.element.bits, Packing(format.element)
    group, store = packing.codes, compiled(packing.store)

    def encode_blocks(
        x: Items,
        factors: Items,
        data: Items,
        matrices: int,
        rows: int,
        columns: int,
        height: int,
        width: int,
        down: int,
        across: int,
        bits: Items,
        seed: int,
        offset: int,
    ) -> None:
        groups = (columns + group - 1) // group
        for index in range(cuda.grid(1), matrices * rows * groups, cuda.gridsize(1)):
            row, first, word = index // groups, index % groups * group, i32(0)
            line = (row // rows * down + row % rows // height) * across
            for column in range(first, min(first + group, columns)):
                factor, position = factors[line + column // width], row * columns + column
                if not is_nan(factor):
                    code = encode(apply(read(x[position]), factor), position, (bits, seed, offset))
                    word = i32(word | code << code_bits * (column - first))
            store(data, index, word)

    parameters = (pointer_to(dtype), _FLOATS, pointer_to(np.uint8), *[INT64] * 7, *rounder.parameters)
    return OldKernel(f"codes {format} {recipe} {dtype} {rounder}", encode_blocks, parameters, THREADS)


def quantize(
    queue: Queue,
    x: DeviceArray,
    blocking: Blocking,
    recipe: str,
    rounder: Rounder,
    rounding: Rounding,
    amax: Amax | None,
    parts: tuple[DeviceArray, DeviceArray, DeviceArray | None],
) -> None:
    format, (data, scales, global_scale) = blocking.format, parts
    if blocking.hadamard:
        x, original = queue.temporary(x.shape, FLOAT32), x
        convert.copy(queue, original, x)
        hadamard.rotate(queue, x, back=False)
    x = convert.contiguous(queue, x)
    maxima = block_maxima(queue, x, blocking)
    if amax is None:
        amax = Amax(matrix_maxima(queue, maxima, blocking) if format.has_global_scale else None)
    factors = queue.temporary(maxima.shape, FLOAT32)
    tiling = (blocking.block_rows, blocking.block_columns, blocking.blocks_down, blocking.blocks_across)
    sizes = (blocking.matrices, blocking.rows, blocking.columns, *tiling)

    blocks = blocks_for(max(maxima.size, blocking.matrices), queue.gpu)
    arrays = (x, maxima, factors, scales, global_scale, *amax, amax.array is not None)
    queue.launch(scales_kernel(format, recipe, x.dtype), blocks, *arrays, *sizes)
    blocks = blocks_for(data.size // packing_group(format.element)[1], queue.gpu)
    random = (rounding.bits, rounding.seed, rounding.offset)
    queue.launch(codes_kernel(format, recipe, x.dtype, rounder), blocks, x, factors, data, *sizes, *random)
