"""Other tools' layouts: each makes a QuantizedArray of a weight's tensors, known by their suffixes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from numbafp4.checkpoints.config import Config
from numbafp4.checkpoints.container import Tensor
from numbafp4.quantized import QuantizedArray

Parts = Mapping[str, Tensor]

_NIBBLES, _E8M0, _FLOAT = ("U8", "F4"), ("U8", "F8_E8M0"), ("F32", "BF16", "F16")
_FP8 = {"F8_E4M3": "", "F8_E5M2": "_e5m2"}
_FP8_SCHEMES = ("fp8", "fbgemm_fp8", "modelopt", "float-quantized", "naive-quantized")


class Layout(NamedTuple):
    name: str
    dtypes: Mapping[str, tuple[str, ...]]  # for each suffix
    schemes: tuple[str, ...]  # under which a config may have it
    join: Callable[[Parts, Config], QuantizedArray]

    def agrees_with(self, parts: Parts) -> bool:
        """Whether these are its tensors, or some of them."""
        return all(part.dtype in self.dtypes.get(suffix, ()) for suffix, part in parts.items())


def _gpt_oss(parts: Parts, _: Config) -> QuantizedArray:
    blocks, scales = (parts[suffix].bytes() for suffix in sorted(parts))
    if blocks.shape != (*scales.shape, 16) or not scales.ndim:
        raise ValueError(
            f"its blocks have shape {blocks.shape} and its scales {scales.shape}, which do not fit"
        )
    return QuantizedArray("mxfp4", blocks.reshape(*scales.shape[:-1], 16 * scales.shape[-1]), scales)


def _for_each_matrix(scale: Tensor, data: np.ndarray) -> np.ndarray:
    values, matrices = scale.array().astype(np.float32), data.shape[:-2]
    if values.size != 1 and values.shape not in (matrices, (*matrices, 1)):
        raise ValueError(f"{scale.name!r} has shape {scale.shape}, which is not one scale for each matrix")
    return np.full(matrices, values.item(), np.float32) if values.size == 1 else values.reshape(matrices)


def _modelopt_nvfp4(parts: Parts, _: Config) -> QuantizedArray:
    data = parts[""].bytes()
    return QuantizedArray("nvfp4", data, parts["_scale"].bytes(), _for_each_matrix(parts["_scale_2"], data))


def _compressed_nvfp4(parts: Parts, _: Config) -> QuantizedArray:
    data = parts["_packed"].bytes()
    with np.errstate(all="ignore"):
        multiplier = np.asarray(np.float32(1) / _for_each_matrix(parts["_global_scale"], data))
    if not np.isfinite(multiplier).all():
        raise ValueError(f"{parts['_global_scale'].name!r} holds a value that cannot be divided by")
    return QuantizedArray("nvfp4", data, parts["_scale"].bytes(), multiplier)


def _compressed_mxfp4(parts: Parts, _: Config) -> QuantizedArray:
    return QuantizedArray("mxfp4", parts["_packed"].bytes(), parts["_scale"].bytes())


def _mxfp8(parts: Parts, _: Config) -> QuantizedArray:
    return QuantizedArray("mxfp8" + _FP8[parts[""].dtype], parts[""].bytes(), parts["_scale"].bytes())


def _fp8(parts: Parts, config: Config) -> QuantizedArray:
    weight, scale = (parts[suffix] for suffix in sorted(parts))
    format, data = "fp8" + _FP8[weight.dtype], weight.bytes()
    if data.ndim < 2:
        raise ValueError(f"it has shape {data.shape}, which is not a matrix")
    *matrices, rows, columns = data.shape
    is_e8m0 = scale.dtype in _E8M0
    values = scale.bytes().view("float8_e8m0fnu") if is_e8m0 else scale.array()
    # Edge tiles are partial, so only the config can tell their size.
    blocks: list[Any] = [
        t for t in config.tiles if scale.shape == (*matrices, -(-rows // t[0]), -(-columns // t[1]))
    ]
    if blocks == [(1, 32)] and is_e8m0:
        return QuantizedArray("mx" + format, data, scale.bytes())
    if len(blocks) == 1:
        return QuantizedArray(format, data, values.astype(np.float32, copy=False), block=blocks[0])
    if values.size == 1 and not ("_scale_inv" in parts and config.tiles):
        return QuantizedArray(format, data, np.full((*matrices, 1, 1), values.item(), np.float32))
    if scale.shape == (*matrices, rows, 1):
        return QuantizedArray(format, data, values.astype(np.float32, copy=False), block="row")
    known = (
        f"the config has tiles of {sorted(config.tiles)}"
        if config.tiles
        else "no config.json gives weight_block_size"
    )
    raise ValueError(f"{scale.name!r} has shape {scale.shape} for a weight of {data.shape}, and {known}")


LAYOUTS = (
    *[
        Layout("GPT-OSS MXFP4", {f"{s}blocks": _NIBBLES, f"{s}scales": _E8M0}, ("mxfp4",), _gpt_oss)
        for s in "_."
    ],
    Layout(
        "ModelOpt NVFP4",
        {"": _NIBBLES, "_scale": ("F8_E4M3",), "_scale_2": _FLOAT},
        ("modelopt",),
        _modelopt_nvfp4,
    ),
    Layout(
        "compressed-tensors NVFP4",
        {"_packed": _NIBBLES, "_scale": ("F8_E4M3",), "_global_scale": _FLOAT},
        ("nvfp4-pack-quantized",),
        _compressed_nvfp4,
    ),
    Layout(
        "compressed-tensors MXFP4",
        {"_packed": _NIBBLES, "_scale": _E8M0},
        ("mxfp4-pack-quantized",),
        _compressed_mxfp4,
    ),
    Layout("compressed-tensors MXFP8", {"": (*_FP8,), "_scale": _E8M0}, ("mxfp8-quantized",), _mxfp8),
    Layout("FP8", {"": (*_FP8,), "_scale": _FLOAT}, _FP8_SCHEMES, _fp8),
    Layout("FP8 blocks", {"": (*_FP8,), "_scale_inv": (*_FLOAT, *_E8M0)}, ("fp8",), _fp8),
)
