"""Block quantisation in one pass over the input, after a survey where a scale depends on a whole matrix."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic import hadamard
from numbafp4.arithmetic.floats import INFINITY
from numbafp4.arithmetic.primitives import Float, Int, add, bits_of, i32, maximum, select
from numbafp4.arithmetic.scales import FOUR_OVER_SIX, is_nan, recipe_for, scaled_to_four, squared_error
from numbafp4.blocking import Blocking
from numbafp4.device.ptx.memory import load_words, raise_to, store_if_less, store_words
from numbafp4.device.ptx.warp import block_index, thread_index, warp_maximum
from numbafp4.device.specialise import inline
from numbafp4.formats import BlockFormat
from numbafp4.kernels.grid import pieces, quotient
from numbafp4.kernels.quant.amax import Amax, global_rule
from numbafp4.kernels.quant.vectorized import tiles as patches
from numbafp4.kernels.quant.vectorized.codec import Encoding, run_encoder
from numbafp4.kernels.quant.vectorized.maxima import HEIGHTS, WIDTHS, across_warps, block_maximum, run_maximum
from numbafp4.kernels.quant.vectorized.tiles import (
    LARGEST,
    PATCH_ROWS,
    PLANE_PARAMETERS,
    RUN,
    THREADS,
    Planes,
    is_inside,
    position_of,
)
from numbafp4.kernels.quant.vectorized.transfer import patch_loader, quad_storer, run_loader
from numbafp4.rounding import Rounding
from numbafp4.runtime.kernel import ADDRESS, INT32, INT64, OldKernel
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.unroll import fold, map_values, reduce_values

_load_word, _store_word = load_words("global", 1), store_words("global", 1)
_find_patch = patches.patch_finder(RUN)
_rotate_runs = map_values(inline(lambda values, _: hadamard.rotate(values)), PATCH_ROWS)


class Source(NamedTuple):
    """How values are read and grouped. A block of `LARGEST` by `LARGEST` is a whole matrix."""

    dtype: np.dtype
    transposed: bool
    hadamard: bool
    height: int
    width: int

    @property
    def resident_blocks(self) -> int:
        """A patch takes 32 registers while it stays packed, and 64 otherwise."""
        return 3 if self.dtype.itemsize == 2 and self.height in (1, LARGEST) and not self.hadamard else 2


class Rule(NamedTuple):
    format: BlockFormat
    recipe: str
    mode: str
    architecture: str


def block_shape(blocking: Blocking, recipe: str) -> tuple[int, int] | None:
    """The block's height and width, if these kernels can handle it."""
    block = blocking.block
    if isinstance(block, str):
        return (1 if block == "row" else LARGEST, LARGEST) if blocking.format.scale is None else None
    height, width = block if isinstance(block, tuple) else (1, block)
    if recipe == FOUR_OVER_SIX and (height, width) != (1, RUN):  # its errors are summed in order
        return None
    return (height, width) if height in HEIGHTS and width in WIDTHS else None


@functools.cache
def _patch_reader(source: Source) -> Callable[..., tuple]:
    load = patch_loader(source.dtype, source.transposed)
    if source.hadamard:
        return inline(lambda address, pitch, patch: _rotate_runs(load(address, pitch, patch), 0))
    return load


@functools.cache
def survey_kernel(source: Source) -> OldKernel:
    """Raises each matrix's word to its largest magnitude: in finite blocks, unless it is one block."""
    read, is_one_block = _patch_reader(source), source.width == LARGEST
    of_block = block_maximum(1, RUN) if is_one_block else block_maximum(source.height, source.width)

    @inline
    def with_row(i: Int, state: Any, runs: tuple) -> tuple[Int, Int]:
        bits = of_block(runs, i, state[1])
        return maximum(state[0], select(is_one_block or bits < INFINITY, bits, 0)), bits

    with_rows = fold(with_row, PATCH_ROWS)

    def survey(x: Int, matrix_pitch: Int, pitch: Int, rows: Int, columns: Int, amax: Int) -> None:
        patch = _find_patch(rows, columns)
        known = _load_word(amax + 4 * patch.matrix)[0]
        largest, _ = with_rows((i32(0), i32(0)), read(x + patch.matrix * matrix_pitch, pitch, patch))
        largest = warp_maximum(select(is_inside(patch, 0), largest, 0))
        if thread_index() & 31 == 0 and largest > known:  # atomics on one word would queue up
            raise_to(amax + 4 * patch.matrix, largest)

    return OldKernel(
        f"survey {source}", survey, (*PLANE_PARAMETERS, ADDRESS), THREADS, 4 * THREADS, source.resident_blocks
    )


