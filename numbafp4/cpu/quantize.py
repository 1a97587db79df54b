"""Block quantisation on the CPU: find each block's largest magnitude, choose scales, then encode."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import RANDOM_BITS, encoder
from numbafp4.arithmetic.floats import FLOAT32, INFINITY, is_nan, magnitude_bits, reader
from numbafp4.arithmetic.primitives import maximum, select
from numbafp4.arithmetic.recipes import Recipe
from numbafp4.blocking import Blocking
from numbafp4.cpu.blocks import Place, RowWalker, blocks_in, columns_of, line_of, place_of, rotate
from numbafp4.cpu.elements import random_bits
from numbafp4.cpu.errors import Errors
from numbafp4.cpu.lanes import LANES, broadcast, lane_maximum, load, store
from numbafp4.cpu.loops import compiled, specialised
from numbafp4.cpu.packing import bytes_of, pack_piece
from numbafp4.cpu.pieces import Piece, loop_dtype, pieces, read_only
from numbafp4.device.specialise import device, unrolled
from numbafp4.operands import Packed
from numbafp4.rounding import Method
from numbafp4.runtime.threads import for_each


@dataclass(frozen=True)
class _Maxima:
    dtype: np.dtype

    @device
    def largest_of(self, values: Any, start: int, count: int) -> int:
        largest = broadcast(0)
        for done in range(0, count, LANES):
            x = reader(self.dtype)(load(values, start + done, count - done))
            largest = maximum(largest, magnitude_bits(x))
        return lane_maximum(largest)

    @specialised
    def find(self, values: Any, place: Any, maxima: Any) -> None:
        columns, flat = values.shape[1], maxima.reshape(-1)
        # Constant widths let the usual blocks unroll.
        if place.width == 16 and columns % 16 == 0:
            for block in range(len(flat)):
                flat[block] = self.largest_of(values, 16 * block, 16)
        elif place.width == 32 and columns % 32 == 0:
            for block in range(len(flat)):
                flat[block] = self.largest_of(values, 32 * block, 32)
        else:
            for row in range(maxima.shape[0]):
                for block in range(maxima.shape[1]):
                    start, end = columns_of(place, block, columns)
                    maxima[row, block] = self.largest_of(values, row * columns + start, end - start)


@compiled
def _finite_maxima(maxima: Any, amax: Any) -> None:
    count = maxima.shape[1] * maxima.shape[2]
    for matrix in range(len(amax)):
        largest = broadcast(0)
        for at in range(0, count, LANES):
            bits = load(maxima, matrix * count + at, count - at)
            largest = maximum(largest, select(bits < INFINITY, bits, 0))
        amax[matrix] = lane_maximum(largest)


@specialised
def _choose_scales(spec: tuple, maxima: Any, amax: Any, errors: Any, results: tuple) -> None:
    recipe, has_own_scales = spec
    (scales, factors, global_scales), count = results, maxima.shape[1] * maxima.shape[2]
    for index in range(len(amax)):
        matrix = recipe.matrix(amax[index])
        global_scales[index] = matrix.global_scale
        for block in range(0, count, LANES):
            at, left = index * count + block, count - block
            if has_own_scales:
                scale, factor = recipe.adopt(load(maxima, at, left), matrix, load(scales, at, left))
            else:
                sums = tuple(load(errors, i * maxima.size + at, left) for i in unrolled(recipe.candidates))
                scale, factor = recipe.choose(load(maxima, at, left), matrix, sums)
            store(scales, at, left, scale)
            store(factors, at, left, factor)


@dataclass(frozen=True)
class _Encoder(RowWalker):
    recipe: Recipe
    mode: str
    dtype: np.dtype

    @device
    def step(self, at: int, count: int, factor: Any, arrays: Any) -> None:
        values, random, codes = arrays
        bits, spread = load(random, at, count if RANDOM_BITS[self.mode] else 0), broadcast(factor)
        scaled = self.recipe.apply(reader(self.dtype)(load(values, at, count)), spread)
        code = encoder(self.recipe.format.element, self.mode)(scaled, bits)
        store(codes, at, count, select(is_nan(spread), 0, code))

    @specialised
    def encode(self, values: Any, place: Any, factors: Any, random: Any, codes: Any) -> None:
        for row in range(values.shape[0]):
            line = factors[line_of(place, row)][place.first_block :]
            self.walk(place, row, values.shape[1], line, (values, random, codes))


class _Source:
    """The input, a piece at a time, as the loops read it."""

    def __init__(self, x: np.ndarray, blocking: Blocking, narrows_rotation: bool) -> None:
        self.x, self.blocking = x, blocking
        self.dtype = FLOAT32 if blocking.hadamard and not narrows_rotation else loop_dtype(x.dtype)
        self.pieces = list(pieces(x.shape))

    def values(self, piece: Piece) -> np.ndarray:
        if not self.blocking.hadamard:
            return read_only(piece.of(self.x), self.dtype)
        with np.errstate(all="ignore"):
            rotated = piece.of(self.x).astype(np.float32, order="C")
        rotate(rotated.reshape(-1))
        return read_only(rotated, self.dtype)

    def place(self, piece: Piece) -> Place:
        return place_of(piece, self.blocking, self.blocking.block_rows)


def _block_maxima(source: _Source) -> np.ndarray:
    """Return the bits of each block's largest magnitude, as `[matrices, blocks down, blocks across]`."""
    blocking, loop, lock = source.blocking, _Maxima(source.dtype).find, threading.Lock()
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


