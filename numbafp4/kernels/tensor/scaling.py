"""Float32 factors of channels, in the weights' buffer, and of tokens. Either may change along K."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.primitives import Float, Int, float_of, i32
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import ATOM_K, ATOM_N, FP32_SCALE_SPAN, HEADER_BYTES
from numbafp4.kernels.tensor.variant import Variant

_load_one, _load_two = load_words("global", 1), load_words("global", 2)
NO_FACTORS = (np.float32(1), np.float32(1))


class Factors(NamedTuple):
    weights: Int
    strip_bytes: Int  # of a strip's slabs, over all experts
    strips: Int
    w_spans: Int  # 0 if the weights have no factors
    x: Int
    x_step: Int  # items from one span's factors to the next's; 0 if there is one span


class Place(NamedTuple):
    """Where a thread's factors start, and the items from one span's to the next's."""

    w: Int
    w_step: Int
    x: Int
    x_step: Int


@inline
def place_of(factors: Any, expert: Int, channel: Int, row: Int) -> Place:
    channels = factors.strips * ATOM_N
    start = factors.weights + HEADER_BYTES + factors.strips * factors.strip_bytes
    w = start + 4 * (expert * factors.w_spans * channels + channel) if factors.w_spans else 0
    return Place(w, i32(channels * (factors.w_spans > 1)), factors.x + 4 * row, factors.x_step)


@inline
def channel_factors(place: Any, span: Int) -> tuple[Float, Float]:
    if place.w == 0:
        return NO_FACTORS
    first, second = _load_two(place.w + 4 * span * place.w_step)
    return float_of(first), float_of(second)


@inline
def token_factor(place: Any, span: Int, token: Int) -> Float:
    return float_of(_load_one(place.x + 4 * (span * place.x_step + token))[0])


@functools.cache
def span_finder(variant: Variant) -> Callable[[Int], Int]:
    """`span = span_of(line)`."""
    shift = (FP32_SCALE_SPAN // (ATOM_K * variant.slabs_per_line)).bit_length() - 1
    return inline(lambda line: i32(line >> shift))


@inline
def promote(totals: tuple, sums: tuple, channels: tuple, tokens: tuple) -> tuple:
    """Add a line's sums for eight tokens, under the factors of the thread's two channels and two tokens.

    If any factors vary along K then all are applied here, and otherwise all in the epilogue.
    """
    (a, b, c, d), (first, second), (even, odd) = sums, channels, tokens
    return (
        totals[0] + a * even * first,
        totals[1] + b * odd * first,
        totals[2] + c * even * second,
        totals[3] + d * odd * second,
    )
