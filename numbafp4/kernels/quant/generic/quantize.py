"""Block quantisation in steps: find each block's largest magnitude, choose scales, then encode."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int32, int64

from numbafp4.arithmetic.floats import FLOAT32, is_nan, reader
from numbafp4.arithmetic.packing import Packing
from numbafp4.arithmetic.primitives import Float, Int, add, bits_of, ceil_div, i32
from numbafp4.arithmetic.recipes import Choice, Matrix, Recipe
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import device, unrolled
from numbafp4.formats import BlockFormat
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.kernels.quant import convert
from numbafp4.kernels.quant.amax import Amax
from numbafp4.kernels.quant.generic import hadamard
from numbafp4.kernels.quant.generic.blocks import Blocks, block_of, scale_dtype
from numbafp4.kernels.quant.generic.elements import Randomness, Rounder
from numbafp4.kernels.quant.generic.maxima import block_maxima, matrix_maxima
from numbafp4.operands import Packed
from numbafp4.rounding import Method
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


class ScaleParams(NamedTuple):
    x: Annotated[Items, "dtype"]
    maxima: Annotated[Items, np.float32]
    factors: Annotated[Items, np.float32]
    scales: Annotated[Items, "scale_dtype"]
    global_scales: Annotated[Items, np.float32]
    amax: Annotated[Items, np.float32]
    amax_bits: int32
    has_amax: int64
    blocks: Blocks


@dataclass(frozen=True)
class ChooseScales(Strided):
    dtype: np.dtype
    recipe: Recipe

    scale_dtype = property(scale_dtype)

    @property
    def format(self) -> BlockFormat:
        return self.recipe.format

    @device
    def matrix(self, params: ScaleParams, index: Int) -> Matrix:
        return self.recipe.matrix(bits_of(params.amax[index]) if params.has_amax else params.amax_bits)

    @device
    def error(self, params: ScaleParams, rows: range, column: Int, choice: Choice, matrix: Matrix) -> Float:
        total, blocks = np.float32(0), params.blocks
        for row in rows:
            for at in range(column, min(column + blocks.width, blocks.columns)):
                x = reader(self.dtype)(params.x[row * blocks.columns + at])
                total = add(total, self.recipe.error(x, choice, matrix))
        return total


@cuda.jit
def choose_scales(spec: ChooseScales, params: ScaleParams) -> None:
    recipe, blocks = spec.recipe, params.blocks
    if spec.format.has_global_scale:
        for index in range(cuda.grid(1), blocks.matrices, cuda.gridsize(1)):
            params.global_scales[index] = spec.matrix(params, index).global_scale
    for block in range(cuda.grid(1), blocks.matrices * blocks.down * blocks.across, cuda.gridsize(1)):
        m_block, across = divmod(block, blocks.across)
        index, down = divmod(m_block, blocks.down)
        first_row, column = index * blocks.rows + down * blocks.height, across * blocks.width
        rows = range(first_row, min(first_row + blocks.height, (index + 1) * blocks.rows))
        matrix, largest = spec.matrix(params, index), bits_of(params.maxima[block])
        errors = tuple(
            spec.error(params, rows, column, recipe.candidate(i, largest, matrix), matrix)
            for i in unrolled(recipe.candidates)
        )
        scale, params.factors[block] = recipe.choose(largest, matrix, errors)
        if spec.format.scale:
            for row in rows:
                params.scales[row * blocks.across + across] = scale
        else:
            params.scales[block] = scale


class CodeParams(NamedTuple):
    x: Annotated[Items, "dtype"]
    factors: Annotated[Items, np.float32]
    data: Annotated[Items, np.uint8]
    blocks: Blocks
    random: Randomness


@dataclass(frozen=True)
class EncodeBlocks(Strided):
    dtype: np.dtype
    recipe: Recipe
    rounder: Rounder

    @property
    def packing(self) -> Packing:
        return Packing(self.rounder.element)


@cuda.jit
def encode_blocks(spec: EncodeBlocks, params: CodeParams) -> None:
    """A thread takes a group of codes that fills whole bytes."""
    packing, blocks = spec.packing, params.blocks
    groups = ceil_div(blocks.columns, packing.codes)
    for index in range(cuda.grid(1), blocks.matrices * blocks.rows * groups, cuda.gridsize(1)):
        row, first, word = index // groups, index % groups * packing.codes, i32(0)
        for column in range(first, min(first + packing.codes, blocks.columns)):
            factor, position = params.factors[block_of(blocks, row, column)], row * blocks.columns + column
            if not is_nan(factor):
                scaled = spec.recipe.apply(reader(spec.dtype)(params.x[position]), factor)
                code = spec.rounder.encode(scaled, position, params.random)
                word = i32(word | code << packing.element.bits * (column - first))
        packing.store(params.data, index, word)


def quantize(
    queue: Queue,
    x: DeviceArray,
    recipe: Recipe,
    rounder: Rounder,
    method: Method,
    amax: Amax | None,
    out: Packed,
) -> None:
    blocking, blocks = out.blocking, Blocks.of(out.blocking)
    if blocking.hadamard:
        x, original = queue.temporary(x.shape, FLOAT32), x
        convert.copy(queue, original, x)
        hadamard.rotate(queue, x, back=False)
        x = convert.contiguous(queue, x, original.dtype) if method.narrows_rotation else x
    x = convert.contiguous(queue, x)
    maxima = block_maxima(queue, x, blocking)
    if amax is None:
        amax = Amax(matrix_maxima(queue, maxima, blocking) if recipe.format.has_global_scale else None)
    factors = queue.temporary(maxima.shape, FLOAT32)
    arrays = (x, maxima, factors, out.scales, out.global_scale)
    params = ScaleParams(*arrays, amax.array, amax.bits, amax.array is not None, blocks)
    launch_strided(
        queue, choose_scales, ChooseScales(x.dtype, recipe), max(maxima.size, blocks.matrices), params
    )
    spec = EncodeBlocks(x.dtype, recipe, rounder)
    codes = CodeParams(x, factors, out.data, blocks, Randomness.of(method.rounding))
    launch_strided(queue, encode_blocks, spec, out.data.size // spec.packing.nbytes, codes)
