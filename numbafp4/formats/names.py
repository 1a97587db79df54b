"""Finding a format's record from its name, and spelling a record for files."""

import dataclasses
import difflib
import functools
import re
from typing import Any

import numpy as np

from numbafp4.formats.records import BUILT_IN, BlockFormat, ElementFormat

_ALIASES = {
    "mxfp4_e2m1": "mxfp4",
    "mxfp8_e4m3": "mxfp8",
    "nvfp4_e2m1": "nvfp4",
    "fp8_e4m3": "fp8",
    "e4m3fn": "e4m3",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e4m3b11fnuz": "e4m3b11fnuz",
    "float8_e5m2fnuz": "e5m2fnuz",
    "float8_e8m0fnu": "e8m0",
    "ue8m0": "e8m0",
    "float6_e3m2fn": "e3m2",
    "fp6_e3m2": "e3m2",
    "float6_e2m3fn": "e2m3",
    "fp6_e2m3": "e2m3",
    "float4_e2m1fn": "e2m1",
    "float4_e2m1fn_x2": "e2m1",
    "fp4_e2m1": "e2m1",
    "fp4_e0m3": "e0m3",
}
# The format that lends its block and scales to a name that starts so.
_FAMILIES = {"mxfp": "mxfp4", "nvfp": "nvfp4", "fp8": "fp8"}


def get_format(name: Any) -> ElementFormat | BlockFormat:
    """Look up a format by name, in any case, or by its ml_dtypes, PyTorch or JAX dtype.

    `get_format("E4M3")`, `get_format("float8_e4m3fn")` and `get_format(torch.float8_e4m3fn)` give the same
    record. Other names build the usual format: elements such as `"e3m0"` and the unsigned `"ue5m3"`, and
    blocks such as `"mxfp4_e3m0"`, `"nvfp3_e1m1"` and `"fp8_e4m3fnuz"`. A record is returned as it is.
    """
    if isinstance(name, ElementFormat | BlockFormat):
        return BUILT_IN[name.name] if is_built_in(name) else name
    if found := _named(spelling := _spelling(name)):
        return found
    nearest = difflib.get_close_matches(spelling, [*BUILT_IN, *_ALIASES], n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    raise ValueError(
        f"unknown format {name!r}: {hint}The formats are {', '.join(BUILT_IN)}, "
        "and others that are named like e3m0 or mxfp4_e3m0"
    )


def is_built_in(format: ElementFormat | BlockFormat) -> bool:
    return BUILT_IN.get(format.name) == format


@functools.lru_cache(maxsize=256)
def _named(name: str) -> ElementFormat | BlockFormat | None:
    if found := BUILT_IN.get(_ALIASES.get(name, name)):
        return found
    if parts := re.fullmatch(r"(u?)e([0-9])m([0-9])", name):
        signed, exponent_bits, mantissa_bits = not parts[1], int(parts[2]), int(parts[3])
        finite = ElementFormat(name, signed + exponent_bits + mantissa_bits, mantissa_bits, signed=signed)
        # As in E4M3 and E8M0, floats of 8 bits and scales give their last code to NaN.
        has_nan = exponent_bits and (finite.bits == 8 or not signed)
        return dataclasses.replace(finite, max_code=finite.top_code - 1) if has_nan else finite
    if parts := re.fullmatch(r"(?:(mxfp|nvfp)([0-9])|fp8)_(\w+)", name):
        element, family = _named(parts[3]), block_format(_FAMILIES[parts[1] or "fp8"])
        if isinstance(element, ElementFormat) and element.bits == int(parts[2] or 8):
            usual = name.removesuffix(parts[3]) + element.name
            built = BlockFormat(usual, element, family.block, family.scale, (), family.has_global_scale)
            return BUILT_IN.get(_ALIASES.get(usual, usual), built)
    return None


def element_format(name: Any) -> ElementFormat:
    found = get_format(name)
    if isinstance(found, BlockFormat):
        raise ValueError(
            f"format {name!r} is a block format, for quantize and dequantize; an element format is needed: "
            f"its own is {found.element.name!r}, and the others are {_names_of(ElementFormat)}"
        )
    return found


def block_format(name: Any) -> BlockFormat:
    found = get_format(name)
    if isinstance(found, ElementFormat):
        raise ValueError(
            f"format {name!r} is an element format, for encode and decode; "
            f"a block format is needed: {_names_of(BlockFormat)}"
        )
    return found


def _names_of(kind: type) -> str:
    return ", ".join(name for name, format in BUILT_IN.items() if isinstance(format, kind))


def _spelling(name: Any) -> str:
    if isinstance(name, str) or type(name).__module__ == "torch":
        return str(name).lower().removeprefix("torch.")
    if isinstance(name, np.dtype | type):
        return np.dtype(name).name
    raise TypeError(f"format must be a name such as 'mxfp4', a dtype or a record, not {name!r}")


def to_stored(format: ElementFormat | BlockFormat) -> Any:
    """Return a built-in format's name, or else all its fields, for JSON."""
    return format.name if is_built_in(format) else dataclasses.asdict(format)


def from_stored(stored: Any) -> Any:
    """Undo `to_stored`. Anything but fields is left for `get_format` to judge."""
    if not isinstance(stored, dict):
        return stored
    try:
        if "element" not in stored:
            return ElementFormat(**stored)
        return BlockFormat(**{name: from_stored(value) for name, value in stored.items()})
    except TypeError as error:
        raise ValueError(f"its stored format is malformed: {error}") from None
