"""Turning any checkpoint into the state dict of a model with our layers. Tensors are read when asked for."""

import dataclasses
import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose

import numbafp4 as nf
from numbafp4.blocking import Blocking
from numbafp4.checkpoints.checkpoint import Checkpoint
from numbafp4.checkpoints.own import PARTS
from numbafp4.checkpoints.skeleton import converted, places_in
from numbafp4.checkpoints.sources import EXPERT
from numbafp4.ops.rows import Gathering
from numbafp4.runtime.libraries.torch import ADAPTER
from numbafp4.torch.layouts import layout_of, layout_tensor
from numbafp4.torch.surgery import Survey, Target

# These serve quantised activations and caches, which stay in floats here.
_UNUSED = re.compile(
    r"(.*_)?(comfy_quant|weight_shape|scale_input|qscale_act|bias_scale"
    r"|(input|output|activation|act_per_tensor|prob|kv?|q|v)(_global)?_(scale|zero_point|amax)(_2|_ub)?)"
)
_EXPERT_ROLES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": 2, "w2": 2}


class Unread(NamedTuple):
    """The loader treats it as a slice of a file."""

    read: Callable[[], Tensor]
    dtype: torch.dtype

    def __getitem__(self, key: Any) -> Tensor:  # type: ignore[override]
        return self.read()[key]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


@dataclasses.dataclass
class _Weight:
    """A quantised parameter, with the checkpoint's names that make it up."""

    names: list[str]
    gathering: Gathering
    is_flipped: bool


