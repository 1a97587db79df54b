"""What a model's config says of its quantisation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numbafp4.checkpoints.files import read_object

_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8"),
)
# The models whose stacks of experts are [experts, inputs, outputs].
_TRANSPOSED_MODELS = ("gpt_oss", "llama4", "llama4_text")
_MLX_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")
# For each way of sharing scales, the axes that Quark may name.
_QUARK_AXES = {"per_tensor": None, "per_block": None, "per_channel": (0,), "per_group": (-1, 1)}


class Config(NamedTuple):
    """`schemes` are its `quant_method`, or compressed-tensors' formats. With none, names must decide."""

    schemes: frozenset[str] = frozenset()
    tiles: frozenset[tuple[int, int]] = frozenset()
    obstacle: str = ""  # what keeps stored weights from being the model's own
    layers: Mapping[str, str] = {}  # modules with an obstacle of their own, or with none
    is_swizzled: bool = False  # whether one-byte scales are in tiles of 128 x 4

    def obstacle_for(self, name: str) -> str:
        while name and name not in self.layers:
            name = name.rpartition(".")[0]
        return self.layers.get(name, self.obstacle)


def quantisation_of(model: dict[str, Any]) -> Any:
    """Return the settings, wherever a config.json keeps them."""
    if _is_mlx(model.get("quantization")):
        return model["quantization"]
    for part in (model, model.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(part, dict) and part.get(key):
                return part[key]
    return None


def read_config(folder: Path, is_mistral: bool = False) -> Config:
    """Read the first file that has settings. Weights in Mistral's own format have a config of their own."""
    model: dict[str, Any] = {}
    for name in (*["params.json"] * is_mistral, "config.json", "hf_quant_config.json"):
        if not (folder / name).exists():
            continue
        content = read_object(folder / name)
        model = content | model
        if name == "hf_quant_config.json":
            settings: Any = {"quant_method": "modelopt"} | content
        else:
            settings = quantisation_of(content) or (name == "params.json" and content.get("quantization"))
        if settings:
            return parse_settings(settings, model, folder / name)
    return Config()


def parse_settings(settings: Any, model: dict[str, Any], source: object) -> Config:
    try:
        return _parsed(settings, model)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"the quantization_config of {source} is malformed: {error}") from None


def _parsed(settings: dict[str, Any], model: dict[str, Any]) -> Config:
    if _is_mlx(settings):
        modes = {s.get("mode", "affine") for s in (settings, *settings.values()) if isinstance(s, dict)}
        return Config(frozenset(["mlx"]), obstacle=_unknown("mode", modes, _MLX_MODES))
    if "qformat_weight" in settings:
        return _mistral(settings)
    method = settings.get("quant_method") or (settings.get("producer") or {}).get("name") or "no quant_method"
    method = method.lower()
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
    sizes = [
        settings.get("weight_block_size"),
        *[(group.get("weights") or {}).get("block_structure") for group in groups],
    ]
    tiles = frozenset(tile(size) for size in sizes if size)
    if method.startswith("modelopt"):
        return _modelopt(settings.get("quantization") or settings, tiles, model.get("model_type"))
    if method == "quark":
        return _quark(settings)
    if method == "compressed-tensors":
        formats = {str(format) for part in (settings, *groups) if (format := part.get("format"))}
        obstacle = "its transform_config rotates weights" if settings.get("transform_config") else ""
        return Config(frozenset(formats or [method]), tiles, obstacle)
    experts = {part.get("expert_dtype") or "fp8" for part in (settings, model)}
    return Config(frozenset([method]), tiles, _unknown("expert_dtype", experts, ("fp4", "fp8", "mxfp4")))


def _unknown(key: str, values: set[Any], known: tuple[Any, ...]) -> str:
    strange = sorted(map(repr, values - set(known)))
    return f"the config has the {key} {strange[0]}" if strange else ""


def _is_mlx(settings: Any) -> bool:
    is_plain = isinstance(settings, dict) and "quant_method" not in settings
    return is_plain and {"bits", "group_size"} <= settings.keys()


def _mistral(settings: dict[str, Any]) -> Config:
    has_tiles = settings.get("qscheme_weight") == "BLOCK"
    tiles = [tile([settings["block_size_out"], settings["block_size_in"]])] if has_tiles else []
    obstacle = _unknown("qformat_weight", {settings["qformat_weight"]}, ("fp8_e4m3",))
    return Config(frozenset(["fp8"]), frozenset(tiles), obstacle)


def _modelopt(settings: dict[str, Any], tiles: frozenset[tuple[int, int]], model_type: Any) -> Config:
    layers, obstacles = settings.get("quantized_layers") or {"": settings}, {}
    for name, layer in layers.items():
        algorithm = (layer.get("quant_algo") or "").upper()
        obstacles[name] = _unknown("quant_algo", {algorithm}, ("", *_MODELOPT_ALGORITHMS))
        if algorithm == "FP8_PB_WO" and (layer.get("group_size") or not tiles):
            tiles |= {tile([layer.get("group_size") or 128] * 2)}
    schemes = ["modelopt", *["modelopt:transposed"] * (model_type in (None, *_TRANSPOSED_MODELS))]
    # A layer that is listed under another name may be any of those listed.
    return Config(frozenset(schemes), tiles, max(obstacles.values()), obstacles)


def _quark(settings: dict[str, Any]) -> Config:
    layers = [settings.get("global_quant_config") or {}]
    for key in ("layer_quant_config", "layer_type_quant_config"):
        layers += (settings.get(key) or {}).values()
    weights = [layer["weight"] for layer in layers if layer.get("weight")]
    stages = [stage for weight in weights for stage in (weight if isinstance(weight, list) else [weight])]
    obstacles = [
        _unknown(key, {stage.get(key)}, known)
        for stage in stages
        for key, known in {
            "dtype": ("fp4", "fp8_e4m3", "fp8_e5m2"),
            "qscheme": tuple(_QUARK_AXES),
            "ch_axis": _QUARK_AXES.get(stage.get("qscheme")),
            "scale_format": (None, "e4m3", "e8m0", "float32"),
        }.items()
        if known
    ]
    if any("rot" in algorithm.get("name", "") for algorithm in settings.get("algo_config") or []):
        obstacles.append("its algo_config rotates weights")
    tiles = frozenset(tile(stage["block_size"]) for stage in stages if stage.get("block_size"))
    return Config(frozenset(["quark"]), tiles, next(filter(None, obstacles), ""))


def tile(size: Any) -> tuple[int, int]:
    rows, columns = map(int, size.split("x")) if isinstance(size, str) else size
    if not all(type(length) is int and length > 0 for length in (rows, columns)):
        raise ValueError(f"a block's size is {size!r}, but it must be two positive integers")
    return rows, columns
