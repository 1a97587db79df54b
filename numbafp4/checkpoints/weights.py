"""Telling which tensors make up a quantised weight, and refusing those that no known layout explains."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping

from numbafp4.checkpoints.config import Config
from numbafp4.checkpoints.container import FLOATS, Tensor
from numbafp4.checkpoints.entries import Entry, unreadable
from numbafp4.checkpoints.layouts import LAYOUTS, Parts
from numbafp4.quantized import QuantizedArray

# Those of the known layouts, and then some that change a weight's meaning in others.
_SUFFIX = re.compile(
    r"(.+?)(_packed|_global_scale|_scale|_scale_2|_scale_inv|[._]blocks|[._]scales"
    r"|_zero_point|_offset|_g_idx|\.absmax|\._data|\._scale)",
    re.DOTALL,
)
# Other schemes keep these beside a module's weight.
_FOREIGN = ("qweight", "W_q", "scales", "scale", "scale_weight", "qscale_weight", "pre_quant_scale", "SCB")


def entries_of(tensors: Mapping[str, Tensor], config: Config) -> dict[str, Entry]:
    groups, entries = _groups(tensors), {}
    members = {part.name: name for name, parts in groups.items() for part in parts.values()}
    expects_scales = bool(config.schemes or groups)
    for name, tensor in tensors.items():
        if name in members:
            name = members[name]
            entries[name] = Entry(functools.partial(_joined, name, groups[name], tensors, config))
        elif _is_coded(tensor) and (name.endswith("qweight") or _foreign(name, tensors)):
            entries[name] = unreadable(f"it is quantised by an unknown scheme{_named(config)}")
        elif _is_coded(tensor) and _may_be_weight(tensor) and expects_scales:
            entries[name] = Entry(functools.partial(_joined, name, {"": tensor}, tensors, config))
        else:
            entries[name] = Entry(tensor.array)
    return entries


def _is_coded(tensor: Tensor) -> bool:
    return tensor.dtype not in (*FLOATS, "BOOL", "C64") and len(tensor.shape) > 1


def _may_be_weight(tensor: Tensor) -> bool:
    """Stacks of experts have names of their own."""
    is_narrow = tensor.dtype[0] == "F" or tensor.dtype in ("U8", "I8")
    return tensor.name.endswith("weight") or (is_narrow and len(tensor.shape) == 3)


def _groups(tensors: Mapping[str, Tensor]) -> dict[str, Parts]:
    """Names such as `layer_scale` are common, so a group must be of a weight, or hold codes."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if split := _SUFFIX.fullmatch(name):
            groups[split[1]][split[2]] = tensor
            if split[1] in tensors:
                groups[split[1]][""] = tensors[split[1]]
    return {
        name: parts
        for name, parts in groups.items()
        if name.rpartition(".")[2] == "weight"
        or any(_is_coded(part) and part.dtype[0] in "UF" for part in parts.values())
    }


def _foreign(name: str, tensors: Mapping[str, Tensor]) -> str | None:
    module, dot, last = name.rpartition(".")
    others = (module + dot + other for other in _FOREIGN if last in ("weight", "W_q"))
    return next((other for other in others if other in tensors), None)


def _named(config: Config) -> str:
    return f" (the config has {', '.join(sorted(config.schemes))})" if config.schemes else ""


def _joined(name: str, parts: Parts, tensors: Mapping[str, Tensor], config: Config) -> QuantizedArray:
    if obstacle := config.obstacle or (
        _foreign(name, tensors) and f"it also has {_foreign(name, tensors)!r}"
    ):
        raise ValueError(f"it is quantised by an unknown scheme: {obstacle}")
    if "_zero_point" in parts and not parts["_zero_point"].bytes().any():
        parts = {suffix: part for suffix, part in parts.items() if suffix != "_zero_point"}
    allowed = [
        layout for layout in LAYOUTS if not config.schemes or config.schemes.intersection(layout.schemes)
    ]
    partial = [layout for layout in allowed if layout.agrees_with(parts)]
    for layout in partial:
        if len(layout.dtypes) == len(parts):
            return layout.join(parts, config)
    if partial:
        missing = [
            " and ".join(repr(name + s) for s in layout.dtypes if s not in parts) for layout in partial
        ]
        raise ValueError(f"a tensor is missing: it needs {', or '.join(dict.fromkeys(missing))}")
    found = ", ".join(f"{part.name!r} ({part.dtype})" for part in parts.values())
    raise ValueError(f"it is quantised by an unknown scheme{_named(config)}, with the tensors {found}")
