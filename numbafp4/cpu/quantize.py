"""Block quantisation on the CPU: find each block's largest magnitude, choose scales, then encode."""

import functools
import threading
from typing import Any

import numpy as np

from numbafp4.arithmetic import hadamard
from numbafp4.arithmetic.elements import encoder
from numbafp4.arithmetic.floats import FLOAT32, INFINITY, magnitude_bits, reader
from numbafp4.arithmetic.primitives import add, float_of, maximum, select
from numbafp4.arithmetic.scales import FOUR_OVER_SIX, is_nan, recipe_for, scaled_to_four, squared_error
from numbafp4.blocking import HADAMARD_SIZE, Blocking
from numbafp4.cpu.blocks import Place, blocks_in, columns_of, line_of, place_of, row_walker
from numbafp4.cpu.elements import random_bits
from numbafp4.cpu.lanes import LANES, broadcast, lane_maximum, load, store
from numbafp4.cpu.loops import compiled
from numbafp4.cpu.packing import bytes_of, pack_piece
from numbafp4.cpu.pieces import Piece, loop_dtype, pieces, read_only
from numbafp4.device.specialise import inline
from numbafp4.formats import BlockFormat, ElementFormat
from numbafp4.rounding import Rounding
from numbafp4.runtime.threads import for_each


@compiled
def rotate(values: Any) -> None:
    for start in range(0, len(values), HADAMARD_SIZE):
        hadamard.rotate_in_place(values, start)


@functools.cache
def _maxima_loop(dtype: np.dtype) -> Any:
    read = reader(dtype)

    @inline
    def largest_of(values: Any, start: int, count: int) -> int:
        largest = broadcast(0)
        for done in range(0, count, LANES):
            largest = maximum(largest, magnitude_bits(read(load(values, start + done, count - done))))
        return lane_maximum(largest)

    def block_maxima(values: Any, place: Any, maxima: Any) -> None:
        columns, flat = values.shape[1], maxima.reshape(-1)
        # Constant widths let the usual blocks unroll.
        if place.width == 16 and columns % 16 == 0:
            for block in range(len(flat)):
                flat[block] = largest_of(values, 16 * block, 16)
        elif place.width == 32 and columns % 32 == 0:
            for block in range(len(flat)):
                flat[block] = largest_of(values, 32 * block, 32)
        else:
            for row in range(maxima.shape[0]):
                for block in range(maxima.shape[1]):
                    start, end = columns_of(place, block, columns)
                    maxima[row, block] = largest_of(values, row * columns + start, end - start)

    return compiled(block_maxima, dtype)


@compiled
def _finite_maxima(maxima: Any, amax: Any) -> None:
    count = maxima.shape[1]
    for matrix in range(len(amax)):
        largest = broadcast(0)
        for at in range(0, count, LANES):
            bits = load(maxima, matrix * count + at, count - at)
            largest = maximum(largest, select(bits < INFINITY, bits, 0))
        amax[matrix] = float_of(lane_maximum(largest))


@functools.cache
def _scale_loops(format: BlockFormat, recipe: str) -> tuple[Any, Any]:
    matrix_rule, block_rule, _ = recipe_for(format, recipe)

    def global_scales(amax: Any, working: Any, published: Any) -> None:
        for matrix in range(len(amax)):
            working[matrix], published[matrix] = matrix_rule(amax[matrix])

    def block_scales(maxima: Any, working: Any, scales: Any, factors: Any) -> None:
        count = maxima.shape[1]
        for matrix in range(len(working)):
            for block in range(0, count, LANES):
                at = matrix * count + block
                scale, factor = block_rule(load(maxima, at, count - block), working[matrix])
                store(scales, at, count - block, scale)
                store(factors, at, count - block, factor)

    return compiled(global_scales, format, recipe), compiled(block_scales, format, recipe)


