"""The tensors that `save_pretrained` writes: a standard layout if one can hold the model, or else our own."""

import copy
import importlib.util
import json
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from numbafp4.checkpoints import declaration
from numbafp4.checkpoints.container import DTYPES
from numbafp4.checkpoints.export import STYLES
from numbafp4.checkpoints.fusion import fused_groups
from numbafp4.checkpoints.modules import MULTIPLIERS
from numbafp4.checkpoints.own import PARTS
from numbafp4.checkpoints.selection import module_of
from numbafp4.checkpoints.skeleton import UnavailableError, lacking, places_in
from numbafp4.torch.adopted import LLAMA_4, AdoptedExperts
from numbafp4.torch.layouts import Stored
from numbafp4.torch.modules import Linear
from numbafp4.torch.weights import Weights

METHOD = "numbafp4"
OWN_SETTINGS: dict[str, Any] = {"quant_method": METHOD, "version": 1}
# What files call an expert's gate, up and down projections.
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))

Saved = tuple[dict[str, Tensor], dict[str, str], dict[str, Any]]


def state_to_save(model: Any) -> Saved:
    """Return the tensors, the files' metadata, and the `quantization_config`."""
    saving = _Saving(model)
    return saving.as_gpt_oss() or saving.as_compressed_tensors() or saving.as_our_own()