def _errors(source: _Source, method: Method, maxima: np.ndarray, amax: np.ndarray) -> np.ndarray:
    """Return each block's error under each of the recipe's candidates."""
    recipe, importance = method.recipe_for(source.blocking.format), method.importance
    errors = np.zeros((recipe.candidates * (method.scales is None), *maxima.shape), np.float32)
    if not len(errors):
        return errors
    loop = Errors(recipe, source.dtype, importance is not None).add

    def run(pieces_in_order: list[Piece]) -> None:
        for piece in pieces_in_order:
            values = source.values(piece)
            weights = (
                values
                if importance is None
                else read_only(piece.of(np.broadcast_to(importance, source.x.shape)))
            )
            loop((values, weights), source.place(piece), maxima, amax, errors)

    # A block's errors are summed in order, so pieces that share a block go to one thread.
    runs: list[list[Piece]] = []
    for piece in source.pieces:
        if piece.column or piece.row % source.blocking.rows % source.blocking.block_rows:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    for_each(run, runs)
    return errors


def quantize(x: np.ndarray, method: Method, out: Packed) -> None:
    """`x` has its block axis last, and any strides."""
    (blocking, data, scales, global_scale), rounding = out, method.rounding
    format, source = blocking.format, _Source(x, blocking, method.narrows_rotation)
    rule, maxima = method.recipe_for(format), _block_maxima(source)
    amax_bits = np.zeros(blocking.matrices, np.int32)
    if method.amax is not None:
        amax_bits.view(np.float32)[:] = np.broadcast_to(method.amax, blocking.shape[:-2]).reshape(-1)
    elif format.has_global_scale:
        _finite_maxima(maxima, amax_bits)
    chosen = np.empty(maxima.shape, np.int32 if format.scale is None else np.uint8)
    factors, published = np.empty(maxima.shape, np.float32), np.empty(blocking.matrices, np.float32)
    if has_own_scales := method.scales is not None:
        own = scales.view(chosen.dtype).reshape(
            blocking.matrices, blocking.scale_rows, blocking.blocks_across
        )
        chosen[...] = own[:, :: blocking.block_rows // blocking.rows_per_scale] if own.size else 0
    errors = _errors(source, method, maxima, amax_bits)
    _choose_scales((rule, has_own_scales), maxima, amax_bits, errors, (chosen, factors, published))

    if blocking.scale_rows != blocking.blocks_down:
        chosen = chosen[:, np.arange(blocking.rows) // blocking.block_rows]
    scales[...] = chosen.view(scales.dtype).reshape(scales.shape)
    if global_scale is not None:
        global_scale[...] = published.reshape(global_scale.shape)

    loop = _Encoder(rule, rounding.mode, source.dtype).encode

    def encode(piece: Piece) -> None:
        packed = bytes_of(piece, data, format.element)
        codes = packed if format.element.bits == 8 else np.empty((piece.rows, piece.columns), np.uint8)
        random = random_bits(rounding, piece, blocking.columns)
        loop(source.values(piece), source.place(piece), factors, random, codes)
        if codes is not packed:
            pack_piece(codes, packed, format.element)

    for_each(encode, source.pieces)