@functools.cache
def _four_over_six_loops(element: ElementFormat, dtype: np.dtype) -> tuple[Any, Any]:
    read, error = reader(dtype), squared_error(element)

    def add_errors(
        values: Any, place: Any, maxima: Any, scales: Any, factors: Any, matrices: Any, sums: Any
    ) -> None:
        """Add each value's squared error under the two candidates to its block's two sums, in order."""
        columns, errors = values.shape[1], np.empty((2, LANES), np.float32)
        for row in range(values.shape[0]):
            matrix, down = line_of(place, row)
            amax, working = matrices[0][matrix], matrices[1][matrix]
            for block in range(blocks_in(place, columns)):
                at = (matrix, down, place.first_block + block)
                other_scale, other_factor = scaled_to_four(maxima[at], working)
                first, second = sums[0][at], sums[1][at]
                start, end = columns_of(place, block, columns)
                for column in range(start, end, LANES):
                    x = read(load(values, row * columns + column, end - column))
                    store(errors, 0, LANES, error(x, scales[at], factors[at], amax))
                    store(errors, LANES, LANES, error(x, other_scale, other_factor, amax))
                    for lane in range(min(LANES, end - column)):
                        first, second = add(first, errors[0, lane]), add(second, errors[1, lane])
                sums[0][at], sums[1][at] = first, second

    def take_better(maxima: Any, working: Any, sums: Any, scales: Any, factors: Any) -> None:
        for at in np.ndindex(maxima.shape):
            if maxima[at] < INFINITY and sums[1][at] < sums[0][at]:
                scales[at], factors[at] = scaled_to_four(maxima[at], working[at[0]])

    return compiled(add_errors, element, dtype), compiled(take_better, element, dtype)


@functools.cache
def _encode_loop(format: BlockFormat, recipe: str, mode: str, dtype: np.dtype) -> Any:
    read, apply, encode = reader(dtype), recipe_for(format, recipe).apply, encoder(format.element, mode)
    is_random = bool(Rounding(mode).width)

    @inline
    def encode_vector(at: int, count: int, factor: Any, arrays: Any) -> None:
        values, random, codes = arrays
        bits, spread = load(random, at, count if is_random else 0), broadcast(factor)
        scaled = apply(read(load(values, at, count)), spread)
        store(codes, at, count, select(is_nan(spread), 0, encode(scaled, bits)))

    walk = row_walker(encode_vector)

    def encode_blocks(values: Any, place: Any, factors: Any, random: Any, codes: Any) -> None:
        for row in range(values.shape[0]):
            line = factors[line_of(place, row)][place.first_block :]
            walk(place, row, values.shape[1], line, (values, random, codes))

    return compiled(encode_blocks, format, recipe, mode, dtype)


class _Source:
    """The input, a piece at a time, as the loops read it."""

    def __init__(self, x: np.ndarray, blocking: Blocking) -> None:
        self.x, self.blocking = x, blocking
        self.dtype = FLOAT32 if blocking.hadamard else loop_dtype(x.dtype)
        self.pieces = list(pieces(x.shape))

    def values(self, piece: Piece) -> np.ndarray:
        if not self.blocking.hadamard:
            return read_only(piece.of(self.x), self.dtype)
        with np.errstate(all="ignore"):
            rotated = piece.of(self.x).astype(np.float32, order="C")
        rotate(rotated.reshape(-1))
        return read_only(rotated)

    def place(self, piece: Piece) -> Place:
        return place_of(piece, self.blocking, self.blocking.block_rows)


