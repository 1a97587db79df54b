"""From a thread's sums to the output. It holds two neighbouring channels, for two of every eight tokens."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32, from_bfloat16, from_float16
from numbafp4.arithmetic.primitives import Float, Int, bits_of, float_of, i32, minimum
from numbafp4.compat import inline
from numbafp4.kernels.slabs import STRIP
from numbafp4.ptx.memory import load_integer, store_if_less
from numbafp4.ptx.packed import pack_bf16x2, pack_f16x2
from numbafp4.unroll import for_each_group

# The kernel reads a bias in any of these, told apart by position.
BIAS_DTYPES = (FLOAT32, BFLOAT16, FLOAT16)
OUT_DTYPES = BIAS_DTYPES

_load_word, _load_half = load_integer(np.dtype(np.int32)), load_integer(np.dtype(np.uint16))


class Output(NamedTuple):
    address: Int
    n: Int
    bias: Int
    bias_dtype: Int
    bias_pitch: Int


class Target(NamedTuple):
    """Where a thread's first token goes, and how many tokens from there on exist, for each channel."""

    address: Int
    pitch: Int
    tile_rows: Int
    first_rows: Int
    second_rows: Int
    first_bias: Float
    second_bias: Float


@inline
def _bias(output: Any, expert: Int, channel: Int) -> Float:
    if output.bias == 0:
        return np.float32(0)
    index = expert * output.bias_pitch + minimum(channel, output.n - 1)
    if output.bias_dtype == 0:
        return float_of(_load_word(output.bias + 4 * index))
    bits = _load_half(output.bias + 2 * index)
    return from_bfloat16(bits) if output.bias_dtype == 1 else from_float16(bits)


@functools.cache
def aim(dtype: np.dtype) -> Callable[..., Target]:
    """`target = aim(output, work, rows, role)`."""
    size = dtype.itemsize

    @inline
    def target_of(output: Any, work: Any, rows: Int, role: Any) -> Target:
        channel, token = (
            i32((work.strip + role.strip) * STRIP + (role.thread >> 2) * 2),
            2 * (role.thread & 3),
        )
        return Target(
            output.address + ((work.row + token) * output.n + channel) * size,
            output.n * size,
            rows,
            i32(rows - token) if channel < output.n else i32(0),
            i32(rows - token) if channel + 1 < output.n else i32(0),
            _bias(output, work.expert, channel),
            _bias(output, work.expert, channel + 1),
        )

    return target_of


@functools.cache
def _group_store(dtype: np.dtype, paired: bool) -> Callable[..., None]:
    size, is_float32 = dtype.itemsize, dtype == FLOAT32
    pack = pack_f16x2 if dtype == FLOAT16 else pack_bf16x2
    store_one, store_word = store_if_less(size), store_if_less(4)

    @inline
    def store_token(token: Int, first: Float, second: Float, target: Any) -> None:
        address = target.address + token * target.pitch
        first, second = first + target.first_bias, second + target.second_bias
        if is_float32:
            store_word(address, bits_of(first), token, target.first_rows)
            store_word(address + size, bits_of(second), token, target.second_rows)
        elif paired:
            store_word(address, pack(first, second), token, target.first_rows)
        else:
            store_one(address, pack(first, second), token, target.first_rows)
            store_one(address + size, pack(first, second) >> 16, token, target.second_rows)

    @inline
    def store_group(group: Int, sums: Any, target: Any) -> None:
        if 8 * (group & -4) < target.tile_rows:  # the same in every lane, and for four groups
            store_token(8 * group, sums[0], sums[2], target)
            store_token(8 * group + 1, sums[1], sums[3], target)

    return store_group


def store_sums(width: int, dtype: np.dtype, paired: bool) -> Callable[[tuple, Target], None]:
    """`store(sums, target)`. `paired` promises that two channels of 16 bits share an aligned word."""
    return for_each_group(_group_store(dtype, paired), 4, width // 8)
