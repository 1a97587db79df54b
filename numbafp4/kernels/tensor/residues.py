"""The epilogue of integer products: sums go out as they are, or as bytes reduced by each expert's modulus.

It has the parts of `epilogue`. N is even, and the moduli take the place of the bias.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbafp4.arithmetic.modular import reduce_word
from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx.memory import load_words, store_if_less, store_pair_if_less
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import ATOM_N
from numbafp4.kernels.tensor.scaling import Place, place_of
from numbafp4.kernels.tensor.variant import Variant

_load_two, _store_bytes = load_words("global", 2), store_if_less(2)


class Target(NamedTuple):
    address: Int
    pitch: Int
    tile_rows: Int
    rows: Int
    modulus: tuple[Int, Int]  # and 2**32 over it
    place: Place


@functools.cache
def aim(variant: Variant) -> Callable[..., Target]:
    size = variant.out_dtype.itemsize

    @inline
    def target_of(problem: Any, work: Any, rows: Int, strip: Int, thread: Int) -> Target:
        output, token = problem.output, 2 * (thread & 3)
        column = i32((work.strip + strip) * ATOM_N + (thread >> 2) * 2)
        return Target(
            output.address + ((work.row + token) * output.n + column) * size,
            output.n * size,
            rows,
            i32(rows - token) if column < output.n else i32(0),
            _load_two(output.bias + 8 * work.expert) if size == 1 else (i32(0), i32(0)),
            place_of(problem.factors, 0, 0, 0),
        )

    return target_of


@functools.cache
def finisher(variant: Variant, tokens: int) -> Callable[[Any, Any, Int], Target]:
    return inline(lambda problem, target, thread: target)


@functools.cache
def group_storer(variant: Variant) -> Callable[[Int, tuple, Any], None]:
    reduces = variant.out_dtype.itemsize == 1

    @inline
    def store_token(token: Int, first: Int, second: Int, target: Any) -> None:
        address = target.address + token * target.pitch
        if reduces:
            p, reciprocal = target.modulus
            pair = reduce_word(first, p, reciprocal) | reduce_word(second, p, reciprocal) << 8
            _store_bytes(address, pair, token, target.rows)
        else:
            store_pair_if_less(address, (first, second), token, target.rows)

    @inline
    def store_group(group: Int, sums: Any, target: Any) -> None:
        if 8 * (group & -4) < target.tile_rows:
            store_token(8 * group, sums[0], sums[2], target)
            store_token(8 * group + 1, sums[1], sums[3], target)

    return store_group
