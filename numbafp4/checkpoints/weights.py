"""Telling which tensors make up a quantised weight, and refusing those that no known layout explains."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from numbafp4.checkpoints.config import Config
from numbafp4.checkpoints.container import FLOATS, File, Tensor
from numbafp4.checkpoints.entries import Entry, unreadable
from numbafp4.checkpoints.joining import join
from numbafp4.checkpoints.layouts import LAYOUTS, Parts, layouts_with
from numbafp4.checkpoints.marks import Marks
from numbafp4.quantized import QuantizedArray

# Those of the known layouts, and some that change a weight's meaning in others. The longest come first.
_PATTERNS = sorted(
    {pattern for layout in LAYOUTS for pattern in layout.dtypes} - {"*"}
    | {"*_zero_point", "_*_zero_point", "*_offset", "*_g_idx", "*.absmax", "*._data", "*._scale", "*:qdata"},
    key=lambda pattern: (-len(pattern), pattern),
)
_ENDINGS = tuple(pattern.rpartition("*")[2] for pattern in _PATTERNS)
# What may stand beside a quantised weight: biases, routing tables, and the scales of activations.
_HARMLESS = re.compile(
    r"(.*_)?(bias(_vl|_scale)?|tid2eid|comfy_quant|weight_shape|scale_input|qscale_act"
    r"|(input|output|activation|act_per_tensor|prob|kv?|q|v)(_global)?_(scale|zero_point|amax)(_2|_ub)?)"
)
# Beside codes, these show that a scheme is at work, even with no config.
_TELLTALE = re.compile(r"^weight|scale|quant|zero|SCB")


def entries_of(
    tensors: Mapping[str, Tensor], config: Config, files: Sequence[File] = (), swizzled: bool | None = None
) -> dict[str, Entry]:
    """Give an entry for each weight and each other tensor. `files` are those that hold the tensors."""
    groups, marks, entries = _groups(tensors), Marks(tensors, config, files, swizzled), {}
    members = {part.name: name for name, parts in groups.items() for part in parts.values()}
    loose = defaultdict(list)
    for name in tensors.keys() - members.keys():
        loose[name.rpartition(".")[0]].append(name)
    for name, tensor in tensors.items():
        name = members.get(name, name)
        if name in entries:
            continue
        strangers = _strangers(name, loose) if name in groups or _may_be_codes(tensor) else []
        if name not in groups and _is_coded(tensor) and name.endswith(("qweight", "W_q")):
            entries[name] = unreadable(f"it is quantised by an unknown scheme{_named(config)}")
        elif name in groups or _lacks_scales(tensor, strangers, marks, bool(config.schemes or groups)):
            load = functools.partial(_joined, name, groups.get(name, {"*": tensor}), strangers, marks)
            entries[name] = Entry(load, outline=functools.partial(load, is_outline=True))
        else:
            entries[name] = Entry(tensor.array)
    return entries


def _is_coded(tensor: Tensor) -> bool:
    return tensor.dtype not in (*FLOATS, "BOOL", "C64") and len(tensor.shape) > 1


def _may_be_codes(tensor: Tensor) -> bool:
    """Stacks of experts have names of their own."""
    is_narrow = tensor.dtype[0] == "F" or tensor.dtype in ("U8", "I8")
    return _is_coded(tensor) and (tensor.name.endswith("weight") or (is_narrow and len(tensor.shape) == 3))


def _lacks_scales(tensor: Tensor, strangers: list[str], marks: Marks, expects_scales: bool) -> bool:
    if not _may_be_codes(tensor):
        return False
    if marks.is_comfy(tensor):  # it merely casts the FP8 weights of layers that it does not list
        expects_scales = not tensor.dtype.startswith("F8") or marks.lists(tensor)
    return expects_scales or any(_TELLTALE.search(name.rpartition(".")[2]) for name in strangers)


@functools.lru_cache(maxsize=4096)
def _readings(ending: str) -> list[tuple[str, str]]:
    """Give each pattern that the last two words of a name match, with those words in the weight's name."""
    found = []
    for pattern in _PATTERNS:
        expression = re.escape(pattern).replace(r"\*", "([^.]+)")
        if match := re.fullmatch(rf"(|[^.]*\.){expression}", ending):
            found.append((pattern, match[1] + (match[2] if "*" in pattern else "weight")))
    return found


