"""The plug-in through which transformers loads and saves quantised layers."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from numbafp4.blocking import Blocking
from numbafp4.checkpoints import container
from numbafp4.checkpoints.modules import take_entries
from numbafp4.checkpoints.own import PARTS
from numbafp4.cpu.backend import CpuBackend
from numbafp4.ops.placement import check_compute
from numbafp4.torch.models import Quantization, check_finite, warm_up
from numbafp4.torch.surgery import Survey
from numbafp4.torch.weights import Weights
from numbafp4.transformers.saving import METHOD, OWN_SETTINGS, state_to_save


@register_quantization_config(METHOD)
class NumbaFp4Config(QuantizationConfigMixin):
    """Pass it as `quantization_config` to any `from_pretrained`, to quantise a plain model as it loads.

    Args:
        format: A block format. None quantises nothing more than the checkpoint has.
        warm_up: Whether to compile the kernels as part of loading.

    The other arguments are those of `numbafp4.torch.quantize_model`.
    """

    quant_method = METHOD

    def __init__(
        self,
        format: Any = None,
        *,
        ignore: Iterable[str] = (),
        compute_dtype: Any = torch.bfloat16,
        batch_invariant: bool = False,
        warm_up: bool = True,
        **options: Any,
    ) -> None:
        if format is None and (ignore or options):
            raise TypeError(f"{min(options, default='ignore')} is for quantising, so it needs a format")
        check_compute(compute_dtype, batch_invariant)
        self._quantization = None if format is None else Quantization(format, ignore, options)
        self._arithmetic = {"compute_dtype": compute_dtype, "batch_invariant": batch_invariant}
        self._warms_up, self._settings = warm_up, OWN_SETTINGS
        # The weights that arrive quantised, by their parameters' names.
        self._stored: dict[str, Blocking] = {}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        check_version(config_dict)
        return (cls(), kwargs) if return_unused_kwargs else cls()

    def to_dict(self) -> dict[str, Any]:
        """Return what config.json says of the saved tensors."""
        return dict(self._settings)


def check_version(settings: dict[str, Any]) -> None:
    if settings.get("version") != OWN_SETTINGS["version"]:
        raise ValueError(f"the model has format version {settings.get('version')!r}: upgrade numbafp4")


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Layers that arrive quantised are replaced before loading, and the others as their weights arrive."""

    is_trainable, is_compileable = True, True
    _survey: Survey | None = None

    def is_serializable(self, *_: Any) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        config, survey = self.quantization_config, Survey(model)
        paths = [Path(path) for path in checkpoint_files or () if str(path).endswith(".safetensors")]
        tensors = {name: tensor for path in paths for name, tensor in container.read(path).tensors.items()}
        config._stored |= {name: entry.load()._blocking for name, entry in take_entries(tensors).items()}  # type: ignore[union-attr]
        _refuse_codes(tensors.values())
        for name in config._stored.keys() - survey.targets.keys():
            raise ValueError(f"{type(model).__name__} has no layer for the quantised weight {name}")
        for module in {survey.targets[name].module for name in config._stored}:
            weights = {
                target.parameter: Weights._placeholder(
                    config._stored[target.name], model.get_parameter(target.name).dtype
                )
                for target in survey.of(module)
            }
            survey.replace(module, weights, config._arithmetic)
        self._holders = [survey.targets[name].holder for name in config._stored]
        if config._quantization:
            self._survey, self._waiting = Survey(model), defaultdict[str, dict[str, Weights]](dict)
            self._candidates = set(self._survey.targets)
            config._quantization.narrow(self._survey)

    def update_weight_conversions(self, rules: list[Any], model: Any = None) -> list[Any]:
        """A rule for a weight would also match the names of its parts, which are final."""
        names = [f"{name}.data" for name in self._holders]

        def narrowed(rule: Any) -> Any:
            if not isinstance(rule, WeightConverter) or all(
                rule.rename_source_key(name) != (name, rule.source_patterns[0]) for name in names
            ):
                return rule
            sources = [
                pattern + r"(?!s?\.(?:data|scales|global_scale|layout)$)"
                for pattern in rule._original_source_patterns
            ]
            return WeightConverter(sources, rule._original_target_patterns, rule.operations)

        return [narrowed(rule) for rule in rules]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """Ignored weights count too, since of several that come from one tensor only the first is asked."""
        return self._survey is not None and param_name in self._candidates

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._survey is None or param_name not in self._survey.targets:
            return param.element_size()
        blocking = self.quantization_config._quantization.blocking(self._survey.targets[param_name])
        return CpuBackend.prepared_size(blocking) / param.numel()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def take(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """Quantise a weight. Once its module has all of them, return their state for the loader to place."""
        config, survey = self.quantization_config, self._survey
        assert survey is not None
        target, like = survey.targets.get(name), survey.model.get_parameter_or_buffer(name)
        if weight.shape != like.shape:
            raise ValueError(
                f"{name} has shape {tuple(weight.shape)}, but the model's is {tuple(like.shape)}"
            )
        if target is None:
            return {name: weight}
        check_finite(name, weight)
        waiting, targets = self._waiting[target.module], survey.of(target.module)
        waiting[target.parameter] = config._quantization.apply(target, weight)
        if len(waiting) < len(targets):
            return {}
        state, placeholders = {}, {}
        for each in targets:
            weights = waiting[each.parameter]
            placeholders[each.parameter] = own = Weights._placeholder(weights._blocking, weights.dtype)
            for part, tensor in (*zip(PARTS, weights._parts(), strict=False), ("layout", weights.layout)):
                if part in own._buffers:  # the loader would take a new buffer for a parameter
                    setattr(own, part, tensor)
                else:
                    state[f"{each.holder}.{part}"] = tensor
        survey.replace(target.module, placeholders, config._arithmetic)
        del self._waiting[target.module]
        survey.skip(target.module, "quantised already")
        return state

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self._survey is not None and self._survey.targets:
            name = min(
                self._survey.targets,
                key=lambda name: name.rpartition(".")[2] in self._waiting[name.rpartition(".")[0]],
            )
            raise ValueError(f"the checkpoint lacks {name}: if it is to be new, name its module in ignore")
        self._survey, self.quantization_config._stored = None, {}
        for weights in model.modules():
            if isinstance(weights, Weights) and weights.device.type != "meta":
                weights._settle()
        if self.quantization_config._warms_up:
            warm_up(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state, metadata, self.quantization_config._settings = state_to_save(model)
        model._weight_conversions = []  # the names are final
        return state, metadata


class _Quantize(ConversionOps):
    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def convert(
        self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, value in input_dict.items():
            state |= self.quantizer.take(name, value[0] if isinstance(value, list) else value)
            missing_keys.discard(name)
        return state


def _refuse_codes(tensors: Iterable[container.Tensor]) -> None:
    """Transformers would cast the codes of a scheme that it does not know, as if they were values."""
    for name, dtype, shape, *_ in tensors:
        is_narrow = dtype.startswith(("F8", "F4", "U8", "I8", "U32"))
        if is_narrow and len(shape) > 1 and ("weight" in name or "_proj" in name):
            raise ValueError(
                f"{name} is quantised already: load it with numbafp4.transformers.from_pretrained"
            )


def attach(model: Any) -> None:
    """Make `save_pretrained` write a folder that loads back."""
    if isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        return
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            "another library has quantised this model: load it with numbafp4.transformers.from_pretrained"
        )
    model.hf_quantizer = Quantizer(NumbaFp4Config(warm_up=False))
    model.hf_quantizer.postprocess_model(model)
