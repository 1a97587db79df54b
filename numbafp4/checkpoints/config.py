"""What a model's config says of its quantisation."""

from pathlib import Path
from typing import Any, NamedTuple

from numbafp4.checkpoints.files import read_object


class Config(NamedTuple):
    """`schemes` are its `quant_method`, or compressed-tensors' formats. With none, names must decide."""

    schemes: frozenset[str] = frozenset()
    tiles: frozenset[tuple[int, int]] = frozenset()
    obstacle: str = ""  # what keeps stored weights from being the model's own


def quantisation_of(model: dict[str, Any]) -> Any:
    """The settings, wherever a config.json keeps them."""
    for part in (model, model.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(part, dict) and part.get(key):
                return part[key]
    return None


def read_config(folder: Path) -> Config:
    path, modelopt = folder / "config.json", folder / "hf_quant_config.json"
    settings = quantisation_of(read_object(path)) if path.exists() else None
    if settings is None:
        return Config(frozenset(["modelopt"])) if modelopt.exists() else Config()
    try:
        return _parsed(settings)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"the quantization_config of {path} is malformed: {error}") from None


def _parsed(settings: dict[str, Any]) -> Config:
    method = settings.get("quant_method") or (settings.get("producer") or {}).get("name") or "no quant_method"
    method = "modelopt" if method.lower().startswith("modelopt") else method.lower()
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
    sizes = [
        settings.get("weight_block_size"),
        *[(group.get("weights") or {}).get("block_structure") for group in groups],
    ]
    tiles = frozenset(_tile(size) for size in sizes if size)
    if method != "compressed-tensors":
        return Config(frozenset([method]), tiles)
    formats = {str(format) for part in (settings, *groups) if (format := part.get("format"))}
    obstacle = "its transform_config rotates weights" if settings.get("transform_config") else ""
    return Config(frozenset(formats or [method]), tiles, obstacle)


def _tile(size: Any) -> tuple[int, int]:
    rows, columns = map(int, size.split("x")) if isinstance(size, str) else size
    if not all(type(length) is int and length > 0 for length in (rows, columns)):
        raise ValueError(f"a block's size is {size!r}, but it must be two positive integers")
    return rows, columns
