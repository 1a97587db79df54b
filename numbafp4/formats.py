"""Element and block formats, as frozen records that the kernels are generated from."""

import difflib
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Block = int | tuple[int, int] | Literal["row", "tensor"]


@dataclass(frozen=True, repr=False)
class ElementFormat:
    """A narrow float: a sign bit (if `signed`), an exponent `e` and a mantissa `m`, in that order.

    `e = 0` stands for `m * 2**(1 - bias - mantissa_bits)`, and any other `e` for
    `(1 + m / 2**mantissa_bits) * 2**(e - bias)`. Magnitudes above `max_code` are NaN, except
    that the first is infinity if `has_infinity`. The unsigned e8m0 has no zero: code 0 is `2**-127`.
    """

    name: str
    bits: int
    mantissa_bits: int
    bias: int
    max_code: int
    has_infinity: bool = False
    signed: bool = True

    @property
    def has_nan(self) -> bool:
        return self.max_code < (1 << self.bits - self.signed) - 1

    @property
    def max(self) -> float:
        """The largest finite value."""
        exponent, mantissa = divmod(self.max_code, 1 << self.mantissa_bits)
        steps = mantissa + (1 << self.mantissa_bits if exponent else 0)
        return math.ldexp(steps, max(exponent, 1) - self.bias - self.mantissa_bits)

    @property
    def emax(self) -> int:
        """The exponent of the largest finite value."""
        return math.frexp(self.max)[1] - 1

    def __repr__(self) -> str:
        return _described(self)


@dataclass(frozen=True, repr=False)
class BlockFormat:
    """Elements that share one scale per block.

    `scale` is None where scales are plain float32. `block` is the default block, and the first of
    `recipes` the default rule for choosing scales.
    """

    name: str
    element: ElementFormat
    block: Block
    scale: ElementFormat | None
    recipes: tuple[str, ...]
    has_global_scale: bool = False

    def __repr__(self) -> str:
        return _described(self)


def _described(format: ElementFormat | BlockFormat) -> str:
    """This keys compiled code, so only the library's own records go by their names alone."""
    kind = type(format).__name__
    if _FORMATS.get(format.name) == format:
        return f"<{kind} {format.name}>"
    return f"{kind}({', '.join(f'{name}={value!r}' for name, value in vars(format).items())})"


E4M3 = ElementFormat("e4m3", bits=8, mantissa_bits=3, bias=7, max_code=0x7E)
E5M2 = ElementFormat("e5m2", bits=8, mantissa_bits=2, bias=15, max_code=0x7B, has_infinity=True)
E3M4 = ElementFormat("e3m4", bits=8, mantissa_bits=4, bias=3, max_code=0x7E)
E3M2 = ElementFormat("e3m2", bits=6, mantissa_bits=2, bias=3, max_code=0x1F)
E2M3 = ElementFormat("e2m3", bits=6, mantissa_bits=3, bias=1, max_code=0x1F)
E2M1 = ElementFormat("e2m1", bits=4, mantissa_bits=1, bias=1, max_code=0x7)
# With no exponent bits every code is subnormal, and this bias makes the step 1.
E0M3 = ElementFormat("e0m3", bits=4, mantissa_bits=3, bias=-2, max_code=0x7)
E8M0 = ElementFormat("e8m0", bits=8, mantissa_bits=0, bias=127, max_code=0xFE, signed=False)

_MX_RECIPES = ("floor", "rceil", "even", "ceil")
_NV_RECIPES = ("te", "modelopt", "torchao", "compressed-tensors", "rceil")

MXFP4 = BlockFormat("mxfp4", E2M1, 32, E8M0, _MX_RECIPES)

