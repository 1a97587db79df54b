"""The recipes that choose a block's scale, and the way back from codes and scales to values."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import decoder, encoder
from numbafp4.arithmetic.floats import INFINITY, LARGEST, MANTISSA, NAN, magnitude_bits, saturated
from numbafp4.arithmetic.primitives import (
    Bool,
    Float,
    Int,
    bits_of,
    divide,
    float_of,
    i32,
    maximum,
    minimum,
    multiply,
    select,
    subtract,
)
from numbafp4.device.specialise import inline
from numbafp4.formats import E4M3, E8M0, BlockFormat, ElementFormat

FOUR_OVER_SIX = "four-over-six"

_ONE = np.float32(1)
_FOUR_OVER_SIX_RANGE = np.float32(6 * 256)
_decode_e4m3 = decoder(E4M3)
_nearest_e4m3, _truncated_e4m3 = encoder(E4M3), encoder(E4M3, "toward_zero")


class Recipe(NamedTuple):
    """A rule for scales. A *factor* takes a block's values to the range of its codes.

    `matrix(amax)` gives the global value that the rule works with, and the one that is published.
    `block(amax_bits, working)` gives the scale, as a code or float32 bits, and the factor; both are NaN
    if the block holds NaN or infinity. `apply(x, factor)` gives the value to encode.
    """

    matrix: Callable[[Float], tuple[Float, Float]]
    block: Callable[[Int, Float], tuple[Int, Float]]
    apply: Callable[[Float, Float], Float]


@functools.cache
def recipe_for(format: BlockFormat, name: str) -> Recipe:
    if format.scale is None:
        rule, nan_scale = _float32_recipe(format.element), NAN
    elif format.scale == E8M0:
        rule, nan_scale = _mx_recipe(format.element, name), 0xFF
    else:
        rule, nan_scale = _nv_recipes(format.element)[name], 0x7F
    finite_block = rule.block

    @inline
    def block(amax_bits: Int, working: Float) -> tuple[Int, Float]:
        scale, factor = finite_block(amax_bits, working)
        finite = amax_bits < INFINITY
        return i32(select(finite, scale, nan_scale)), select(finite, factor, float_of(NAN))

    return rule._replace(block=block)


@inline
def is_nan(factor: Float) -> Bool:
    return magnitude_bits(factor) > INFINITY


@inline
def _divide_value(x: Float, divisor: Float) -> Float:
    """By a positive divisor. Zeros go round the division, since a GPU takes a slow path for them."""
    is_zero = magnitude_bits(x) == 0
    return select(is_zero, x, divide(select(is_zero, _ONE, x), divisor))


@inline
def _no_global(amax: Float) -> tuple[Float, Float]:
    return _ONE, _ONE


def _float32_recipe(element: ElementFormat) -> Recipe:
    largest = np.float32(element.max)

    @inline
    def block(amax_bits: Int, working: Float) -> tuple[Int, Float]:
        scale = _one_if_zero(divide(float_of(amax_bits), largest))
        return bits_of(scale), scale

    return Recipe(_no_global, block, _divide_value)


def _mx_recipe(element: ElementFormat, name: str) -> Recipe:
    emax = element.emax
    # Each recipe adds something to the largest magnitude's bits, and takes the exponent of the sum.
    top_mantissa_bits = element.mantissa_bits - (element.bits == element.mantissa_bits + 1)
    carry = {
        "floor": 0,
        "rceil": MANTISSA - (int(bits_of(element.max)) & MANTISSA),
        "even": 1 << 22 - top_mantissa_bits,
        "ceil": MANTISSA,
    }[name]

    @inline
    def block(amax_bits: Int, working: Float) -> tuple[Int, Float]:
        # With emax at least 2 a finite block's scale is at most 253, so the factor is a normal float.
        scale = maximum((i32(amax_bits + carry) >> 23) - emax, 0)
        return scale, float_of((254 - scale) << 23)

    return Recipe(_no_global, block, multiply)


@inline
def _one_if_zero(x: Float) -> Float:
    return select(bits_of(x) == 0, _ONE, x)


@inline
def _one_unless_finite(x: Float, witness: Float) -> Float:
    return select(magnitude_bits(witness) < INFINITY, x, _ONE)


@inline
def _at_least(x: Float, lowest: Float) -> Float:
    return float_of(maximum(bits_of(x), bits_of(lowest)))


@inline
def _at_most_largest(x: Float) -> Float:
    return float_of(minimum(bits_of(x), LARGEST))


@inline
def _te_factor(scale: Int, encode_global: Float) -> Float:
    return _at_most_largest(divide(_ONE, multiply(_decode_e4m3(scale), divide(_ONE, encode_global))))


@functools.cache
def _nv_recipes(element: ElementFormat) -> dict[str, Recipe]:
    """Each follows its library's order of operations, on which about one code in a thousand depends."""
    top, top_inverse = np.float32(element.max), np.float32(1 / element.max)
    full_range = np.float32(element.max * E4M3.max)
    smallest_subnormal, smallest_normal = np.float32(2.0**-9), np.float32(2.0**-6)
    one_eighth = int(_nearest_e4m3(np.float32(0.125), 0))

    @inline
    def te_matrix(amax: Float) -> tuple[Float, Float]:
        up = select(bits_of(amax) == 0, _ONE, _at_most_largest(divide(full_range, amax)))
        return up, divide(_ONE, up)

    @inline
    def te(amax_bits: Int, up: Float) -> tuple[Int, Float]:
        scale = _nearest_e4m3(multiply(float_of(amax_bits), multiply(up, top_inverse)), 0)
        return scale, _te_factor(scale, up)

    @inline
    def rceil(amax_bits: Int, up: Float) -> tuple[Int, Float]:
        exact = multiply(float_of(amax_bits), multiply(up, top_inverse))
        below = _truncated_e4m3(exact, 0)
        scale = minimum(select(bits_of(_decode_e4m3(below)) < bits_of(exact), below + 1, below), 0x7E)
        return scale, _te_factor(scale, up)

    @inline
    def downward_matrix(amax: Float) -> tuple[Float, Float]:
        down = divide(amax, full_range)
        down = _one_unless_finite(down, divide(_ONE, down))
        return down, down

    @inline
    def modelopt(amax_bits: Int, down: Float) -> tuple[Int, Float]:
        exact = _one_if_zero(divide(float_of(amax_bits), multiply(top, down)))
        scale = _nearest_e4m3(_at_least(exact, smallest_subnormal), 0)
        return scale, multiply(_decode_e4m3(scale), down)

    @inline
    def torchao(amax_bits: Int, down: Float) -> tuple[Int, Float]:
        scale = _nearest_e4m3(_at_least(divide(divide(float_of(amax_bits), top), down), smallest_normal), 0)
        return scale, _at_most_largest(divide(divide(_ONE, down), _decode_e4m3(scale)))

    @inline
    def compressed_tensors_matrix(amax: Float) -> tuple[Float, Float]:
        up = multiply(full_range, divide(_ONE, amax))
        up = _one_unless_finite(up, up)
        return up, divide(_ONE, up)

    @inline
    def compressed_tensors(amax_bits: Int, up: Float) -> tuple[Int, Float]:
        scale = _nearest_e4m3(multiply(up, divide(float_of(amax_bits), top)), 0)
        scale = i32(select(scale == 0, one_eighth, scale))
        return scale, divide(_decode_e4m3(scale), up)

    @inline
    def four_over_six_matrix(amax: Float) -> tuple[Float, Float]:
        up = divide(_FOUR_OVER_SIX_RANGE, amax)
        up = _one_unless_finite(up, up)
        return up, divide(_ONE, up)

    @inline
    def scaled_to_six(amax_bits: Int, up: Float) -> tuple[Int, Float]:
        scale = _nearest_e4m3(multiply(divide(float_of(amax_bits), top), up), 0)
        return scale, _te_factor(scale, up)

    return {
        "te": Recipe(te_matrix, te, multiply),
        "rceil": Recipe(te_matrix, rceil, multiply),
        "modelopt": Recipe(downward_matrix, modelopt, _divide_value),
        "torchao": Recipe(downward_matrix, torchao, multiply),
        "compressed-tensors": Recipe(compressed_tensors_matrix, compressed_tensors, _divide_value),
        # The first of its two candidates; `scaled_to_four` is the other.
        FOUR_OVER_SIX: Recipe(four_over_six_matrix, scaled_to_six, multiply),
    }