@functools.cache
def _scale_chooser(
    format: BlockFormat, recipe: str
) -> Callable[[tuple, Int, Float, Float], tuple[Int, Float]]:
    """`scale, factor = choose(values, amax_bits, matrix_amax, working)`."""
    block_rule = recipe_for(format, recipe).block
    if recipe != FOUR_OVER_SIX:
        return inline(lambda values, amax_bits, matrix_amax, working: block_rule(amax_bits, working))
    error, total = squared_error(format.element), reduce_values(add, RUN)
    errors = map_values(inline(lambda x, way: error(x, way[0][0], way[0][1], way[1])), RUN)

    @inline
    def better(values: tuple, amax_bits: Int, matrix_amax: Float, working: Float) -> tuple[Int, Float]:
        six, four = block_rule(amax_bits, working), scaled_to_four(amax_bits, working)
        by_six = total(np.float32(0), errors(values, (six, matrix_amax)))
        by_four = total(np.float32(0), errors(values, (four, matrix_amax)))
        return four if amax_bits < INFINITY and by_four < by_six else six

    return better


@functools.cache
def _run_writer(rule: Rule) -> Callable[[tuple, Float, Int, Any], None]:
    """`write(values, factor, position, (data, seed, offset))` scales, encodes and stores a run."""
    element, bits = rule.format.element, rule.format.element.bits
    scale_run = map_values(recipe_for(rule.format, rule.recipe).apply, RUN)
    encode, store = run_encoder(Encoding(element, bits, rule.mode, rule.architecture)), quad_storer(bits)
    zeros = (np.int32(0),) * 4

    @inline
    def write(values: tuple, factor: Float, position: Int, output: Any) -> None:
        data, seed, offset = output
        quads = zeros if is_nan(factor) else encode(scale_run(values, factor), offset + position, seed)
        store(quads, data + (position >> 2) * (bits // 2))

    return write


@functools.cache
def tile_kernel(source: Source, rule: Rule) -> OldKernel:
    format, height, width = rule.format, source.height, source.width
    read, choose, write = _patch_reader(source), _scale_chooser(format, rule.recipe), _run_writer(rule)
    is_one_block, has_global_scale = width == LARGEST, format.has_global_scale
    of_block = inline(lambda runs, row, surveyed: surveyed) if is_one_block else block_maximum(height, width)
    scale_height, scale_size = (height, 4) if format.scale is None else (1, 1)
    matrix_rule, store_scale = global_rule(format, rule.recipe), store_if_less(scale_size)

    @inline
    def quantize_row(i: Int, largest: Int, context: Any) -> Int:
        runs, patch, matrix_amax, working, scales, output = context
        largest = of_block(runs, i, largest)
        if is_inside(patch, i):
            scale, factor = choose(runs[i], largest, matrix_amax, working)
            write(runs[i], factor, position_of(patch, i), output)
            line = patch.matrix * pieces(patch.rows, scale_height) + quotient(patch.row + i, scale_height)
            index = line * pieces(patch.columns, width) + quotient(patch.column, width)
            past_corner = (patch.row + i) & (scale_height - 1) | patch.column & (width - 1)
            store_scale(scales + index * scale_size, scale, past_corner, 1)
        return largest

    quantize_rows = fold(quantize_row, PATCH_ROWS)

    def quantize_tiles(
        x: Int,
        matrix_pitch: Int,
        pitch: Int,
        rows: Int,
        columns: Int,
        data: Int,
        scales: Int,
        global_scales: Int,
        amax: Int,
        amax_bits: Int,
        seed: Int,
        offset: Int,
    ) -> None:
        patch = _find_patch(rows, columns)
        if (has_global_scale or is_one_block) and amax:
            amax_bits = _load_word(amax + 4 * patch.matrix)[0]
        runs = read(x + patch.matrix * matrix_pitch, pitch, patch)
        matrix_amax, working, published = matrix_rule(amax_bits)
        if has_global_scale and patch.row | patch.column == 0:
            _store_word(global_scales + 4 * patch.matrix, (bits_of(published),))
        quantize_rows(amax_bits, (runs, patch, matrix_amax, working, scales, (data, seed, offset)))

    parameters = (*PLANE_PARAMETERS, *[ADDRESS] * 4, INT32, INT64, INT64)
    return OldKernel(
        f"quantize tiles {source} {rule}",
        quantize_tiles,
        parameters,
        THREADS,
        4 * THREADS,
        source.resident_blocks,
    )


@functools.cache
def row_kernel(dtype: np.dtype, rotates: bool, threads: int, rule: Rule) -> OldKernel:
    """A block of threads reads a row twice, the second time from the cache, for a float32 scale."""
    load, size, write = run_loader(dtype, RUN), dtype.itemsize, _run_writer(rule)
    read = inline(lambda address: hadamard.rotate(load(address))) if rotates else load
    block_rule, join = recipe_for(rule.format, rule.recipe).block, across_warps(threads // 32, threads)

    def quantize_row(
        x: Int,
        matrix_pitch: Int,
        pitch: Int,
        rows: Int,
        columns: Int,
        data: Int,
        scales: Int,
        seed: Int,
        offset: Int,
    ) -> None:
        row, matrix = block_index(), quotient(block_index(), rows)
        address, largest = x + matrix * matrix_pitch + (row - matrix * rows) * pitch, i32(0)
        for column in range(thread_index() * RUN, columns, threads * RUN):
            largest = maximum(largest, run_maximum(read(address + column * size)))
        scale, factor = block_rule(join(warp_maximum(largest)), np.float32(1))
        if thread_index() == 0:
            _store_word(scales + 4 * row, (scale,))
        for column in range(thread_index() * RUN, columns, threads * RUN):
            write(read(address + column * size), factor, row * columns + column, (data, seed, offset))

    parameters = (*PLANE_PARAMETERS, ADDRESS, ADDRESS, INT64, INT64)
    return OldKernel(
        f"quantize rows {dtype} {rotates} {threads} {rule}", quantize_row, parameters, threads, 4 * threads
    )


def quantize(
    queue: Queue,
    planes: Planes,
    source: Source,
    rule: Rule,
    rounding: Rounding,
    amax: Amax | None,
    parts: tuple[DeviceArray, DeviceArray, DeviceArray | None],
) -> None:
    stream, is_one_block = (rounding.seed, rounding.offset), source.height == LARGEST
    if source.width == LARGEST and not is_one_block:
        threads = 32 if planes.columns <= 1024 else 128 if planes.columns <= 8192 else 512
        kernel = row_kernel(source.dtype, source.hadamard, threads, rule)
        queue.launch(kernel, planes.matrices * planes.rows, *planes.arguments, *parts[:2], *stream)
        return
    by_matrix = is_one_block or rule.format.has_global_scale
    if is_one_block or (source.height == 1 and planes.columns % source.width == 0):
        planes = patches.flattened(planes, source.dtype.itemsize, join_matrices=not by_matrix)
    if amax is None:
        amax = Amax(queue.temporary((planes.matrices,), np.float32) if by_matrix else None)
        if amax.array is not None:
            queue.fill(amax.array, 0)
            queue.launch(survey_kernel(source), planes.tiles(RUN), *planes.arguments, amax.array)
    queue.launch(tile_kernel(source, rule), planes.tiles(RUN), *planes.arguments, *parts, *amax, *stream)
