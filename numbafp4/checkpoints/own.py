"""Our own files: safetensors, with a record in the metadata of what their tensors make up."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from numbafp4.checkpoints.container import DTYPES, METADATA, File
from numbafp4.checkpoints.entries import Entry
from numbafp4.checkpoints.files import parse_object, whole_file
from numbafp4.checkpoints.writer import Slot, Writer
from numbafp4.formats import from_stored, is_built_in, to_stored
from numbafp4.quantized import QuantizedArray
from numbafp4.runtime.context import Operand, to_host

# Version 2 adds global scales for bands of rows, and version 3 more formats. A file takes the lowest it can.
KEY, _VERSIONS = "numbafp4", (1, 2, 3)
PARTS = ("data", "scales", "global_scale")
# Every release of safetensors that is supported opens these.
_NAMES = {dtype: name for name, dtype in DTYPES.items() if name != "C64" and "FNUZ" not in name}


def save_checkpoint(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Write one safetensors file, from which `open_checkpoint` gives back every tensor exactly.

    The file appears whole or not at all, in place of any that was there.

    Args:
        path: The file, in a folder that exists.
        tensors: From names to QuantizedArrays or arrays, on any device, of any dtype without objects.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a mapping from names to arrays, not a {type(tensors).__name__}")
    operands: dict[str, Operand] = {}
    record: dict[str, Any] = {"version": 1, "tensors": {}}
    for name, value in tensors.items():
        if not isinstance(name, str) or name == METADATA or any("\ud800" <= c <= "\udfff" for c in name):
            raise ValueError(f"a tensor's name must be text other than {METADATA!r}, not {name!r}")
        if isinstance(value, QuantizedArray):
            parts = {operand.name: operand for operand in value._operands(name)}
            record["tensors"][name] = describe(value)
            record["version"] = max(record["version"], _version_for(value))
        else:
            parts = {name: Operand(value, f"tensors[{name!r}]")}
        if clash := parts.keys() & operands.keys():
            raise ValueError(f"two tensors would be stored as {min(clash)!r}: rename one")
        operands |= parts
    if clash := record["tensors"].keys() & operands.keys():
        raise ValueError(f"{min(clash)!r} names both a QuantizedArray and a part of another: rename one")
    slots = {name: _slot(name, operand, record) for name, operand in operands.items()}
    with whole_file(Path(path)) as file:
        writer = Writer(file, slots, {KEY: json.dumps(record)})
        for name, operand in operands.items():
            writer.write(name, to_host(operand))


def _version_for(q: QuantizedArray) -> int:
    is_first = is_built_in(q.format) and q.format.name.startswith(("mxfp", "nvfp", "fp8"))
    has_bands = q._blocking.bands > 1
    return 3 if not is_first or (has_bands and q.axis != q.ndim - 1) else 1 + has_bands


def describe(q: QuantizedArray) -> dict[str, Any]:
    """Return the constructor's arguments other than the parts, for JSON."""
    return {
        "format": to_stored(q.format),
        "shape": q.shape,
        "axis": q.axis,
        "block": q.block,
        "hadamard": q.hadamard,
    }


def _slot(name: str, operand: Operand, record: dict[str, Any]) -> Slot:
    """An array of a dtype that safetensors lacks is stored as its bytes."""
    dtype, shape = operand.view.dtype, operand.view.shape
    if dtype in _NAMES:
        return Slot(_NAMES[dtype], shape)
    spelling = (
        dtype.name if hasattr(ml_dtypes, dtype.name) else None if dtype.hasobject else dtype_to_descr(dtype)
    )
    if spelling is None or _dtype_from(json.loads(json.dumps(spelling))) != dtype:
        raise TypeError(f"{operand.name} has dtype {dtype}, which cannot be stored without pickling")
    record.setdefault("arrays", {})[name] = {"dtype": spelling, "shape": shape}
    return Slot("U8", (operand.view.nbytes,))


def _dtype_from(spelling: Any) -> np.dtype:
    return descr_to_dtype(spelling)


def entries_of(file: File) -> dict[str, Entry]:
    record = parse_object(file.metadata[KEY], f"the {KEY} metadata of {file.path}")
    if (version := record.get("version")) not in _VERSIONS or type(version) is not int:
        raise ValueError(
            f"{file.path} has format version {version!r}, but this release reads 1 to 3: upgrade numbafp4"
        )
    quantized, arrays = record.get("tensors"), record.get("arrays", {})
    if not isinstance(quantized, dict) or not isinstance(arrays, dict):
        raise ValueError(f"the {KEY} metadata of {file.path} is malformed")
    if clash := quantized.keys() & file.tensors.keys():
        raise ValueError(f"{min(clash)!r} names both a QuantizedArray and a tensor of {file.path}")
    owners = {f"{name}.{part}": name for name, own in quantized.items() for part in _parts_of(own)}
    entries = {}
    for name in (*[owners.get(name, name) for name in file.tensors], *quantized):
        if name in quantized:
            entries[name] = Entry(functools.partial(_quantized, file, name, quantized[name]))
        elif name in arrays:
            entries[name] = Entry(functools.partial(_array, file.tensors[name].bytes(), arrays[name]))
        else:
            entries[name] = Entry(file.tensors[name].array)
    return entries


def _parts_of(described: Any) -> tuple[str, ...]:
    format = described.get("format") if isinstance(described, dict) else None
    has_global_scale = (
        format.get("has_global_scale") if isinstance(format, dict) else str(format).startswith("nv")
    )
    return PARTS if has_global_scale else PARTS[:2]


def _quantized(file: File, name: str, described: Any) -> QuantizedArray:
    names = [f"{name}.{part}" for part in _parts_of(described)]
    if missing := [part for part in names if part not in file.tensors]:
        raise ValueError(f"the tensor {missing[0]!r} is missing")
    if not isinstance(described, dict) or described.keys() != {
        "format",
        "shape",
        "axis",
        "block",
        "hadamard",
    }:
        raise ValueError("its record in the metadata is malformed")
    options = dict(described)
    return QuantizedArray(
        from_stored(options.pop("format")), *[file.tensors[part].array() for part in names], **options
    )


def _array(content: np.ndarray, described: Any) -> np.ndarray:
    try:
        dtype, shape = _dtype_from(described["dtype"]), tuple(described["shape"])
    except (LookupError, SyntaxError, TypeError):
        raise ValueError("its record in the metadata is malformed") from None
    if dtype.hasobject:
        raise ValueError("its dtype holds objects, which are never loaded")
    array = np.ndarray(shape, dtype, content)
    if array.nbytes != content.nbytes:
        raise ValueError(f"it has {content.nbytes} bytes, which are not {shape} of {dtype}")
    return np.require(array, requirements="A")
