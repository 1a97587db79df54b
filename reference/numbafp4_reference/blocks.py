"""Block quantisation and its inverse."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbafp4_reference import recipes
from numbafp4_reference.elements import decode, encode, has_no_zero
from numbafp4_reference.layouts import pack, unpack
from numbafp4_reference.philox import random_bits as generated_bits
from numbafp4_reference.recipes import FLT_MAX, F

# The family, the element and the block of each format.
FORMATS: dict[str, tuple[str, str, Any]] = {
    "mxfp4": ("mx", "e2m1", 32),
    "mxfp4_e0m3": ("mx", "e0m3", 16),
    "mxfp6_e2m3": ("mx", "e2m3", 32),
    "mxfp6_e3m2": ("mx", "e3m2", 32),
    "mxfp8": ("mx", "e4m3", 32),
    "mxfp8_e5m2": ("mx", "e5m2", 32),
    "mxfp8_e3m4": ("mx", "e3m4", 32),
    "nvfp4": ("nv", "e2m1", 16),
    "nvfp4_e0m3": ("nv", "e0m3", 16),
    "fp8": ("fp8", "e4m3", "tensor"),
    "fp8_e5m2": ("fp8", "e5m2", "tensor"),
    "fp8_e3m4": ("fp8", "e3m4", "tensor"),
    "mxint8": ("mx", "ocp_int8", 32),
    "int4": ("fp8", "e0m3", 128),
}

_HADAMARD_SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1], np.float32)


class Description(NamedTuple):
    family: str
    element: Any
    block: Any
    scale: Any
    has_global_scale: bool
    recipe: str


def described(format: Any) -> Description:
    """`format` is a name, or any record with the fields of numbafp4's BlockFormat."""
    if isinstance(format, str):
        family = FORMATS[format][0]
        scale, recipe = {"mx": ("e8m0", "floor"), "nv": ("e4m3", "te"), "fp8": (None, "amax")}[family]
        return Description(*FORMATS[format], scale, family == "nv", recipe)
    family = "fp8" if format.scale is None else "mx" if has_no_zero(format.scale) else "nv"
    return Description(
        family, format.element, format.block, format.scale, format.has_global_scale, format.recipes[0]
    )


@dataclass(frozen=True)
class Quantized:
    format: Any
    data: np.ndarray
    scales: np.ndarray
    global_scale: np.ndarray | None
    shape: tuple[int, ...]
    axis: int = -1
    block: Any = None
    hadamard: bool = False

    def codes(self) -> np.ndarray:
        return unpack(self.data, described(self.format).element, self.shape[self.axis])


@np.errstate(all="ignore")
def quantize(
    x: Any,
    format: Any,
    *,
    axis: int = -1,
    recipe: str | None = None,
    block: Any = None,
    amax: Any = None,
    importance: Any = None,
    scales: Any = None,
    global_scale: Any = None,
    hadamard: bool = False,
    rounding: str = "nearest",
    seed: int = 0,
    offset: int = 0,
    random_bits: Any = None,
) -> Quantized:
    """Any `scales` are codes, or float32 for a format that has those."""
    family, element, default_block, scale, has_global_scale, default_recipe = described(format)
    block, recipe, shape = block or default_block, recipe or default_recipe, np.shape(x)
    x = np.moveaxis(np.asarray(x).astype(F), axis, -1)
    if hadamard:
        x = rotate(x)
    matrices = np.atleast_2d(x)
    height, width, down, across = _tiling(block, *matrices.shape[-2:])
    blocks = _to_blocks(matrices, height, width, down, across)
    finite = np.isfinite(blocks).all(axis=-1, keepdims=True)
    blocks = np.where(finite, blocks, F(0))
    largest = np.abs(blocks).max(axis=-1, keepdims=True)

    if family == "mx":
        rule = recipes.mx(largest, element, scale, recipe)
    elif family == "fp8":
        rule = recipes.fp8(largest, element)
    else:
        overall = largest.max(axis=(-1, -2, -3), initial=0) if amax is None else amax
        overall, given = (
            None
            if each is None
            else np.broadcast_to(np.asarray(each).astype(F), x.shape[:-2])[..., None, None, None]
            for each in (overall, global_scale if has_global_scale else 1)
        )
        rule = recipes.nv(blocks, overall, given, element, scale, recipe)
    global_scale, chosen = rule.global_scale[..., 0, 0, 0] if has_global_scale else None, rule.scales
    if scales is not None:
        chosen = np.atleast_2d(scales)[..., :: 1 if family == "fp8" else height, :, None]
        finite &= np.isfinite(decode(chosen, scale) if scale else chosen)
    elif recipe == "search":
        if np.ndim(importance) > 1:
            importance = np.moveaxis(np.broadcast_to(importance, shape), axis, -1)
        spread = np.broadcast_to(np.asarray(1 if importance is None else importance, F), matrices.shape)
        chosen = recipes.search(
            rule, blocks, _to_blocks(spread, height, width, down, across), element, scale, family
        )
    scales = np.where(finite, chosen, encode(np.nan, scale) if scale else np.nan)[..., 0]
    if family != "fp8":
        scales = np.repeat(scales, height, axis=-2)[..., : matrices.shape[-2], :]

    scaled = _from_blocks(rule.scaled(chosen, blocks), height, width, matrices.shape).reshape(x.shape)
    kept = _spread(finite[..., 0], height, width, matrices.shape).reshape(x.shape)
    if rounding.startswith("stochastic") and random_bits is None:
        random_bits = generated_bits(x.shape, rounding, seed, offset)
    codes = np.where(kept, encode(scaled, element, rounding=rounding, random_bits=random_bits), 0)
    scales = scales[0] if x.ndim == 1 else scales
    return Quantized(format, pack(codes, element), scales, global_scale, shape, axis, block, hadamard)