ELEMENT_FORMATS = {f.name: f for f in (E4M3, E5M2, E3M4, E3M2, E2M3, E2M1, E0M3, E8M0)}
BLOCK_FORMATS = {
    f.name: f
    for f in (
        MXFP4,
        BlockFormat("mxfp4_e0m3", E0M3, 16, E8M0, _MX_RECIPES),
        BlockFormat("mxfp6_e2m3", E2M3, 32, E8M0, _MX_RECIPES),
        BlockFormat("mxfp6_e3m2", E3M2, 32, E8M0, _MX_RECIPES),
        BlockFormat("mxfp8", E4M3, 32, E8M0, _MX_RECIPES),
        BlockFormat("mxfp8_e5m2", E5M2, 32, E8M0, _MX_RECIPES),
        BlockFormat("mxfp8_e3m4", E3M4, 32, E8M0, _MX_RECIPES),
        BlockFormat("nvfp4", E2M1, 16, E4M3, (*_NV_RECIPES, "four-over-six"), has_global_scale=True),
        BlockFormat("nvfp4_e0m3", E0M3, 16, E4M3, _NV_RECIPES, has_global_scale=True),
        BlockFormat("fp8", E4M3, "tensor", None, ("amax",)),
        BlockFormat("fp8_e5m2", E5M2, "tensor", None, ("amax",)),
        BlockFormat("fp8_e3m4", E3M4, "tensor", None, ("amax",)),
    )
}

_ALIASES = {
    "mxfp4_e2m1": "mxfp4",
    "mxfp8_e4m3": "mxfp8",
    "nvfp4_e2m1": "nvfp4",
    "fp8_e4m3": "fp8",
    "e4m3fn": "e4m3",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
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

# Formats whose names differ from ours by a suffix, and whose bytes mean other numbers.
_LOOKALIKES = {
    "float8_e3m4": "it has infinities and its largest value is 15.5, where 'e3m4' has none and reaches 30",
    "float8_e4m3": "it has infinities and its largest value is 240, where 'e4m3' (float8_e4m3fn) reaches 448",
    "float8_e4m3fnuz": "it has another bias and no -0; 'e4m3' is float8_e4m3fn",
    "float8_e4m3b11fnuz": "it has another bias and no -0; 'e4m3' is float8_e4m3fn",
    "float8_e5m2fnuz": "it has another bias and no -0; 'e5m2' is float8_e5m2",
}

_FORMATS: dict[str, ElementFormat | BlockFormat] = {**ELEMENT_FORMATS, **BLOCK_FORMATS}


def get_format(name: Any) -> ElementFormat | BlockFormat:
    """Look up a format by name, in any case, or by its ml_dtypes, PyTorch or JAX dtype.

    `get_format("E4M3")`, `get_format("float8_e4m3fn")` and `get_format(torch.float8_e4m3fn)` give
    the same record. Dtypes that only look like ours, such as the `fnuz` types, raise ValueError.
    """
    if isinstance(name, ElementFormat | BlockFormat):
        if _FORMATS.get(name.name) != name:
            raise ValueError(f"format {name!r} is not one of the library's records; look one up by name")
        return _FORMATS[name.name]
    spelling = _spelling(name)
    if found := _FORMATS.get(_ALIASES.get(spelling, spelling)):
        return found
    if reason := _LOOKALIKES.get(spelling):
        raise ValueError(f"format {spelling!r} is not supported: {reason}")
    nearest = difflib.get_close_matches(spelling, [*_FORMATS, *_ALIASES], n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    raise ValueError(f"unknown format {name!r}: {hint}The formats are {', '.join(_FORMATS)}")


def element_format(name: Any) -> ElementFormat:
    found = get_format(name)
    if isinstance(found, BlockFormat):
        raise ValueError(
            f"format {name!r} is a block format, for quantize and dequantize; an element format is needed: "
            f"its own is {found.element.name!r}, and the others are {', '.join(ELEMENT_FORMATS)}"
        )
    return found


def block_format(name: Any) -> BlockFormat:
    found = get_format(name)
    if isinstance(found, ElementFormat):
        raise ValueError(
            f"format {name!r} is an element format, for encode and decode; "
            f"a block format is needed: {', '.join(BLOCK_FORMATS)}"
        )
    return found


def packing_group(element: ElementFormat) -> tuple[int, int]:
    """Return the fewest codes that fill whole bytes, and those bytes."""
    bits = math.lcm(element.bits, 8)
    return bits // element.bits, bits // 8


def packed_length(element: ElementFormat, length: int) -> int:
    """Bytes in a packed row of `length` codes."""
    codes, size = packing_group(element)
    return -(-length // codes) * size


def _spelling(name: Any) -> str:
    if isinstance(name, str) or type(name).__module__ == "torch":
        return str(name).lower().removeprefix("torch.")
    if isinstance(name, np.dtype | type):
        return np.dtype(name).name
    raise TypeError(f"format must be a name such as 'mxfp4' or a dtype, not {name!r}")