@inline
def scaled_to_four(amax_bits: Int, up: Float) -> tuple[Int, Float]:
    """Four-over-six's second candidate, which it takes if the sum of `squared_error` is smaller."""
    to_six = multiply(divide(float_of(amax_bits), np.float32(6)), up)
    scale = _nearest_e4m3(multiply(to_six, np.float32(1.5)), 0)
    return scale, _te_factor(scale, up)


@functools.cache
def squared_error(element: ElementFormat) -> Callable[[Float, Int, Float, Float], Float]:
    """`error(x, scale, factor, matrix_amax)`, as four-over-six measures it."""
    encode, decode = encoder(element), decoder(element)

    @inline
    def error(x: Float, scale: Int, factor: Float, matrix_amax: Float) -> Float:
        unscaled = multiply(decode(encode(multiply(x, factor), 0)), _decode_e4m3(scale))
        difference = subtract(_divide_value(multiply(unscaled, matrix_amax), _FOUR_OVER_SIX_RANGE), x)
        return multiply(difference, difference)

    return error


@inline
def scaled_value(value: Float, multiplier: Float) -> Float:
    return saturated(multiply(value, multiplier), value, multiplier)


@functools.cache
def safe_multiplier(element: ElementFormat) -> int:
    """The bits of a magnitude up to which a multiplier needs no saturation, even under a rotation."""
    return int(bits_of(2.0 ** (124 - element.emax)))


@functools.cache
def multiplier_for(format: BlockFormat) -> Callable[[Int, Float], Float]:
    """`multiplier(scale, global_scale)`, of a block's decoded codes. A float32 scale comes as its bits."""
    decode = float_of if format.scale is None else decoder(format.scale)
    has_global_scale = format.has_global_scale

    @inline
    def multiplier(scale: Int, global_scale: Float) -> Float:
        if has_global_scale:
            return scaled_value(decode(scale), global_scale)
        return decode(scale)

    return multiplier
