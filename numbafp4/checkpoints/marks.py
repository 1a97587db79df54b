"""What a file itself says of its weights, which overrules any config beside it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from numbafp4.checkpoints.config import Config, parse_settings, tile
from numbafp4.checkpoints.container import File, Tensor
from numbafp4.checkpoints.files import parse_object
from numbafp4.checkpoints.joining import padded
from numbafp4.checkpoints.layouts import Parts

_COMFY_LAYERS, _SETTINGS = "_quantization_metadata", "quantization_config"
_COMFY_FORMATS = {"float8_e4m3fn": "fp8", "float8_e5m2": "fp8"}
# The options that leave a weight's values as they are.
_COMFY_OPTIONS = {"format", "full_precision_matrix_mult", "orig_dtype", "orig_shape"}
_COMFY_BLOCKS = {"mxfp8": 32, "nvfp4": 16}
# By class, type of element and length of block.
_TORCHAO_FORMATS = {
    ("MXTensor", "float4_e2m1fn_x2", 32): "mxfp4",
    ("MXTensor", "float8_e4m3fn", 32): "mxfp8",
    ("MXTensor", "float8_e5m2", 32): "mxfp8",
    ("NVFP4Tensor", None, 16): "nvfp4",
}


class Marks:
    """The marks in a checkpoint's files. Bad ones spoil only the weights that they describe."""

    def __init__(
        self, tensors: Mapping[str, Tensor], config: Config, files: Sequence[File], swizzled: bool | None
    ) -> None:
        self._tensors, self._config, self._swizzled = tensors, config, swizzled
        self._homes = {name: file for file in files for name in file.tensors}
        self._parsed = functools.cache(parse_object)
        self._comfy_files = {
            file.path
            for file in files
            if _COMFY_LAYERS in file.metadata
            or any(name.rpartition(".")[2] in ("comfy_quant", "scaled_fp8") for name in file.tensors)
        }

    def is_comfy(self, tensor: Tensor) -> bool:
        return tensor.name in self._homes and self._homes[tensor.name].path in self._comfy_files

    def lists(self, weight: Tensor) -> bool:
        """Tell whether a ComfyUI file calls this weight's layer quantised."""
        module, metadata = weight.name.rpartition(".")[0], self._homes[weight.name].metadata
        return f"{module}.comfy_quant" in self._tensors or f'"{module}"' in metadata.get(_COMFY_LAYERS, "")

    def config_for(self, name: str, parts: Parts) -> Config:
        first = next(iter(parts.values()))
        metadata = self._homes[first.name].metadata if self._homes else {}
        try:
            return self._config_for(name, parts, metadata, first)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"what its file says of it is malformed: {error!r}") from None

    def _config_for(self, name: str, parts: Parts, metadata: Mapping[str, str], first: Tensor) -> Config:
        module, dot, _ = name.rpartition(".")
        if mark := self._tensors.get(f"{module}{dot}comfy_quant"):
            return _comfy(parse_object(mark.bytes().tobytes(), repr(mark.name)))
        if "_*_qdata" in parts and name in metadata:
            return _torchao(parse_object(metadata[name], "its record in the header"), parts["_*_qdata"])
        config = self._config
        if _SETTINGS in metadata:
            settings = self._parsed(metadata[_SETTINGS], f"the header's {_SETTINGS}")
            config = parse_settings(settings, {}, "the header")
        # ModelOpt lists layers as ComfyUI does, but keeps its own order of nibbles.
        is_modelopt = "modelopt" in config.schemes
        if self.is_comfy(first) and not (is_modelopt and _SETTINGS in metadata):
            return _comfy(self._comfy_layer(module, metadata))
        if "*_scale_2" in parts and (is_modelopt or not config.schemes):
            return config._replace(is_swizzled=self._is_swizzled(is_modelopt, _SETTINGS in metadata))
        return config

    def _comfy_layer(self, module: str, metadata: Mapping[str, str]) -> Any:
        """Find a layer's options. They may be listed without a prefix such as `model.diffusion_model`."""
        if _COMFY_LAYERS in metadata:
            layers = self._parsed(metadata[_COMFY_LAYERS], f"the header's {_COMFY_LAYERS}")["layers"]
            while module and module not in layers:
                module = module.partition(".")[2]
            if module in layers:
                return layers[module]
        return "float8_e4m3fn"

    def _is_swizzled(self, is_modelopt: bool, is_rewritten: bool) -> bool:
        """ModelOpt marks the files that it rewrote for deployment, but not whether it swizzled them."""
        if self._swizzled is not None:
            return self._swizzled
        if is_modelopt and len(self._orders_shown) == 1:
            return True in self._orders_shown
        if is_modelopt and is_rewritten:
            raise ValueError(
                "ModelOpt rewrote its file, which does not show whether the scales were swizzled: "
                "give open_checkpoint the export's enable_swizzle_layout, as swizzled=True or False"
            )
        return False

    @functools.cached_property
    def _orders_shown(self) -> set[bool]:
        """Swizzling pads scales and applies to all layers, so any that is not whole tiles tells for all."""
        shown = set()
        for name, codes in self._tensors.items():
            scales = self._tensors.get(f"{name}_scale")
            if scales and f"{name}_scale_2" in self._tensors and len(codes.shape) == 2:
                rows, columns = codes.shape[0], codes.nbytes // (8 * codes.shape[0] or 1)
                plain = {(rows, columns), (rows, padded(columns, 16))}
                tiled = {(padded(rows, 128), padded(columns, multiple)) for multiple in (4, 16)}
                shown |= {scales.shape in tiled} if scales.shape in plain ^ tiled else set()
        return shown


def _comfy(options: Any) -> Config:
    options = {"format": options} if isinstance(options, str) else options
    format = _COMFY_FORMATS.get(options["format"], options["format"])
    usual = {"group_size": _COMFY_BLOCKS.get(format)}
    strange = [
        k for k, value in options.items() if value and k not in _COMFY_OPTIONS and value != usual.get(k)
    ]
    obstacle = f"it has the ComfyUI option {strange[0]!r}" if strange else ""
    return Config(frozenset([f"comfy:{format}"]), obstacle=obstacle, is_swizzled=True)


def _torchao(record: dict[str, Any], codes: Tensor) -> Config:
    kind, options = record["_type"], record["_data"]
    block, element = options.get("block_size"), options.get("elem_dtype")
    if kind == "Float8Tensor":
        tiles = {tile(block[-2:])} - {(1, codes.shape[-1]), codes.shape[-2:]} if block else set()
        return Config(frozenset(["torchao:fp8"]), frozenset(tiles))
    element = element["_data"] if isinstance(element, dict) else element
    format = _TORCHAO_FORMATS.get((kind, element, block if isinstance(block, int) else 0))
    if format is None:
        return Config(obstacle=f"it is a torchao {kind} of {element or codes.dtype} in blocks of {block}")
    if format == "nvfp4" and "per_tensor_scale" not in record["_tensor_data_names"]:
        format += "-one-level"
    return Config(frozenset([f"torchao:{format}"]), is_swizzled=bool(options["is_swizzled_scales"]))
