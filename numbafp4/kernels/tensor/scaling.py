"""Float32 factors of channels, in the weights' buffer, and of tokens. Either may change along K."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.primitives import Float, Int, float_of, i32
from numbafp4.compat import inline
from numbafp4.kernels.slabs import HEADER_BYTES, SLAB_K, STRIP
from numbafp4.kernels.tensor.variant import FACTOR_SPAN, Variant
from numbafp4.ptx.memory import load_words

_load_one, _load_two = load_words("global", 1), load_words("global", 2)
_ONE = np.float32(1)


class Factors(NamedTuple):
    weights: Int
    strip_bytes: Int  # of a strip's slabs, over all experts
    strips: Int
    w_spans: Int  # 0 if the weights have no factors
    x: Int
    x_step: Int  # items from one span's factors to the next's; 0 if there is one span


class Place(NamedTuple):
    """Where a thread's factors start, and the bytes from one span's to the next's."""

    w: Int
    w_step: Int
    x: Int
    x_step: Int


@inline
def place_of(factors: Any, expert: Int, channel: Int, row: Int) -> Place:
    channels = factors.strips * STRIP
    start = factors.weights + HEADER_BYTES + factors.strips * factors.strip_bytes
    w = start + 4 * (expert * factors.w_spans * channels + channel) if factors.w_spans else 0
    return Place(w, 4 * channels if factors.w_spans > 1 else 0, factors.x + 4 * row, 4 * factors.x_step)


@inline
def channel_factors(place: Any, span: Int) -> tuple[Float, Float]:
    if place.w == 0:
        return _ONE, _ONE
    first, second = _load_two(place.w + span * place.w_step)
    return float_of(first), float_of(second)


@inline
def token_factor(place: Any, span: Int, token: Int) -> Float:
    return float_of(_load_one(place.x + span * place.x_step + 4 * token)[0])


@functools.cache
def promoter(variant: Variant) -> tuple[Callable[[Any, Int], Any], Callable[..., tuple]]:
    """`ready = fetch(place, line)` before a line's multiplies, then `promote(group, totals, sums, ready)`.

    If any factors vary along K then all are applied here, and otherwise all in the epilogue.
    """
    varies, has_token_factors = variant.factors_vary, variant.has_token_factors
    shift = (FACTOR_SPAN // (SLAB_K * variant.slabs_per_line)).bit_length() - 1

    @inline
    def fetch(place: Any, line: Int) -> Any:
        span = i32(line >> shift)
        return place, span, channel_factors(place, span) if varies else (_ONE, _ONE)

    @inline
    def promote(group: Int, totals: tuple, sums: tuple, ready: Any) -> tuple:
        place, span, (first, second) = ready
        a, b, c, d = sums
        if varies and has_token_factors:
            even, odd = token_factor(place, span, 8 * group), token_factor(place, span, 8 * group + 1)
            a, b, c, d = a * even, b * odd, c * even, d * odd
        return totals[0] + a * first, totals[1] + b * first, totals[2] + c * second, totals[3] + d * second

    return fetch, promote
