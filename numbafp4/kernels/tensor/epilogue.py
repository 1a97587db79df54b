"""From a thread's sums to the output. It holds two neighbouring channels, for two of every eight tokens."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.activations import GPT_OSS, SWIGLU, activation
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32, from_bfloat16, from_float16
from numbafp4.arithmetic.primitives import Float, Int, bits_of, float_of, i32, minimum, select
from numbafp4.device.ptx.memory import load_integer, store_if_less
from numbafp4.device.ptx.packed import pack_bf16x2, pack_f16x2
from numbafp4.device.ptx.warp import from_lane, from_partner_lane
from numbafp4.device.ptx.words import sigmoid
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import ATOM_N
from numbafp4.kernels.tensor.lines import seating
from numbafp4.kernels.tensor.scaling import NO_FACTORS, Place, channel_factors, place_of, token_factor
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.unroll import collect

# The kernel reads a bias in any of these, told apart by position.
BIAS_DTYPES = (FLOAT32, BFLOAT16, FLOAT16)
OUT_DTYPES = BIAS_DTYPES

_load_word, _load_half = load_integer(np.dtype(np.int32)), load_integer(np.dtype(np.uint16))
_gpt_oss, _swiglu = activation(GPT_OSS, sigmoid), activation(SWIGLU, sigmoid)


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
    bias_bits: tuple[Int, Int]  # converting them before the main loop would wait for their loads
    factors: tuple[Float, Float]
    place: Place
    is_up: Int


class Finish(NamedTuple):
    target: Target
    biases: tuple[Float, Float]
    token_factors: tuple  # of the lane's own in every 32
    first_token: Int


@inline
def _bias_bits(output: Any, expert: Int, channel: Int) -> Int:
    if output.bias == 0:
        return i32(0)
    index = expert * output.bias_pitch + minimum(channel, output.n - 1)
    if output.bias_dtype == 0:
        return i32(_load_word(output.bias + 4 * index))
    return i32(_load_half(output.bias + 2 * index))


@inline
def _bias(output: Any, bits: Int) -> Float:
    if output.bias_dtype == 0:
        return float_of(bits)
    return from_bfloat16(bits) if output.bias_dtype == 1 else from_float16(bits)


@functools.cache
def aim(variant: Variant) -> Callable[..., Target]:
    """`target = target_of(problem, work, rows, strip, thread)`. A strip past the last stores nothing."""
    joins_halves, seat_of, itemsize = variant.joins_halves, seating(variant), variant.out_dtype.itemsize
    # The bytes of output for a channel: an activation makes one item of two.
    size = itemsize // 2 if variant.activation else itemsize
    column_bytes, width = (itemsize, ATOM_N // 2) if joins_halves else (size, ATOM_N)
    applies_factors = variant.codes.has_fp32_scales and not variant.factors_vary

    @inline
    def target_of(problem: Any, work: Any, rows: Int, strip: Int, thread: Int) -> Target:
        output, (is_up, reader) = problem.output, seat_of(thread)
        columns, token = output.n >> joins_halves, 2 * (thread & 3) + is_up
        column = i32((work.strip + strip) * width + (reader >> 2) * 2)
        channel = i32(minimum(column, columns - 1 & -2) + is_up * columns)
        place = place_of(problem.factors, work.expert, channel, work.row + 2 * (thread & 3))
        return Target(
            output.address + (work.row + token) * output.n * size + column * column_bytes,
            output.n * size,
            rows,
            i32(rows - token) if column < columns else i32(0),
            i32(rows - token) if column + 1 < columns else i32(0),
            (_bias_bits(output, work.expert, channel), _bias_bits(output, work.expert, channel + 1)),
            channel_factors(place, 0) if applies_factors else NO_FACTORS,
            place,
            is_up,
        )

    return target_of


@functools.cache
def finisher(variant: Variant, tokens: int) -> Callable[[Any, Any, Int], Finish]:
    """`finish = finish_of(problem, target, thread)`, after the main loop.

    The warp loads all its tokens' factors at once, since loads between stores would each wait for L2.
    """
    has_token_factors = variant.has_token_factors and not variant.factors_vary
    ones = NO_FACTORS[:1] * -(-tokens // 32)
    load = collect(inline(lambda i, c: (token_factor(c[0], 0, 32 * i + c[1]),)), len(ones))

    @inline
    def finish_of(problem: Any, target: Any, thread: Int) -> Finish:
        biases = _bias(problem.output, target.bias_bits[0]), _bias(problem.output, target.bias_bits[1])
        own = i32(2 * (thread & 3))
        factors = load((target.place, (thread & 31) - own)) if has_token_factors else ones
        return Finish(target, biases, factors, own)

    return finish_of


@functools.cache
def group_storer(variant: Variant) -> Callable[[Int, tuple, Any], None]:
    """`store(group, sums, finish)`, for the four sums of a group of eight tokens."""
    dtype, paired, joins_halves = variant.out_dtype, variant.paired, variant.joins_halves
    size, is_float32, joins_neighbours = dtype.itemsize, dtype == FLOAT32, variant.activation == GPT_OSS
    applies_token_factors = variant.has_token_factors and not variant.factors_vary
    pack = pack_f16x2 if dtype == FLOAT16 else pack_bf16x2
    store_one, store_word = store_if_less(size), store_if_less(4)

    @inline
    def finished(token: Int, first: Float, second: Float, finish: Any) -> tuple[Float, Float]:
        if applies_token_factors:
            held = bits_of(finish.token_factors[token // 32])
            factor = float_of(from_lane(held, token % 32 + finish.first_token))
            first, second = first * factor, second * factor
        factors, biases = finish.target.factors, finish.biases
        return first * factors[0] + biases[0], second * factors[1] + biases[1]

    @inline
    def store_token(token: Int, pair: tuple[Float, Float], target: Any) -> None:
        address, (first, second) = target.address + token * target.pitch, pair
        if joins_neighbours:
            value = _gpt_oss(first, second)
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
    def store_group(group: Int, sums: Any, finish: Any) -> None:
        target = finish.target
        if 8 * (group & -4) < target.tile_rows:  # the same in every lane, and for four groups
            even = finished(8 * group, sums[0], sums[2], finish)
            odd = finished(8 * group + 1, sums[1], sums[3], finish)
            if joins_halves:
                pair = _joined(even[0], odd[0], target.is_up), _joined(even[1], odd[1], target.is_up)
                store_token(8 * group, pair, target)
            else:
                store_token(8 * group, even, target)
                store_token(8 * group + 1, odd, target)

    return store_group


@inline
def _joined(even: Float, odd: Float, is_up: Int) -> Float:
    """SwiGLU of a channel's two tokens: the gate's lane takes the even one, and its partner the odd."""
    other = float_of(from_partner_lane(bits_of(select(is_up != 0, even, odd)), 16))
    return _swiglu(select(is_up != 0, other, even), select(is_up != 0, odd, other))
