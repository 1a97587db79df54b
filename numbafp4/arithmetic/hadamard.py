"""The randomised 16-point Hadamard transform, with TransformerEngine's signs, on tuples of float32."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import saturated
from numbafp4.arithmetic.primitives import Float, add, multiply, subtract
from numbafp4.device.specialise import inline
from numbafp4.unroll import collect, fold, for_each_group, map_groups, map_values

_SIGNS = 0xD7E8
_QUARTER, _ONE, _MINUS_ONE = np.float32(0.25), np.float32(1), np.float32(-1)


@inline
def _signed(index: int, value: tuple, factor: Float) -> tuple[Float]:
    return (multiply(value[0], multiply(factor, _MINUS_ONE) if _SIGNS >> index & 1 else factor),)


@inline
def _butterfly(_: int, pair: tuple, saturate: bool) -> tuple[Float, Float]:
    a, b = pair
    total, difference = add(a, b), subtract(a, b)
    return (saturated(total, a, b), saturated(difference, a, b)) if saturate else (total, difference)


_butterflies = map_groups(_butterfly, 2, 8)


@inline
def _stage(_: int, values: tuple, saturate: bool) -> tuple:
    """Sums first, then differences: the next stage's pairs become neighbours, and four restore the order."""
    mixed = _butterflies(values, saturate)
    return mixed[0::2] + mixed[1::2]


_stages, _all_signed, _all_scaled = fold(_stage, 4), map_groups(_signed, 1, 16), map_values(multiply, 16)


@inline
def rotate(values: tuple) -> tuple:
    return _stages(_all_signed(values, _QUARTER), False)


@inline
def rotate_back(values: tuple, saturate: bool) -> tuple:
    """The inverse. With `saturate`, finite values stay finite."""
    return _all_signed(_stages(_all_scaled(values, _QUARTER), saturate), _ONE)


@inline
def _get(index: int, place: tuple) -> tuple[Float]:
    return (place[0][place[1] + index],)


@inline
def _put(index: int, value: tuple, place: tuple) -> None:
    place[0][place[1] + index] = value[0]


_get_run, _put_run = collect(_get, 16), for_each_group(_put, 1, 16)


@inline
def rotate_in_place(items: Any, start: int) -> None:
    _put_run(rotate(_get_run((items, start))), (items, start))


@inline
def rotate_back_in_place(items: Any, start: int) -> None:
    _put_run(rotate_back(_get_run((items, start)), True), (items, start))
