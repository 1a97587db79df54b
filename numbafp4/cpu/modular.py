"""Modular products on the CPU: digits as floats, BLAS, and one reduction for as many terms as stay exact."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from numbafp4.arithmetic.digits import Alphabet, Join, Joiner, balanced, crt_weight, joiner_for
from numbafp4.arithmetic.floats import FLOAT32, FLOAT64
from numbafp4.arithmetic.modular import (
    MOST_DOT_TERMS,
    PackedModulus,
    add,
    dot,
    pack_modulus,
    residue,
    scale_and_add,
    unpack_modulus,
)
from numbafp4.arithmetic.primitives import i64
from numbafp4.cpu.loops import compiled, specialised
from numbafp4.runtime.threads import for_each
from numbafp4.schemes import ALPHABETS, Scheme, Shape, block_for, scheme_for, spans

# Three cover 64 bits, and leave a float64 room for 682 of K.
_WIDE_DIGITS = balanced(22)
_BLOCK_ITEMS, _TASK_ITEMS = 1 << 23, 1 << 16
# With no more rows or columns than this, splitting would take longer than multiplying.
_THIN = 4
# Float32 is twice as fast, which is worth a reduction for every so many terms.
_LEAST_FLOAT32_K = 512


@specialised
def _split(alphabet: Alphabet, values: Any, planes: Any, first_row: int, packed: PackedModulus) -> None:
    modulus, (shifts, _, digits, columns) = unpack_modulus(packed), planes.shape
    for row in range(len(values)):
        for column in range(columns):
            r = residue(values[row, column], modulus)
            for shift in range(shifts):
                r = scale_and_add(r, alphabet.base, 0, modulus) if shift else r
                rest = alphabet.first_rest(r, modulus)
                for index in range(digits):
                    planes[shift, first_row + row, index, column], rest = alphabet.next_digit(rest, index)


@specialised
def _add_joined(joiner: Joiner, sums: Any, totals: Any, packed: PackedModulus) -> None:
    modulus, (rows, count, columns) = unpack_modulus(packed), sums.shape
    weights = np.zeros(count + 1, np.uint64)
    for index in range(count + 1 if joiner.needs_weights else 0):
        weights[index] = crt_weight(index, count, modulus)
    for row in range(rows):
        for column in range(columns):
            state, join = joiner.start, Join(count, weights, modulus)
            for index in range(count - 1, -1, -1):
                state = joiner.absorb(state, i64(sums[row, index, column]), index, join)
            totals[row, column] = add(totals[row, column], joiner.finish(state, join), modulus)


@compiled
def _add_dots(rows: Any, columns: Any, totals: Any, packed: PackedModulus) -> None:
    modulus, k, a, b = unpack_modulus(packed), rows.shape[1], rows.reshape(-1), columns.reshape(-1)
    for i in range(len(rows)):
        for j in range(len(columns)):
            totals[i, j] = add(totals[i, j], dot((a, i * k, 1), (b, j * k, 1), k, modulus), modulus)


def _words(values: np.ndarray) -> np.ndarray:
    return np.array(values, np.int64 if values.dtype.kind == "i" else np.uint64, order="C")


def split(values: np.ndarray, scheme: Scheme, shifts: int, dtype: np.dtype) -> np.ndarray:
    """Return the digits of each multiple of the values, as `[shifts, rows, digits, columns]`."""
    (rows, columns), modulus = values.shape, pack_modulus(scheme.modulus)
    planes = np.empty((shifts, rows, scheme.digits, columns), dtype)
    tasks = spans(rows, _TASK_ITEMS // max(columns, 1) + 1)
    for_each(lambda part: _split(scheme.alphabet, _words(values[part]), planes, part.start, modulus), tasks)
    return planes


def add_joined(sums: np.ndarray, scheme: Scheme, totals: np.ndarray) -> None:
    """`sums` is `[rows, planes, columns]` and `totals` is `[rows, columns]`; both are contiguous."""
    joiner, modulus = joiner_for(scheme.alphabet, is_narrow=False), pack_modulus(scheme.modulus)
    tasks = spans(len(sums), _TASK_ITEMS // max(sums.shape[-1], 1) + 1)
    for_each(lambda part: _add_joined(joiner, sums[part], totals[part], modulus), tasks)


def multiply(products: Iterable[tuple[Any, Any, Any]], shape: Shape, modulus: int, method: str) -> None:
    """Each of `products` is `a`, `b` and a contiguous `out`, with no size 0."""
    is_plain = method == "simt" or (method == "auto" and min(shape.m, shape.n) <= _THIN)
    for a, b, out in products:
        if is_plain:
            _multiply_plainly(a, b, out, shape, modulus)
        else:
            _multiply_digits(
                a, b, out, shape, scheme_for(modulus, ALPHABETS.get(method, _WIDE_DIGITS), shape.k)
            )


def _multiply_digits(a: np.ndarray, b: np.ndarray, out: np.ndarray, shape: Shape, scheme: Scheme) -> None:
    fits_float32 = scheme.most_k(FLOAT32) >= min(shape.k, _LEAST_FLOAT32_K)
    dtype = FLOAT32 if fits_float32 else FLOAT64
    block = block_for(scheme, shape, dtype, _BLOCK_ITEMS)
    for columns in spans(shape.n, block.n):
        for terms in spans(shape.k, block.k):
            right = split(b[terms, columns], scheme, scheme.shifts, dtype)
            for rows in spans(shape.m, block.m):
                left, part = split(a[rows, terms], scheme, 1, dtype)[0], out[rows, columns]
                sums = np.empty((len(left), *right.shape[2:]), dtype)
                if scheme.is_crt:
                    np.matmul(left.swapaxes(0, 1), right[0].swapaxes(0, 1), out=sums.swapaxes(0, 1))
                else:
                    left = left.reshape(len(left), -1)
                    np.matmul(left, right.reshape(left.shape[1], -1), out=sums.reshape(len(left), -1))
                totals = part.astype(np.uint64) if terms.start else np.zeros(part.shape, np.uint64)
                add_joined(sums, scheme, totals)
                part[...] = totals


def _multiply_plainly(a: np.ndarray, b: np.ndarray, out: np.ndarray, shape: Shape, modulus: int) -> None:
    depth = min(shape.k, _TASK_ITEMS, MOST_DOT_TERMS)
    side = min(max(_TASK_ITEMS // depth, 16), 256)

    def run(tile: tuple[slice, slice]) -> None:
        totals, (rows, columns) = np.zeros(out[tile].shape, np.uint64), tile
        for terms in spans(shape.k, depth):
            _add_dots(_words(a[rows, terms]), _words(b[terms, columns].T), totals, pack_modulus(modulus))
        out[tile] = totals

    for_each(run, [(rows, columns) for rows in spans(shape.m, side) for columns in spans(shape.n, side)])
