"""From a thread's sums to the output. It holds two neighbouring channels, for two of every eight tokens."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.activations import GPT_OSS, activation
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32, from_bfloat16, from_float16
from numbafp4.arithmetic.primitives import Float, Int, bits_of, float_of, i32, minimum
from numbafp4.compat import inline
from numbafp4.kernels.slabs import STRIP
from numbafp4.kernels.tensor.scaling import Place, channel_factors, place_of, token_factor
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.ptx.memory import load_integer, store_if_less
from numbafp4.ptx.packed import pack_bf16x2, pack_f16x2
from numbafp4.ptx.words import sigmoid

# The kernel reads a bias in any of these, told apart by position.
BIAS_DTYPES = (FLOAT32, BFLOAT16, FLOAT16)
OUT_DTYPES = BIAS_DTYPES

_load_word, _load_half = load_integer(np.dtype(np.int32)), load_integer(np.dtype(np.uint16))
_activate = activation(GPT_OSS, sigmoid)
_ONES = (np.float32(1), np.float32(1))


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
    biases: tuple[Float, Float]
    factors: tuple[Float, Float]
    place: Place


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
def aim(variant: Variant) -> Callable[..., Target]:
    """`target = target_of(problem, work, rows, strip, thread)`. A strip past the last stores nothing."""
    # The bytes of output for a channel: an activation makes one item of two.
    size = variant.out_dtype.itemsize // (1 + variant.gated)
    applies_factors = variant.codes.has_factors and not variant.factors_vary

    @inline
    def target_of(problem: Any, work: Any, rows: Int, strip: Int, thread: Int) -> Target:
        output, token, within = problem.output, 2 * (thread & 3), (thread >> 2) * 2
        channel = i32((work.strip + strip) * STRIP + within)
        existing = minimum(work.strip + strip, problem.strips - 1) * STRIP + within
        place = place_of(problem.factors, work.expert, existing, work.row + token)
        return Target(
            output.address + ((work.row + token) * output.n + channel) * size,
            output.n * size,
            rows,
            i32(rows - token) if channel < output.n else i32(0),
            i32(rows - token) if channel + 1 < output.n else i32(0),
            (_bias(output, work.expert, channel), _bias(output, work.expert, channel + 1)),
            channel_factors(place, 0) if applies_factors else _ONES,
            place,
        )

    return target_of


@functools.cache
def group_storer(variant: Variant) -> Callable[[Int, tuple, Any], None]:
    """`store(group, sums, target)`, for the four sums of a group of eight tokens."""
    dtype, paired, gated = variant.out_dtype, variant.paired, variant.gated
    size, is_float32 = dtype.itemsize, dtype == FLOAT32
    applies_token_factors = variant.has_token_factors and not variant.factors_vary
    pack = pack_f16x2 if dtype == FLOAT16 else pack_bf16x2
    store_one, store_word = store_if_less(size), store_if_less(4)

    @inline
    def store_token(token: Int, first: Float, second: Float, target: Any) -> None:
        address = target.address + token * target.pitch
        if applies_token_factors:
            factor = token_factor(target.place, 0, token)
            first, second = first * factor, second * factor
        first, second = (
            first * target.factors[0] + target.biases[0],
            second * target.factors[1] + target.biases[1],
        )
        if gated:
            value = _activate(first, second)
            store_one(address, bits_of(value) if is_float32 else pack(value, value), token, target.first_rows)
        elif is_float32:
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