def _block_maxima(source: _Source) -> np.ndarray:
    """The float32 bits of each block's largest magnitude, as `[matrices, blocks down, blocks across]`."""
    blocking, loop, lock = source.blocking, _maxima_loop(source.dtype), threading.Lock()
    across = blocking.blocks_across
    maxima: np.ndarray = np.zeros((blocking.matrices * blocking.rows, across), np.int32)

    def run(piece: Piece) -> None:
        place = source.place(piece)
        blocks = slice(place.first_block, place.first_block + blocks_in(place, piece.columns))
        target = maxima[piece.row : piece.row + piece.rows, blocks]
        if piece.columns == blocking.columns:
            loop(source.values(piece), place, target)
            return
        own = np.empty(target.shape, np.int32)
        loop(source.values(piece), place, own)
        with lock:  # a block may lie across pieces
            np.maximum(target, own, out=target)

    for_each(run, source.pieces)
    maxima = maxima.reshape(blocking.matrices, blocking.rows, across)
    if blocking.block_rows > 1:
        return np.maximum.reduceat(maxima, range(0, blocking.rows, blocking.block_rows), axis=1)
    return maxima if blocking.rows else np.zeros((blocking.matrices, blocking.blocks_down, across), np.int32)


def _try_four(
    source: _Source, maxima: np.ndarray, matrices: tuple, scales: np.ndarray, factors: np.ndarray
) -> None:
    add_errors, take_better = _four_over_six_loops(source.blocking.format.element, source.dtype)
    sums = (np.zeros(maxima.shape, np.float32), np.zeros(maxima.shape, np.float32))

    def run(pieces_in_order: list[Piece]) -> None:
        for piece in pieces_in_order:
            add_errors(source.values(piece), source.place(piece), maxima, scales, factors, matrices, sums)

    # A block's errors are summed in order, so pieces that share a block go to one thread.
    runs: list[list[Piece]] = []
    for piece in source.pieces:
        if piece.column or piece.row % source.blocking.rows % source.blocking.block_rows:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    for_each(run, runs)
    take_better(maxima, matrices[1], sums, scales, factors)


def quantize(
    x: np.ndarray,
    blocking: Blocking,
    recipe: str,
    rounding: Rounding,
    amax: np.ndarray | None,
    parts: tuple[np.ndarray, np.ndarray, np.ndarray | None],
) -> None:
    """Fill `parts`: data, scales and global scale. `x` has its block axis last, and any strides."""
    format, source, (data, scales, global_scale) = blocking.format, _Source(x, blocking), parts
    maxima = _block_maxima(source)
    flat = (blocking.matrices, blocking.blocks_down * blocking.blocks_across)

    matrix_amax = np.zeros(blocking.matrices, np.float32)
    if amax is not None:
        matrix_amax[:] = np.abs(amax).reshape(-1)
    elif format.has_global_scale:
        _finite_maxima(maxima.reshape(flat), matrix_amax)
    working, published = np.empty_like(matrix_amax), np.empty_like(matrix_amax)
    chosen = np.empty(maxima.shape, np.int32 if format.scale is None else np.uint8)
    factors = np.empty(maxima.shape, np.float32)
    global_scales, block_scales = _scale_loops(format, recipe)
    global_scales(matrix_amax, working, published)
    block_scales(maxima.reshape(flat), working, chosen, factors)
    if recipe == FOUR_OVER_SIX:
        _try_four(source, maxima, (matrix_amax, working), chosen, factors)

    if blocking.scale_rows != blocking.blocks_down:
        chosen = chosen[:, np.arange(blocking.rows) // blocking.block_rows]
    scales[...] = chosen.view(scales.dtype).reshape(scales.shape)
    if global_scale is not None:
        global_scale[...] = published.reshape(global_scale.shape)

    loop = _encode_loop(format, recipe, rounding.mode, source.dtype)

    def encode(piece: Piece) -> None:
        packed = bytes_of(piece, data, format.element)
        codes = packed if format.element.bits == 8 else np.empty((piece.rows, piece.columns), np.uint8)
        loop(
            source.values(piece),
            source.place(piece),
            factors,
            random_bits(rounding, piece, blocking.columns),
            codes,
        )
        if codes is not packed:
            pack_piece(codes, packed, format.element)

    for_each(encode, source.pieces)
