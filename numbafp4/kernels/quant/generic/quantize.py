"""Block quantisation in steps: find each block's largest magnitude, choose scales, then encode."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int32, int64

from numbafp4.arithmetic.floats import FLOAT32, is_nan, reader
from numbafp4.arithmetic.packing import Packing
from numbafp4.arithmetic.primitives import Int, add, bits_of, ceil_div, i32, i64, multiply
from numbafp4.arithmetic.recipes import Matrix, Recipe
from numbafp4.compat import import_cuda
from numbafp4.device.specialise import device, registers, unrolled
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
    importance: Annotated[Items, np.float32]  # [matrices, its rows, columns]
    importance_rows: int64
    amax: Annotated[Items, np.float32]
    amax_bits: int32
    has_amax: int64
    blocks: Blocks


@dataclass(frozen=True)
class ChooseScales(Strided):
    dtype: np.dtype
    recipe: Recipe
    has_own_scales: bool = False
    is_weighted: bool = False

    scale_dtype = property(scale_dtype)

    @property
    def format(self) -> BlockFormat:
        return self.recipe.format

    @device
    def matrix(self, params: ScaleParams, index: Int) -> Matrix:
        return self.recipe.matrix(bits_of(params.amax[index]) if params.has_amax else params.amax_bits)

    @device
    def errors(
        self, params: ScaleParams, index: Int, rows: range, column: Int, largest: Int, matrix: Matrix
    ) -> tuple:
        """Return a block's error under each of the recipe's candidates."""
        recipe, count, blocks = self.recipe, self.recipe.candidates, params.blocks
        if not count:
            return ()
        choices, totals = (
            tuple(recipe.candidate(i, largest, matrix) for i in unrolled(count)),
            registers(count, np.float32),
        )
        for i in unrolled(count):
            totals[i] = 0
        for row in rows:
            weights = (row if params.importance_rows > 1 else index) * blocks.columns
            for at in range(column, min(column + blocks.width, blocks.columns)):
                x = reader(self.dtype)(params.x[row * blocks.columns + at])
                for i in unrolled(count):
                    error = recipe.error(x, choices[i], matrix)
                    totals[i] = add(
                        totals[i],
                        multiply(error, params.importance[weights + at]) if self.is_weighted else error,
                    )
        return tuple(totals[i] for i in unrolled(count))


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
        if spec.has_own_scales:
            own = params.scales[first_row * blocks.across + across if spec.format.scale else block]
            scale, params.factors[block] = recipe.adopt(largest, matrix, i32(own))
        else:
            errors = spec.errors(params, index, rows, column, largest, matrix)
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
        row, first, word = index // groups, index % groups * packing.codes, i64(0)
        for column in range(first, min(first + packing.codes, blocks.columns)):
            factor, position = params.factors[block_of(blocks, row, column)], row * blocks.columns + column
            if not is_nan(factor):
                scaled = spec.recipe.apply(reader(spec.dtype)(params.x[position]), factor)
                code = spec.rounder.encode(scaled, position, params.random)
                word |= i64(code) << packing.element.bits * (column - first)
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
    importance, importance_rows = method.importance, 1
    if importance is not None:
        importance_rows = importance.shape[-2] if importance.ndim > 1 else 1
        shape = (*x.shape[:-2], *importance.shape[-2:-1], blocks.columns)
        importance = convert.contiguous(queue, importance.broadcast_to(shape), FLOAT32)
    arrays = (x, maxima, factors, out.scales, out.global_scale, importance)
    params = ScaleParams(*arrays, importance_rows, amax.array, amax.bits, amax.array is not None, blocks)
    choice = ChooseScales(x.dtype, recipe, method.scales is not None, importance is not None)
    launch_strided(queue, choose_scales, choice, max(maxima.size, blocks.matrices), params)
    spec = EncodeBlocks(x.dtype, recipe, rounder)
    codes = CodeParams(x, factors, out.data, blocks, Randomness.of(method.rounding))
    launch_strided(queue, encode_blocks, spec, out.data.size // spec.packing.nbytes, codes)