class _Saving:
    def __init__(self, model: Any) -> None:
        self.model, self.state = model, model.state_dict()
        modules = dict(model.named_modules(remove_duplicate=False))
        self.layers = {
            name: module for name, module in modules.items() if isinstance(module, Linear | AdoptedExperts)
        }
        self.held = {name: module for name, module in modules.items() if isinstance(module, Weights)}
        self.others = {
            name for name, module in modules.items() if isinstance(module, torch.nn.Linear)
        } - self.layers.keys()
        self.plain = {
            name: tensor for name, tensor in self.state.items() if name.rpartition(".")[0] not in self.held
        }
        # The state that the stock model would have.
        self.names = dict.fromkeys([*self.plain, *(name.removesuffix("s") for name in self.held)])
        self.rules = get_model_conversion_mapping(model)
        rules = get_model_conversion_mapping(model, add_legacy=False)[::-1]
        self.undoing = [
            rule.reverse_transform()
            for rule in rules
            if isinstance(rule, loading.WeightRenaming) and not isinstance(rule, loading.PrefixChange)
        ]
        blockings = [weights._blocking for weights in self.held.values()]
        self.format: Any = blockings[0].format if blockings else None
        self.is_standard = (
            bool(blockings)
            and all(name.rpartition(".")[0] in self.layers for name in self.held)
            and not any(tensor.is_meta for tensor in self.state.values())
            and all(
                (b.format, b.block, b.hadamard, b.bands) == (self.format, b.format.block, False, 1)
                and b.format in STYLES
                and b.columns % b.block_columns == 0
                for b in blockings
            )
        )

    def as_our_own(self) -> Saved:
        held = {name: tensor for name, tensor in self.state.items() if name not in self.plain}
        return self._floats(renames=False) | held, {}, OWN_SETTINGS

    def as_gpt_oss(self) -> Saved | None:
        """Its layout has experts in MXFP4, and everything else in floats."""
        is_whole = all(isinstance(layer, AdoptedExperts) for layer in self.layers.values())
        if not (
            self.is_standard
            and is_whole
            and self.model.config.model_type == "gpt_oss"
            and self.format.name == "mxfp4"
        ):
            return None
        state = self._floats(renames=False)
        for name in self.held:
            data, scales, _ = self._parts(name)
            state |= {f"{name}_blocks": data.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
        unconverted = {name.rpartition(".")[0] for name in self.plain if name.endswith(".experts.down_proj")}
        return (
            state,
            {},
            {"quant_method": "mxfp4", "modules_to_not_convert": sorted(self.others | unconverted)},
        )

    def as_compressed_tensors(self) -> Saved | None:
        if not self.is_standard or self.format is None:
            return None
        matrices: dict[str, Stored] = {}
        for name, layer in self.layers.items():
            found = self._of_linear(name) if isinstance(layer, Linear) else self._of_experts(name, layer)
            if layer._was_transposed or not found:
                return None
            matrices |= found
        # In such a folder, transformers looks for Llama 4's experts as Linear layers.
        if any(type(module).__name__ == LLAMA_4 for module in self.model.modules()):
            return None
        state, style, exact = self._floats(renames=True), STYLES[self.format], {}
        for name, (data, scales, multiplier) in matrices.items():
            state[name + style.suffix] = data.view(getattr(torch, DTYPES[style.data_dtype].name))
            state[f"{name}_scale"] = scales.view(getattr(torch, DTYPES[style.scale_dtype].name))  # type: ignore[union-attr]
            if multiplier is not None:
                state[f"{name}_global_scale"] = divisor = (1 / multiplier.cpu()).reshape(1)
                if not divisor.isfinite():
                    return None
                if np.float32(1) / divisor.numpy()[0] != multiplier.item():
                    exact[name] = multiplier.item()
        linears = {name for name, layer in self.layers.items() if isinstance(layer, Linear)}
        chosen = declaration.with_servers_names({*map(module_of, matrices), *linears})
        others = {
            "lm_head",
            *self.others,
            *(module_of(self._in_files(f"{name}.weight")) for name in self.others),
        }
        settings = declaration.compressed_tensors(self.format, style.name, chosen, others - chosen)
        for decodes in (True, False):
            if self._is_loadable(state, settings | {"dequantize": decodes}):
                _warn_of_fused_scales(matrices)
                return (
                    state,
                    {MULTIPLIERS: json.dumps(exact)} if exact else {},
                    settings | {"dequantize": decodes},
                )
        return None

    def _is_loadable(self, state: dict[str, Tensor], settings: dict[str, Any]) -> bool:
        """Transformers can take some models' packed weights only if it decodes them late, or not at all."""
        if not all(map(importlib.util.find_spec, ("accelerate", "compressed_tensors"))):
            return True
        config = copy.deepcopy(self.model.config)
        config.quantization_config = settings
        try:
            return not lacking(type(self.model), config, state)
        except UnavailableError:
            return False

    def _parts(self, holder: str) -> Stored:
        return Stored(*[self.state.get(f"{holder}.{part}") for part in PARTS])

    def _place(self, name: str) -> Any:
        return places_in(self.model, self.names, [name], self.rules)[name]

    def _in_files(self, name: str) -> str:
        """Return the name that the model's published files have, which is what servers know."""
        published = loading.apply_renamings(name, self.undoing)
        return published if self._place(published)[:2] == (name, None) else name

    def _of_linear(self, module: str) -> dict[str, Stored]:
        name = self._in_files(f"{module}.weight")
        place = self._place(name)
        return {name: self._parts(f"{module}.weights")} if place.takes_parts and not place.converter else {}

    def _of_experts(self, module: str, experts: AdoptedExperts) -> dict[str, Stored]:
        """Transformers reads them in MXFP4 alone, and only where it stacks a matrix for each expert."""
        stacks = [f"{module}.{experts._first}"] * (1 + (experts._first == "gate_up_proj")) + [
            f"{module}.down_proj"
        ]
        for projections in _PROJECTIONS if self.format and self.format.name == "mxfp4" else ():
            names = [
                loading.apply_renamings(f"{module}.{expert}.{projection}.weight", self.undoing)
                for expert in range(experts.num_experts)
                for projection in projections[-len(stacks) :]
            ]
            if [self._place(name).name for name in names[: len(stacks)]] == stacks:
                first, down = self._parts(stacks[0]), self._parts(stacks[-1])
                data, scales = (
                    _matrices(a, b, len(stacks) - 1) for a, b in zip(first[:2], down[:2], strict=True)
                )
                return dict(zip(names, map(Stored, data, scales), strict=True))
        return {}

    def _floats(self, renames: bool) -> dict[str, Tensor]:
        """Return the other tensors. Those that the loader would rearrange even by these names are undone."""
        places = places_in(self.model, self.names, self.plain, self.rules)
        rearranged = {name: tensor for name, tensor in self.plain.items() if places[name].converter}
        self.model._weight_conversions = None
        state = loading.revert_weight_conversion(self.model, rearranged)
        tied = {*self.model.all_tied_weights_keys, *self.model.all_tied_weights_keys.values()}
        for name in self.plain.keys() - rearranged.keys():
            state[self._in_files(name) if renames and name not in tied else name] = self.plain[name]
        return state


def _matrices(first: Any, down: Any, parts: int) -> list[Tensor]:
    """Return each expert's projections in turn. They are copies, since saved tensors may share no memory."""
    return [
        matrix.clone() for own, last in zip(first, down, strict=True) for matrix in (*own.chunk(parts), last)
    ]


def _warn_of_fused_scales(matrices: dict[str, Stored]) -> None:
    scales = {
        name: parts.global_scale.item() for name, parts in matrices.items() if parts.global_scale is not None
    }
    for group in fused_groups({module_of(name): name for name in scales}):
        if len({scales[name] for name in group}) > 1:
            warnings.warn(
                f"vLLM and SGLang need one global scale for {' and '.join(map(module_of, group))}, and these "
                "have their own. For those servers, write the model with `numbafp4 quantize`",
                stacklevel=6,
            )
            return
