"""Modular products on the CPU: digits as floats, BLAS, and one reduction for as many terms as stay exact."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from numbafp4.arithmetic.digits import Alphabet, balanced, crt_weight, joiner, splitter
from numbafp4.arithmetic.floats import FLOAT32, FLOAT64
from numbafp4.arithmetic.modular import (
    MOST_DOT_TERMS,
    add,
    described,
    dot,
    modulus_of,
    residue,
    scale_and_add,
)
from numbafp4.arithmetic.primitives import i64
from numbafp4.cpu.loops import compiled
from numbafp4.runtime.threads import for_each
from numbafp4.schemes import ALPHABETS, Scheme, Shape, block_for, scheme_for, spans

# Three cover 64 bits, and leave a float64 room for 682 of K.
_WIDE_DIGITS = balanced(22)
_BLOCK_ITEMS, _TASK_ITEMS = 1 << 23, 1 << 16
# With no more rows or columns than this, splitting would take longer than multiplying.
_THIN = 4
# Float32 is twice as fast, which is worth a reduction for every so many terms.
_LEAST_FLOAT32_K = 512


@functools.cache
def _split_loop(alphabet: Alphabet) -> Any:
    (start, next_digit), base = splitter(alphabet), alphabet.base

    def split(values: Any, planes: Any, first_row: int, description: Any) -> None:
        modulus, (shifts, _, digits, columns) = modulus_of(*description), planes.shape
        for row in range(len(values)):
            for column in range(columns):
                r = residue(values[row, column], modulus)
                for shift in range(shifts):
                    r = scale_and_add(r, base, 0, modulus) if shift else r
                    rest = start(r, modulus)
                    for index in range(digits):
                        planes[shift, first_row + row, index, column], rest = next_digit(rest, index)

    return compiled(split, alphabet)


@functools.cache
def _join_loop(alphabet: Alphabet) -> Any:
    (start, absorb, finish), has_weights = joiner(alphabet, False), not alphabet.base

    def add_joined(sums: Any, totals: Any, description: Any) -> None:
        modulus, (rows, count, columns) = modulus_of(*description), sums.shape
        weights = np.zeros(count + 1, np.uint64)
        for index in range(count + 1 if has_weights else 0):
            weights[index] = crt_weight(index, count, modulus)
        for row in range(rows):
            for column in range(columns):
                state, join = start, (count, weights, modulus)
                for index in range(count - 1, -1, -1):
                    state = absorb(state, i64(sums[row, index, column]), index, join)
                totals[row, column] = add(totals[row, column], finish(state, join), modulus)

    return compiled(add_joined, alphabet)


@compiled
def _add_dots(rows: Any, columns: Any, totals: Any, description: Any) -> None:
    modulus, k, a, b = modulus_of(*description), rows.shape[1], rows.reshape(-1), columns.reshape(-1)
    for i in range(len(rows)):
        for j in range(len(columns)):
            totals[i, j] = add(totals[i, j], dot((a, i * k, 1), (b, j * k, 1), k, modulus), modulus)


def _words(values: np.ndarray) -> np.ndarray:
    return np.array(values, np.int64 if values.dtype.kind == "i" else np.uint64, order="C")


def split(values: np.ndarray, scheme: Scheme, shifts: int, dtype: np.dtype) -> np.ndarray:
    """`[shifts, rows, digits, columns]`."""
    (rows, columns), loop, modulus = values.shape, _split_loop(scheme.alphabet), described(scheme.modulus)
    planes = np.empty((shifts, rows, scheme.digits, columns), dtype)
    tasks = spans(rows, _TASK_ITEMS // max(columns, 1) + 1)
    for_each(lambda part: loop(_words(values[part]), planes, part.start, modulus), tasks)
    return planes


def add_joined(sums: np.ndarray, scheme: Scheme, totals: np.ndarray) -> None:
    """`sums` is `[rows, planes, columns]` and `totals` is `[rows, columns]`; both are contiguous."""
    loop, modulus = _join_loop(scheme.alphabet), described(scheme.modulus)
    tasks = spans(len(sums), _TASK_ITEMS // max(sums.shape[-1], 1) + 1)
    for_each(lambda part: loop(sums[part], totals[part], modulus), tasks)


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

    def run(patch: tuple[slice, slice]) -> None:
        totals, (rows, columns) = np.zeros(out[patch].shape, np.uint64), patch
        for terms in spans(shape.k, depth):
            _add_dots(_words(a[rows, terms]), _words(b[terms, columns].T), totals, described(modulus))
        out[patch] = totals

    for_each(run, [(rows, columns) for rows in spans(shape.m, side) for columns in spans(shape.n, side)])
