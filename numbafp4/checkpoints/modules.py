"""Reading what `numbafp4.torch`'s modules leave in a file, and what `save_pretrained` adds to its header."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from numbafp4.checkpoints.container import File, Tensor
from numbafp4.checkpoints.entries import Entry
from numbafp4.checkpoints.files import parse_object
from numbafp4.checkpoints.own import PARTS
from numbafp4.formats import from_stored
from numbafp4.quantized import QuantizedArray

# Global scales by their weights' names, where a layout stores a divisor that does not invert to them.
MULTIPLIERS = "numbafp4.multipliers"


def take_entries(tensors: dict[str, Tensor]) -> dict[str, Entry]:
    """Take out the state of each `Weights`. That of a Linear layer is named as its `weight`."""
    entries = {}
    for name in [name for name in tensors if name.rpartition(".")[2] == "layout"]:
        prefix = name.removesuffix("layout")
        if tensors[name].dtype == "U8" and f"{prefix}data" in tensors:
            layout = tensors.pop(name)
            parts = [tensors.pop(prefix + part) for part in PARTS if prefix + part in tensors]
            own = prefix[:-2] if f".{prefix}".endswith(".weights.") else prefix[:-1]
            entries[own] = Entry(functools.partial(_joined, layout, parts), is_module=True)
    return entries


def _joined(layout: Tensor, parts: list[Tensor]) -> QuantizedArray:
    record = parse_object(layout.bytes().tobytes(), repr(layout.name))
    record.pop("bands", None)
    if len(parts) < 2 or record.keys() != {"format", "shape", "axis", "block", "hadamard"}:
        raise ValueError("its scales are missing, or its layout is malformed")
    return QuantizedArray(from_stored(record.pop("format")), *[part.array() for part in parts], **record)


def with_exact_scales(entries: Mapping[str, Entry], files: Sequence[File]) -> dict[str, Entry]:
    exact: dict[str, float] = {}
    for file in files:
        exact |= parse_object(file.metadata.get(MULTIPLIERS, "{}"), f"the metadata of {file.path}")
    return {
        name: Entry(functools.partial(_rescaled, entry, exact[name])) if name in exact else entry
        for name, entry in entries.items()
    }


def _rescaled(entry: Entry, multiplier: float) -> QuantizedArray | np.ndarray:
    """Another program may have changed the tensors and kept the header, and then the tensors are right."""
    q = entry.load()
    if not isinstance(q, QuantizedArray) or q.global_scale is None:
        return q
    is_near = np.allclose(q.global_scale, multiplier, rtol=2**-22, atol=0)
    return q._with([q.data, q.scales, multiplier], q.shape) if is_near else q
