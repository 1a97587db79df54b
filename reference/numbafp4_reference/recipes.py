"""The rules for scales. Arithmetic is float32, one operation at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4_reference.elements import decode, definition, encode, grid, largest, top_code, values

F = np.float32
FLT_MAX = np.finfo(np.float32).max


class Rule(NamedTuple):
    """The blocks' scales, and the function from scales and values to the values that are encoded."""

    scales: np.ndarray
    scaled: Callable[[np.ndarray, np.ndarray], np.ndarray]
    global_scale: Any = None


def mx(amax: np.ndarray, element: Any, scale: Any, recipe: str) -> Rule:
    top_fraction, top_exponent = np.frexp(largest(element))
    fraction, exponent = np.frexp(amax.astype(np.float64))
    last_step = grid(element)[top_code(element) + 1] - largest(element)
    rounds_up = {
        "floor": np.zeros(amax.shape, bool),
        "search": np.zeros(amax.shape, bool),
        "rceil": fraction > top_fraction,
        "even": fraction >= 1 - last_step / 2.0**top_exponent / 2,
        "ceil": fraction > 0.5,
    }[recipe]
    bias = definition(scale).bias
    codes = np.where(amax == 0, 0, np.clip(exponent - top_exponent + rounds_up + bias, 0, top_code(scale)))
    return Rule(codes.astype(np.uint8), lambda code, x: x * np.ldexp(F(1), bias - code.astype(int)).astype(F))


def fp8(amax: np.ndarray, element: Any) -> Rule:
    scale = np.minimum(amax / F(largest(element)), FLT_MAX)
    return Rule(np.where(scale == 0, F(1), scale), lambda scale, x: np.where(x == 0, x, x / scale))


def nv(
    blocks: np.ndarray, matrix_amax: Any, global_scale: Any, element: Any, scale: Any, recipe: str
) -> Rule:
    """`blocks` has each block's values along its last axis, in C order. `global_scale` replaces the amax."""
    top, amax, highest = F(largest(element)), np.abs(blocks).max(axis=-1, keepdims=True), largest(scale)
    if recipe in ("four-over-six", "search"):
        highest = max(2.0**power for power in range(-99, 99) if 1.5 * 2.0**power <= highest)
    full = top * F(highest)
    if global_scale is None:
        up, down = _global_scales(matrix_amax, full, recipe)
    else:
        up, down, matrix_amax = np.minimum(F(1) / global_scale, FLT_MAX), global_scale, global_scale * full

    def by_inverse(code: np.ndarray, x: np.ndarray) -> np.ndarray:
        return x * np.minimum(F(1) / (decode(code, scale) * down), FLT_MAX)

    if recipe in ("te", "search"):
        return Rule(encode(amax * (up * (F(1) / top)), scale), by_inverse, down)
    if recipe == "rceil":
        code = np.searchsorted(values(scale)[: top_code(scale)], amax * (up * (F(1) / top)))
        return Rule(code.astype(np.uint8), by_inverse, down)
    if recipe == "compressed-tensors":
        code = encode(up * (amax / top), scale)
        code = np.where(code == 0, np.maximum(encode(0.125, scale), 1), code)
        return Rule(code, lambda code, x: np.where(x == 0, x, x / (decode(code, scale) / up)), down)
    if recipe == "modelopt":
        exact = amax / (top * down)
        code = encode(np.maximum(np.where(exact == 0, F(1), exact), values(scale)[1]), scale)
        return Rule(code, lambda code, x: np.where(x == 0, x, x / (decode(code, scale) * down)), down)
    if recipe == "torchao":
        code = encode(np.maximum(amax / top / down, 2.0 ** (1 - definition(scale).bias)), scale)
        return Rule(code, lambda code, x: x * np.minimum(up / decode(code, scale), FLT_MAX), down)
    if recipe != "four-over-six":
        raise ValueError(f"unknown recipe {recipe!r}")

    def total_error(code: np.ndarray) -> np.ndarray:
        rounded = decode(encode(by_inverse(code, blocks), element), element)
        error = rounded * decode(code, scale) * matrix_amax / full - blocks
        return _sum_in_order(error * error)

    six, four = encode(amax / top * up, scale), encode(amax / top * up * F(1.5), scale)
    return Rule(np.where(total_error(four) < total_error(six), four, six), by_inverse, down)


def _global_scales(amax: np.ndarray, full: np.float32, recipe: str) -> tuple[np.ndarray, np.ndarray]:
    """Return what takes values up to the range of the scales, and what takes them down again."""
    if recipe in ("modelopt", "torchao"):
        down = np.where(np.isfinite(F(1) / (amax / full)), amax / full, F(1))
        return F(1) / down, down
    if recipe in ("te", "rceil", "search"):
        up = np.where(amax == 0, F(1), np.minimum(full / amax, FLT_MAX))
    else:
        up = full * (F(1) / amax) if recipe == "compressed-tensors" else full / amax
        up = np.where(np.isfinite(up), up, F(1))
    return up, F(1) / up


def search(
    rule: Rule, blocks: np.ndarray, importance: Any, element: Any, scale: Any, family: str
) -> np.ndarray:
    """Return the first of the scales around the rule's that has the least error."""
    if family == "fp8":
        candidates = sizes = [rule.scales * (F(1) - F(i) * F(0.05)) for i in range(9)]
    else:
        steps = [0, 1, -1] if family == "mx" else [0, 1, 2, 3, 4, 5, 6, -1, -2]
        stride = 2 ** max(definition(scale).mantissa_bits - 3, 0)
        limits = int(family == "nv"), top_code(scale)
        candidates = [
            np.clip(rule.scales.astype(int) + step * stride, *limits).astype(np.uint8) for step in steps
        ]
        sizes = [decode(candidate, scale) for candidate in candidates]
    errors = []
    for candidate, size in zip(candidates, sizes, strict=True):
        scaled, ratio = rule.scaled(candidate, blocks), size / sizes[0]
        difference = scaled - decode(encode(scaled, element), element)
        errors.append(_sum_in_order(difference * difference * importance) * (ratio * ratio))
    return np.choose(np.argmin(np.nan_to_num(errors, nan=np.inf, posinf=np.inf), axis=0), candidates)


def _sum_in_order(terms: np.ndarray) -> np.ndarray:
    return np.add.accumulate(terms, axis=-1)[..., -1:]
