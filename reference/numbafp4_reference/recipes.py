"""The rules for scales. Arithmetic is float32, one operation at a time."""

from collections.abc import Callable

import numpy as np

from numbafp4_reference.elements import decode, encode, largest, values

F = np.float32
FLT_MAX = np.finfo(np.float32).max

# From a block's values to those that are encoded.
Scaling = Callable[[np.ndarray], np.ndarray]


def mx(amax: np.ndarray, element: str, recipe: str) -> tuple[np.ndarray, Scaling]:
    top_fraction, top_exponent = np.frexp(largest(element))
    fraction, exponent = np.frexp(amax.astype(np.float64))
    steps_in_top_binade = np.count_nonzero(np.frexp(values(element)[values(element) > 0])[1] == top_exponent)
    if element in ("e4m3", "e3m4"):
        steps_in_top_binade += 1  # the step that NaN takes
    rounds_up = {
        "floor": np.zeros(amax.shape, bool),
        "rceil": fraction > top_fraction,
        "even": fraction >= 1 - 0.25 / steps_in_top_binade,
        "ceil": fraction > 0.5,
    }[recipe]
    power = np.where(amax == 0, -127, np.clip(exponent - top_exponent + rounds_up, -127, 127))
    return (power + 127).astype(np.uint8), lambda x: x * np.ldexp(F(1), -power).astype(F)


def fp8(amax: np.ndarray, element: str) -> tuple[np.ndarray, Scaling]:
    scale = amax / F(largest(element))
    scale = np.where(scale == 0, F(1), scale)
    return scale, lambda x: x / scale


def nv(
    amax: np.ndarray, matrix_amax: np.ndarray, element: str, recipe: str
) -> tuple[np.ndarray, Scaling, np.ndarray]:
    """Return the published global scale too."""
    top = F(largest(element))
    full = top * F(448)
    if recipe in ("te", "rceil"):
        up = np.where(matrix_amax == 0, F(1), np.minimum(full / matrix_amax, FLT_MAX))
        exact = amax * (up * (F(1) / top))
        code = (
            _e4m3(exact) if recipe == "te" else np.searchsorted(values("e4m3")[:0x7E], exact).astype(np.uint8)
        )
        return code, te_scaling(code, up), F(1) / up
    if recipe == "compressed-tensors":
        up = _one_unless_finite(full * (F(1) / matrix_amax))
        code = _e4m3(up * (amax / top))
        code = np.where(code == 0, _e4m3(F(0.125)), code)
        return code, lambda x: x / (decode(code, "e4m3") / up), F(1) / up
    down = matrix_amax / full
    down = np.where(np.isfinite(F(1) / down), down, F(1))
    if recipe == "modelopt":
        exact = amax / (top * down)
        code = _e4m3(np.maximum(np.where(exact == 0, F(1), exact), F(2**-9)))
        return code, lambda x: x / (decode(code, "e4m3") * down), down
    if recipe == "torchao":
        code = _e4m3(np.maximum(amax / top / down, F(2**-6)))
        return code, lambda x: x * np.minimum(F(1) / down / decode(code, "e4m3"), FLT_MAX), down
    raise ValueError(f"unknown recipe {recipe!r}")


def four_over_six(
    blocks: np.ndarray, amax: np.ndarray, matrix_amax: np.ndarray
) -> tuple[np.ndarray, Scaling, np.ndarray]:
    """`blocks` has each block's values along its last axis, in C order."""
    up = _one_unless_finite(F(1536) / matrix_amax)
    to_six = amax / F(6) * up

    def total_error(code: np.ndarray) -> np.ndarray:
        rounded = decode(encode(te_scaling(code, up)(blocks), "e2m1"), "e2m1")
        error = rounded * decode(code, "e4m3") * matrix_amax / F(1536) - blocks
        return np.add.accumulate(error * error, axis=-1)[..., -1:]

    first, second = _e4m3(to_six), _e4m3(to_six * F(1.5))
    code = np.where(total_error(second) < total_error(first), second, first)
    return code, te_scaling(code, up), F(1) / up


def te_scaling(code: np.ndarray, up: np.ndarray) -> Scaling:
    return lambda x: x * np.minimum(F(1) / (decode(code, "e4m3") * (F(1) / up)), FLT_MAX)


def _e4m3(x: np.ndarray | np.float32) -> np.ndarray:
    return encode(x, "e4m3")


def _one_unless_finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, F(1))