def _groups(tensors: Mapping[str, Tensor]) -> dict[str, Parts]:
    """Names such as `layer_scale` are common, so a group must be of a weight, or hold codes."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not name.endswith(_ENDINGS):
            continue
        ending = ".".join(name.rsplit(".", 2)[-2:])
        readings = [(pattern, name.removesuffix(ending) + owner) for pattern, owner in _readings(ending)]
        # A norm may have a `weight` and a `scale`, so the bare words count only beside codes.
        readings = [
            (pattern, owner)
            for pattern, owner in readings
            if "*" in pattern or (owner in tensors and ("weight" in pattern or _is_coded(tensors[owner])))
        ]
        if readings:
            pattern, owner = max(readings, key=lambda reading: reading[1] in tensors)
            groups[owner][pattern] = tensor
            if owner in tensors:
                groups[owner]["*"] = tensors[owner]
    return {
        name: parts
        for name, parts in groups.items()
        if name.rpartition(".")[2] == "weight"
        or any(
            _is_coded(part)
            and (part.dtype[0] in "UF" or parts.keys() & {"_*_qdata", "*:qdata", "*_scale_inv"})
            for part in parts.values()
        )
    }


def _strangers(name: str, loose: Mapping[str, list[str]]) -> list[str]:
    """List the tensors that belong with a weight, but that no layout has a place for."""
    module, _, own = name.rpartition(".")
    found = list(loose.get(name, ()))
    for other in loose.get(module, ()):
        last = other.rpartition(".")[2]
        # All that a layer holds concerns its weight. A model, or a stack of experts, holds other things too.
        belongs = own == "weight" and bool(module or _TELLTALE.search(last))
        if (belongs or last.lstrip("_").startswith(f"{own}_")) and not _HARMLESS.fullmatch(last):
            found.append(other)
    return sorted(set(found) - {name})


def _named(config: Config) -> str:
    names = sorted(config.schemes - {"modelopt:transposed"})
    return f" (the config has {', '.join(names)})" if names else ""


def _joined(
    name: str, parts: Parts, strangers: list[str], marks: Marks, is_outline: bool = False
) -> QuantizedArray:
    config = marks.config_for(name, parts)
    if obstacle := config.obstacle_for(name) or (strangers and f"it also has {strangers[0]!r}"):
        raise ValueError(f"it is quantised by an unknown scheme: {obstacle}")
    if "*_zero_point" in parts and not parts["*_zero_point"].bytes().any():
        parts = {pattern: part for pattern, part in parts.items() if pattern != "*_zero_point"}
    partial = layouts_with(
        frozenset((pattern, part.dtype) for pattern, part in parts.items()), config.schemes
    )
    errors = []
    for layout in partial:
        if len(layout.dtypes) == len(parts):
            try:
                return join(layout, parts, config, is_outline)
            except ValueError as error:
                errors.append(str(error))
    if errors:
        raise ValueError("; ".join(dict.fromkeys(errors)))
    if partial:
        module, dot, own = name.rpartition(".")
        missing = [
            " and ".join(repr(module + dot + p.replace("*", own)) for p in layout.dtypes if p not in parts)
            for layout in partial
            if own != "weight" or "*_weight_scale" not in layout.dtypes
        ]
        raise ValueError(f"a tensor is missing: it needs {', or '.join(dict.fromkeys(missing))}")
    found = ", ".join(f"{part.name!r} ({part.dtype})" for part in parts.values())
    raise ValueError(f"it is quantised by an unknown scheme{_named(config)}, with the tensors {found}")