class Reading:
    """`state` is for the loader, and `stored` describes the weights in it that are quantised."""

    def __init__(self, model: Any, checkpoint: Checkpoint, key_mapping: Any) -> None:
        self._model, self._checkpoint, self._survey = model, checkpoint, Survey(model)
        self._shapes, self._rules = model.state_dict(), get_model_conversion_mapping(model, key_mapping)
        self._outlines = {name: checkpoint._outline(name) for name in checkpoint}
        self._places = places_in(model, self._shapes, checkpoint, self._rules)
        self._weights: dict[str, _Weight] = {}
        self._last: dict[str, nf.QuantizedArray] = {}
        self._decoded: list[str] = []
        self.state: dict[str, Any] = {}
        groups, experts = defaultdict(list), defaultdict(list)
        for name, place in self._places.items():
            is_placed = place.name in self._shapes
            if checkpoint._entries[name].is_module:
                self._take_as_it_is(name, name if name in self._shapes else place.name)
            elif _UNUSED.fullmatch(name.rpartition(".")[2]) and (place.converter or not is_placed):
                continue
            elif not is_placed and (expert := EXPERT.fullmatch(name)) and expert[2] in _EXPERT_ROLES:
                experts[expert[1], _EXPERT_ROLES[expert[2]] == 2].append(name)
            else:
                groups[place.name if is_placed else name].append(name)
        for names in groups.values():
            self._take_group(names)
        for (module, is_down), names in experts.items():
            self._take_experts(module, is_down, names)
        self._finish()

    def _is_quantized(self, names: list[str]) -> bool:
        return all(isinstance(self._outlines[name], nf.QuantizedArray) for name in names)

    def _take_as_it_is(self, name: str, parameter: str) -> None:
        if not self._take([name], {parameter: self._numbered([name])[name]}):
            raise ValueError(f"{type(self._model).__name__} has no layer for the quantised weight {name}")

    def _take_group(self, names: list[str]) -> None:
        """Take the tensors that the loader makes one or more parameters of."""
        place = self._places[names[0]]
        if place.name in self._shapes and self._is_quantized(names):
            operations = place.converter.operations if place.converter else []
            if any(not isinstance(operation, Transpose) for operation in operations):
                if self._take(names, converted(self._model, self._places, self._numbered(names))):
                    return
            elif self._take_alone(names[0], place.name, bool(operations)):
                return
        for name in names:
            self._leave(name, name, functools.partial(self._floats, name))

    def _take_alone(self, name: str, parameter: str, may_be_transposed: bool) -> bool:
        """Blocks run along the inputs, which tells which way a weight lies. Those of `fp8` tell nothing."""
        q, target = self._outlines[name], self._survey.targets.get(parameter)
        assert isinstance(q, nf.QuantizedArray)
        if target is None or q.ndim < 2:
            return False
        is_open = (
            q.format.scale is None
            and q.data.flags.c_contiguous
            and (may_be_transposed or target.is_transposed)
        )
        if is_open and q.shape[-1] == q.shape[-2] and may_be_transposed:
            return False
        is_flipped = is_open and (q.shape != target.shape or q.shape[-1] == q.shape[-2])
        return self._take([name], {parameter: self._numbered([name], is_flipped)[name]}, is_flipped)

    def _take_experts(self, module: str, is_down: bool, names: list[str]) -> None:
        """Stack a matrix for each expert, for a model whose loader has no rule to do so."""
        parameter = f"{module}.{'down_proj' if is_down else 'gate_up_proj'}"
        target = self._survey.targets.get(
            places_in(self._model, self._shapes, [parameter], self._rules)[parameter].name
        )
        names = sorted(names, key=lambda name: (int(name.split(".")[-3]), _EXPERT_ROLES[name.split(".")[-2]]))
        if target is None or len(names) != target.shape[0] * (2 - is_down):
            for name in names:
                self._leave(name, name, functools.partial(self._floats, name))
            return

        def stacked(matrices: list[Tensor]) -> Tensor:
            return torch.cat(matrices).unflatten(0, (target.shape[0], -1))

        def floats() -> Tensor:
            stack = stacked([self._floats(name) for name in names])
            return stack.mT.contiguous() if target.is_transposed else stack

        if not self._is_quantized(names) or not self._take(
            names, {target.name: stacked([*self._numbered(names).values()])}
        ):
            self._leave(target.name, names[0], floats)

    def _numbered(self, names: list[str], is_flipped: bool = False) -> dict[str, Tensor]:
        """Return stand-ins of two columns, whose values number the rows, to show where those end up."""
        numbered, count = {}, 0
        for name, q in zip(names, self._sources(names, is_flipped, self._outlines), strict=True):
            rows = q._blocking.matrices * q._blocking.rows
            numbered[name] = torch.arange(2 * count, 2 * (count + rows)).reshape(*q._blocking.shape[:-1], 2)
            count += rows
        return numbered

    def _sources(self, names: list[str], is_flipped: bool, values: Any) -> list[nf.QuantizedArray]:
        return [_flipped(values[name]) if is_flipped else values[name] for name in names]

    def _take(self, names: list[str], results: dict[str, Tensor], is_flipped: bool = False) -> bool:
        """Keep the results quantised, if each is whole rows of the sources and fits a layer of ours."""
        sources, found = self._sources(names, is_flipped, self._outlines), {}
        for parameter, numbers in results.items():
            target = self._survey.targets.get(parameter)
            if (
                target is None
                or numbers.shape != (*target.shape[:-1], 2)
                or (numbers[..., 1] != numbers[..., 0] + 1).any()
            ):
                return False
            try:
                found[parameter] = _Weight(
                    names, Gathering(sources, numbers[..., 0].numpy() // 2), is_flipped
                )
            except ValueError:
                return False
            if found[parameter].gathering.blocking.shape != target.shape:
                return False
        self._weights |= found
        return True

    def _leave(self, parameter: str, name: str, read: Callable[[], Tensor]) -> None:
        value = self._outlines[name]
        if isinstance(value, nf.QuantizedArray) and self._places[name].name in self._shapes:
            self._decoded.append(name)
        self.state[parameter] = Unread(read, _dtype_of(value))

    def _floats(self, name: str) -> Tensor:
        value = self._checkpoint[name]
        return self._tensor(
            nf.dequantize(value, device="cpu") if isinstance(value, nf.QuantizedArray) else value
        )

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = ADAPTER.from_numpy(np.array(array, order="C"))
        self._checkpoint._release()
        return tensor

    def _part(self, parameter: str, part: str) -> Tensor:
        """The loader asks for a weight's parts one after another."""
        if parameter not in self._last:
            weight, self._last = self._weights[parameter], {}
            self._last[parameter] = weight.gathering.take(
                self._sources(weight.names, weight.is_flipped, self._checkpoint)
            )
        return self._tensor(getattr(self._last[parameter], part))

    def _finish(self) -> None:
        self.stored: dict[str, Blocking] = {
            name: weight.gathering.blocking for name, weight in self._weights.items()
        }
        for parameter, blocking in self.stored.items():
            target: Target = self._survey.targets[parameter]
            for other in self._survey.of(target.module):
                if other.name not in self.stored:
                    raise ValueError(
                        f"{parameter} is quantised, but {other.name} is missing or cannot be held so"
                    )
            for part, (_, dtype) in zip(PARTS, blocking.parts, strict=False):
                read = functools.partial(self._part, parameter, part)
                self.state[f"{target.holder}.{part}"] = Unread(read, getattr(torch, dtype.name))
            self.state[f"{target.holder}.layout"] = layout_tensor(layout_of(blocking))
        if self._decoded:
            count, first = len(self._decoded), self._decoded[0]
            warnings.warn(
                f"{count} quantised weights, such as {first}, fit no layer of ours and are decoded to floats",
                stacklevel=4,
            )


def _dtype_of(value: Any) -> torch.dtype:
    return torch.float32 if isinstance(value, nf.QuantizedArray) else getattr(torch, value.dtype.name)


def _flipped(q: nf.QuantizedArray) -> nf.QuantizedArray:
    """Return a view of an `fp8` array with its last two axes swapped. Its blocks have no direction."""
    old = q._blocking
    block = q.block if q.block == "tensor" else (old.block_columns, old.block_rows)
    return nf.QuantizedArray(q.format, q.data.mT, q.scales.mT, block=block)