@np.errstate(all="ignore")
def dequantize(q: Any) -> np.ndarray:
    """`q` is a Quantized, or anything with its fields in host arrays, such as numbafp4's QuantizedArray."""
    family, element, default_block, scale, has_global_scale, _ = described(q.format)
    codes = unpack(np.asarray(q.data), element, q.shape[q.axis])
    values, scales = np.atleast_2d(decode(codes, element)), np.atleast_2d(np.asarray(q.scales))
    height, width, _, _ = _tiling(q.block or default_block, *values.shape[-2:])
    if has_global_scale:
        bands = np.asarray(q.global_scale)
        bands = bands if bands.ndim == scales.ndim - 1 else bands[..., None]
        each_row = bands.repeat(scales.shape[-2] // bands.shape[-1], axis=-1)
        multipliers = _saturating(np.multiply, decode(scales, scale), each_row[..., None])
    else:
        multipliers = decode(scales, scale) if scale else scales
    multipliers = _spread(multipliers, height if family == "fp8" else 1, width, values.shape)
    values = _saturating(np.multiply, values, multipliers).reshape(codes.shape)
    if q.hadamard:
        values = (_butterflies(_runs(values) * F(0.25), saturate=True) * _HADAMARD_SIGNS).reshape(codes.shape)
    return np.moveaxis(values, -1, q.axis)


def rotate(x: np.ndarray) -> np.ndarray:
    """Return the Hadamard transform of float32 values, along the last axis."""
    return _butterflies(_runs(x) * (_HADAMARD_SIGNS / F(4))).reshape(x.shape)


def _saturating(operation: np.ufunc, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = operation(a, b)
    return np.where(np.isfinite(a) & np.isfinite(b), np.clip(result, -FLT_MAX, FLT_MAX), result)


def _runs(x: np.ndarray) -> np.ndarray:
    return x.reshape(x.size // 16, 16)


def _butterflies(runs: np.ndarray, saturate: bool = False) -> np.ndarray:
    for distance in (1, 2, 4, 8):
        pairs = runs.reshape(len(runs), 8 // distance, 2, distance)
        a, b = pairs[:, :, 0], pairs[:, :, 1]
        both = [_saturating(op, a, b) if saturate else op(a, b) for op in (np.add, np.subtract)]
        runs = np.stack(both, axis=2).reshape(runs.shape)
    return runs


def _tiling(block: Any, rows: int, columns: int) -> tuple[int, int, int, int]:
    """Return a block's height and width, and how many lie down and across a matrix."""
    if block == "tensor":
        return max(rows, 1), max(columns, 1), 1, 1
    if block == "row":
        return 1, max(columns, 1), rows, 1
    height, width = block if isinstance(block, tuple) else (1, block)
    return min(height, max(rows, 1)), min(width, max(columns, 1)), -(-rows // height), -(-columns // width)


def _to_blocks(matrices: np.ndarray, height: int, width: int, down: int, across: int) -> np.ndarray:
    """Return `[..., down, across, height * width]`, padded with zeros."""
    *leading, rows, columns = matrices.shape
    padded = np.zeros((*leading, down * height, across * width), F)
    padded[..., :rows, :columns] = matrices
    tiles = np.swapaxes(padded.reshape(*leading, down, height, across, width), -2, -3)
    return tiles.reshape(*leading, down, across, height * width)


def _from_blocks(blocks: np.ndarray, height: int, width: int, shape: tuple[int, ...]) -> np.ndarray:
    *leading, down, across, _ = blocks.shape
    tiles = np.swapaxes(blocks.reshape(*leading, down, across, height, width), -2, -3)
    return tiles.reshape(*leading, down * height, across * width)[..., : shape[-2], : shape[-1]]


def _spread(per_block: np.ndarray, height: int, width: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return a block's item, at each of its values."""
    return per_block[..., np.arange(shape[-2])[:, None] // height, np.arange(shape[-1]) // width]
