"""Loading and storing runs and patches of values, and runs of codes, in the widest accesses."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import Int, bits_of, float_of, i32, minimum
from numbafp4.device.ptx.memory import load_integer, load_words, store_words
from numbafp4.device.ptx.packed import pack_bf16x2, pack_f16x2, unpack_f16x2
from numbafp4.device.specialise import inline
from numbafp4.kernels.quant.vectorized.tiles import PATCH_ROWS, RUN, is_inside
from numbafp4.unroll import collect, for_each_group, map_groups

# `widen(_, (word,), _)` gives a word's values, and `narrow(_, values, _)` the word.
_WIDEN = {
    BFLOAT16: inline(lambda i, word, _: (float_of(word[0] << 16), float_of(word[0] & -0x10000))),
    FLOAT16: inline(lambda i, word, _: unpack_f16x2(word[0])),
    FLOAT32: inline(lambda i, word, _: (float_of(word[0]),)),
}
_NARROW = {
    BFLOAT16: inline(lambda i, values, _: (pack_bf16x2(values[0], values[1]),)),
    FLOAT16: inline(lambda i, values, _: (pack_f16x2(values[0], values[1]),)),
    FLOAT32: inline(lambda i, values, _: (bits_of(values[0]),)),
}


@functools.cache
def _word_loader(count: int) -> Callable[[Int], tuple]:
    vector = math.gcd(count, 4)
    load = load_words("global", vector, ahead=True)
    return collect(inline(lambda i, address: load(address + 4 * vector * i)), count // vector)


@functools.cache
def _word_storer(count: int) -> Callable[[tuple, Int], None]:
    vector = math.gcd(count, 4)
    store = store_words("global", vector)
    store_vector = inline(lambda i, words, address: store(address + 4 * vector * i, words))
    return for_each_group(store_vector, vector, count // vector)


@functools.cache
def run_loader(dtype: np.dtype, length: int) -> Callable[[Int], tuple]:
    """`load(address)`: `length` neighbouring values as float32."""
    words = length * dtype.itemsize // 4
    load, widen = _word_loader(words), map_groups(_WIDEN[dtype], 1, words)
    return inline(lambda address: widen(load(address), 0))


@functools.cache
def run_storer(dtype: np.dtype, length: int) -> Callable[[tuple, Int], None]:
    """`store(values, address)`."""
    words = length * dtype.itemsize // 4
    store, narrow = _word_storer(words), map_groups(_NARROW[dtype], length // words, words)
    return inline(lambda values, address: store(narrow(values, 0), address))


@functools.cache
def patch_loader(dtype: np.dtype, transposed: bool) -> Callable[[Int, Int, Any], tuple]:
    """`load(matrix_address, pitch, patch)`: four runs of 16.

    Past an edge it repeats the last row or run, which changes the maximum of no block that exists.
    """
    size, load = dtype.itemsize, run_loader(dtype, PATCH_ROWS if transposed else RUN)
    load_columns = collect(inline(lambda i, place: load(place[0] + i * place[1])), RUN)

    @inline
    def load_row(i: Int, place: Any) -> tuple:
        address, pitch, patch = place
        return (load(address + minimum(patch.row + i, patch.rows - 1) * pitch),)

    load_rows = collect(load_row, PATCH_ROWS)

    @inline
    def by_rows(address: Int, pitch: Int, patch: Any) -> tuple:
        return load_rows((address + minimum(patch.column, patch.columns - RUN) * size, pitch, patch))

    @inline
    def by_columns(address: Int, pitch: Int, patch: Any) -> tuple:
        row, column = minimum(patch.row, patch.rows - PATCH_ROWS), minimum(patch.column, patch.columns - RUN)
        values = load_columns((address + column * pitch + row * size, pitch))
        return values[0::4], values[1::4], values[2::4], values[3::4]

    return by_columns if transposed else by_rows


@functools.cache
def patch_storer(dtype: np.dtype, run: int, transposed: bool) -> Callable[[tuple, Int, Int, Any], None]:
    """`store(runs, matrix_address, pitch, patch)`, for a patch that starts inside its matrix."""
    size, store = dtype.itemsize, run_storer(dtype, PATCH_ROWS if transposed else run)

    @inline
    def store_row(i: Int, values: tuple, place: Any) -> None:
        address, pitch, patch = place
        if is_inside(patch, i):
            store(values[0], address + (patch.row + i) * pitch + patch.column * size)

    @inline
    def store_column(i: Int, _: tuple, place: Any) -> None:
        address, pitch, patch, (a, b, c, d) = place
        store((a[i], b[i], c[i], d[i]), address + (patch.column + i) * pitch + patch.row * size)

    store_rows, store_columns = for_each_group(store_row, 1, PATCH_ROWS), for_each_group(store_column, 1, run)
    if transposed:
        return inline(
            lambda runs, address, pitch, patch: store_columns(runs[0], (address, pitch, patch, runs))
        )
    return inline(lambda runs, address, pitch, patch: store_rows(runs, (address, pitch, patch)))


@functools.cache
def quad_loader(bits: int, run: int) -> Callable[[Int], tuple]:
    """`load(address)`: a run of codes `bits` apart, as a word for each four. Higher bits are arbitrary."""
    size = run * bits // 8
    unit = math.gcd(size, 4)
    units, unit_bits, unit_mask = size // unit, 8 * unit, (1 << 8 * unit) - 1
    load_unit = load_integer(np.dtype(f"u{unit}"))
    load_small_units = collect(inline(lambda i, address: (load_unit(address + unit * i),)), units)
    load = _word_loader(units) if unit == 4 else load_small_units

    @inline
    def quad(i: Int, loaded: tuple) -> tuple[Int]:
        first, shift = divmod(4 * bits * i, unit_bits)
        joined = (loaded[first] & unit_mask) >> shift
        if unit_bits - shift < 4 * bits:
            joined |= loaded[min(first + 1, units - 1)] << unit_bits - shift
        if 2 * unit_bits - shift < 4 * bits:
            joined |= loaded[min(first + 2, units - 1)] << 2 * unit_bits - shift
        return (i32(joined),)

    quads = collect(quad, run // 4)
    return inline(lambda address: quads(load(address)))


@functools.cache
def quad_storer(bits: int) -> Callable[[tuple, Int], None]:
    """`store(quads, address)`: a run of 16 codes, from four words with no other bits set."""
    join = {
        4: inline(lambda a, b, c, d: (i32(a + (b << 16)), i32(c + (d << 16)))),
        6: inline(lambda a, b, c, d: (i32(a | b << 24), i32(b >> 8 | c << 16), i32(c >> 16 | d << 8))),
        8: inline(lambda a, b, c, d: (a, b, c, d)),
    }[bits]
    store = _word_storer(bits // 2)
    return inline(lambda quads, address: store(join(quads[0], quads[1], quads[2], quads[3]), address))
