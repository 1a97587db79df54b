"""Loading a model in one line."""

import copy
import inspect
import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

import numbafp4 as nf
from numbafp4.checkpoints import folders
from numbafp4.checkpoints.hub import local_path
from numbafp4.checkpoints.skeleton import model_class
from numbafp4.transformers.quantizer import NumbaFp4Config, check_version
from numbafp4.transformers.reading import Reading
from numbafp4.transformers.saving import METHOD

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")
_OUR_OPTIONS = {*inspect.signature(NumbaFp4Config).parameters, *inspect.signature(nf.quantize).parameters}
_LOADER_OPTIONS = (
    "dtype",
    "torch_dtype",
    "attn_implementation",
    "experts_implementation",
    "output_loading_info",
)


def from_pretrained(
    name_or_path: str | os.PathLike[str], *, format: Any = None, auto_class: Any = None, **kwargs: Any
) -> Any:
    """Load a model with its FP4 and FP8 weights packed, on numbafp4's kernels.

    A weight that the checkpoint lacks, or that the model has no place for, raises ValueError.

    Args:
        name_or_path: A Hugging Face id, or a folder of safetensors in any layout of `open_checkpoint`.
        format: A block format, to quantise the checkpoint's plain weights as they load.
        auto_class: Such as `AutoModelForCausalLM`, or a model's own class. None is the one in config.json.
        kwargs: Those of `NumbaFp4Config`; `swizzled`, as for `open_checkpoint`; and those of transformers'
            `from_pretrained`, such as `device_map` and `dtype`.
    """
    if "quantization_config" in kwargs:
        raise TypeError("give format and its options here, in place of a quantization_config")
    if "device" in kwargs:
        raise TypeError("give device_map, in place of device")
    ours = NumbaFp4Config(format, **_taken(kwargs, _OUR_OPTIONS))
    path = local_path(name_or_path, whole=True, **_taken(kwargs, _HUB_OPTIONS)) / kwargs.pop("subfolder", "")
    if folders.is_gguf(folders.entry_points(path)[0]):
        raise ValueError(f"{path} is GGUF, and only safetensors can be loaded as a model")
    folder = path if path.is_dir() else path.parent
    checkpoint = nf.open_checkpoint(path, swizzled=kwargs.pop("swizzled", None))
    options, trusts = _taken(kwargs, _LOADER_OPTIONS), kwargs.pop("trust_remote_code", False)
    if (config := kwargs.pop("config", None)) is None:
        config, kwargs = AutoConfig.from_pretrained(
            folder, return_unused_kwargs=True, trust_remote_code=trusts, **kwargs
        )
    skeleton = _skeleton(_unquantized(config), auto_class, trusts)
    reading = Reading(skeleton, checkpoint, kwargs.get("key_mapping"))
    if not reading.stored and format is None:
        raise ValueError(f"{name_or_path} has no quantised layers: give a format, such as format='nvfp4'")
    ours._stored, wants_report = reading.stored, options.pop("output_loading_info", False)
    if (folder / "generation_config.json").exists():
        kwargs.setdefault("generation_config", GenerationConfig.from_pretrained(folder))
    kwargs.pop("name_or_path", None)
    model, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=reading.state,
        quantization_config=ours,
        output_loading_info=True,
        **options | kwargs,
    )
    for key, problem in (("missing_keys", "lacks"), ("unexpected_keys", "has no place in the model for")):
        if names := sorted(report[key]):
            kind = type(model).__name__
            raise ValueError(
                f"as a {kind}, {name_or_path} {problem} {len(names)} weights, such as {names[0]}"
            )
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    return (model, report) if wants_report else model


def _taken(options: dict[str, Any], names: Any) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _unquantized(config: Any) -> Any:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", "compression_config", "quantization"):
            settings = vars(part).pop(key, None)
            if isinstance(settings, dict) and settings.get("quant_method") == METHOD:
                check_version(settings)
    return config


def _skeleton(config: Any, auto_class: Any, trusts_remote_code: bool) -> Any:
    """Build the model on the meta device, to see where its tensors go."""
    if (
        auto_class is None
        and trusts_remote_code
        and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    ):
        auto_class = AutoModelForCausalLM
    with torch.device("meta"):
        if hasattr(auto_class, "from_config"):
            model = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trusts_remote_code)
        else:
            model = (auto_class or model_class(config))._from_config(copy.deepcopy(config))
    # Building it settles some choices, such as the attention's, that the loader must make for itself.
    model.config = config if type(config) is type(model.config) else config.get_text_config(decoder=True)
    return model
