"""The records of formats, and the library's own."""

from numbafp4.formats.checks import Block
from numbafp4.formats.names import (
    block_format,
    element_format,
    from_stored,
    get_format,
    is_built_in,
    to_stored,
)
from numbafp4.formats.records import BUILT_IN, BlockFormat, ElementFormat, packed_length, packing_group

__all__ = [
    "Block",
    "BlockFormat",
    "ElementFormat",
    "block_format",
    "element_format",
    "from_stored",
    "get_format",
    "is_built_in",
    "packed_length",
    "packing_group",
    "to_stored",
]

# Pickles name a class by its module.
BlockFormat.__module__ = ElementFormat.__module__ = __name__

E4M3 = ElementFormat("e4m3", bits=8, mantissa_bits=3, bias=7, max_code=0x7E)
E5M2 = ElementFormat("e5m2", bits=8, mantissa_bits=2, bias=15, max_code=0x7B, has_infinity=True)
E3M4 = ElementFormat("e3m4", bits=8, mantissa_bits=4, bias=3, max_code=0x7E)
E3M2 = ElementFormat("e3m2", bits=6, mantissa_bits=2, bias=3)
E2M3 = ElementFormat("e2m3", bits=6, mantissa_bits=3, bias=1)
E2M1 = ElementFormat("e2m1", bits=4, mantissa_bits=1, bias=1)
# With no exponent bits every code is subnormal, and this bias makes the step 1.
E0M3 = ElementFormat("e0m3", bits=4, mantissa_bits=3, bias=-2)
E8M0 = ElementFormat("e8m0", bits=8, mantissa_bits=0, bias=127, max_code=0xFE, signed=False)
INT8 = ElementFormat("ocp_int8", bits=8, mantissa_bits=7, bias=0, twos_complement=True)
# Some NVIDIA GPU multiplies these as they are.
NATIVE_ELEMENTS = (E4M3, E5M2, E3M4, E3M2, E2M3, E2M1, E0M3)

ELEMENT_FORMATS = {
    f.name: f
    for f in (
        *NATIVE_ELEMENTS,
        E8M0,
        INT8,
        ElementFormat("e4m3fnuz", bits=8, mantissa_bits=3, bias=8, unsigned_zero=True),
        ElementFormat("e4m3b11fnuz", bits=8, mantissa_bits=3, bias=11, unsigned_zero=True),
        ElementFormat("e5m2fnuz", bits=8, mantissa_bits=2, bias=16, unsigned_zero=True),
        ElementFormat("float8_e4m3", bits=8, mantissa_bits=3, bias=7, max_code=0x77, has_infinity=True),
        ElementFormat("float8_e3m4", bits=8, mantissa_bits=4, bias=3, max_code=0x6F, has_infinity=True),
    )
}

MXFP4 = BlockFormat("mxfp4", E2M1, 32, E8M0)
BLOCK_FORMATS = {
    f.name: f
    for f in (
        MXFP4,
        BlockFormat("mxfp4_e0m3", E0M3, 16, E8M0),
        BlockFormat("mxfp6_e2m3", E2M3, 32, E8M0),
        BlockFormat("mxfp6_e3m2", E3M2, 32, E8M0),
        BlockFormat("mxfp8", E4M3, 32, E8M0),
        BlockFormat("mxfp8_e5m2", E5M2, 32, E8M0),
        BlockFormat("mxfp8_e3m4", E3M4, 32, E8M0),
        BlockFormat("nvfp4", E2M1, 16, E4M3, has_global_scale=True),
        BlockFormat("nvfp4_e0m3", E0M3, 16, E4M3, has_global_scale=True),
        BlockFormat("fp8", E4M3, "tensor", None),
        BlockFormat("fp8_e5m2", E5M2, "tensor", None),
        BlockFormat("fp8_e3m4", E3M4, "tensor", None),
        BlockFormat("mxint8", INT8, 32, E8M0),
        BlockFormat("int4", E0M3, 128, None),
    )
}
BUILT_IN.update(ELEMENT_FORMATS | BLOCK_FORMATS)
