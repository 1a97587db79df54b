"""Making a QuantizedArray of a weight's tensors, as their layout says."""

import math

import numpy as np

from numbafp4.checkpoints.config import Config
from numbafp4.checkpoints.container import Tensor
from numbafp4.checkpoints.layouts import E8M0, Layout, Parts
from numbafp4.ops.swizzle import unswizzle_scales
from numbafp4.quantized import QuantizedArray

# The bytes of codes for each scale.
_BLOCK_BYTES = {"mxfp4": 16, "mxfp8": 32, "nvfp4": 8}
# NVFP4's largest code times its largest scale.
_NVFP4_RANGE = 6 * 448


def join(layout: Layout, parts: Parts, config: Config, is_outline: bool) -> QuantizedArray:
    """Wrap the stored bytes. An outline has the right format and size, but spares copying the codes."""
    codes, scale, *global_scale = (parts[pattern] for pattern in layout.dtypes)
    format = layout.format + "_e5m2" * (codes.dtype == "F8_E5M2")
    data = codes.array().view(np.uint8) if codes.dtype == "U32" else codes.bytes()
    if layout.is_transposed and data.ndim != 3:
        raise ValueError(f"it has shape {data.shape}, which is not a stack of matrices")
    if layout.blocks_inputs:
        data = data.mT
    if layout.format == "fp8":
        is_for_outputs = scale.shape == data.shape[:2] != data.shape[::2]
        if layout.is_transposed and math.prod(scale.shape[1:]) > 1 and not is_for_outputs:
            raise ValueError(f"{scale.name!r} has shape {scale.shape}, which may not be one for each output")
        return _fp8(format, data, scale, config)
    scales = scale.bytes().mT if layout.blocks_inputs else scale.bytes()
    if layout.has_block_axis:
        if data.shape != (*scales.shape, _BLOCK_BYTES[layout.format]) or not scales.ndim:
            raise ValueError(
                f"its blocks have shape {data.shape} and its scales {scales.shape}, which do not fit"
            )
        data = data.reshape(*data.shape[:-2], math.prod(data.shape[-2:]))
    if config.is_swizzled:
        scales = _unswizzled(scale, data.shape, _BLOCK_BYTES[layout.format], config)
    if layout.high_nibble_first and not is_outline:
        data = data << 4 | data >> 4
    multiplier = _multiplier(layout, data, *global_scale) if layout.format == "nvfp4" else None
    axis = -2 if layout.is_transposed and not layout.blocks_inputs else -1
    return QuantizedArray(format, data, scales, multiplier, axis=axis)


def padded(size: int, multiple: int) -> int:
    return size + -size % multiple


def _unswizzled(scale: Tensor, data_shape: tuple[int, ...], block_bytes: int, config: Config) -> np.ndarray:
    *leading, row_bytes = data_shape
    rows, columns = math.prod(leading), padded(row_bytes, block_bytes) // block_bytes
    # Producers differ in how they pad a stack, but agree on one that needs no padding.
    is_clear = bool(leading) and (rows == leading[-1] or leading[-1] % 128 == 0)
    # ModelOpt may pad the columns to 16 first.
    for width in (padded(columns, 4), padded(columns, 16 if "modelopt" in config.schemes else 4)):
        if is_clear and scale.nbytes == padded(rows, 128) * width:
            plain = unswizzle_scales(scale.bytes().ravel(), "128x4", (rows, width), device="cpu")
            return np.ascontiguousarray(plain[:, :columns]).reshape(*leading, columns)
    raise ValueError(f"{scale.name!r} has shape {scale.shape}, which is not tiles for codes of {data_shape}")


def _for_each_matrix(values: np.ndarray, data: np.ndarray) -> np.ndarray | None:
    matrices = data.shape[:-2]
    if values.size == 1:
        return np.full(matrices, values.item(), np.float32)
    fits = values.shape in (matrices, (*matrices, 1), (*matrices, 1, 1))
    return values.astype(np.float32).reshape(matrices) if fits else None


def _multiplier(layout: Layout, data: np.ndarray, scale: Tensor | None = None) -> np.ndarray:
    if scale is None:
        return np.ones(data.shape[:-2], np.float32)
    if (values := _for_each_matrix(scale.array(), data)) is None:
        raise ValueError(f"{scale.name!r} has shape {scale.shape}, which is not one scale for each matrix")
    if layout.global_scale == "divisor":
        with np.errstate(all="ignore"):
            values = np.float32(1) / values
        if not np.isfinite(values).all():
            raise ValueError(f"{scale.name!r} holds a value that cannot be divided by")
    return np.asarray(values / np.float32(_NVFP4_RANGE) if layout.global_scale == "amax" else values)


def _fp8(format: str, data: np.ndarray, scale: Tensor, config: Config) -> QuantizedArray:
    if data.ndim < 2:
        raise ValueError(f"it has shape {data.shape}, which is not a matrix")
    *matrices, rows, columns = data.shape
    is_e8m0 = scale.dtype in E8M0
    values = (scale.bytes().view("float8_e8m0fnu") if is_e8m0 else scale.array()).astype("f4", copy=False)
    if not matrices and values.ndim == 4 and values.shape[1::2] == (1, 1):  # as ModelOpt stores tiles
        values = values[:, 0, :, 0]
    # Edge tiles are partial, so only the config can tell their size.
    blocks = [t for t in config.tiles if values.shape == (*matrices, -(-rows // t[0]), -(-columns // t[1]))]
    if blocks == [(1, 32)] and is_e8m0:
        return QuantizedArray("mx" + format, data, scale.bytes())
    if len(blocks) == 1:
        return QuantizedArray(format, data, values, block=blocks[0])
    # Under these names a lone scale, where the config has tiles, is a damaged file.
    expects_tiles = bool(config.tiles) and scale.name.endswith(("_scale_inv", ".scale"))
    if not expects_tiles and (each := _for_each_matrix(values, data)) is not None:
        return QuantizedArray(format, data, each.reshape(*matrices, 1, 1))
    if values.shape in ((*matrices, rows, 1), (*matrices, rows)):
        return QuantizedArray(format, data, values.reshape(*matrices, rows, 1), block="row")
    known = (
        f"the config has tiles of {sorted(config.tiles)}"
        if config.tiles
        else "no config.json gives weight_block_size"
    )
    raise ValueError(f"{scale.name!r} has shape {scale.shape} for a weight of {data.shape}, and {known}")
