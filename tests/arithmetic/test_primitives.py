"""Compiled for scalars, each primitive converts its operands as NumPy's casts do."""

import numba
import numpy as np
import pytest

from numbafp4.arithmetic import primitives as p


@pytest.mark.parametrize(
    ("primitive", "operands", "expected"),
    [
        (p.i32, (0x1_8000_0005,), -0x7FFF_FFFB),
        (p.i32, (np.uint32(0xFFFF_FFFF),), -1),
        (p.i32, (np.uint8(200),), 200),
        (p.i32, (True,), 1),
        (p.i64, (np.uint32(0xFFFF_FFFF),), 0xFFFF_FFFF),
        (p.i64, (np.int32(-1),), -1),
        (p.u64, (np.int32(-1),), 2**64 - 1),
        (p.bits_of, (-2.0,), -0x4000_0000),
        (p.float_of, (0xC000_0000,), -2.0),
        (p.to_float, (2**24 + 1,), 2.0**24),
        (p.truncate, (-2.75,), -2),
        (p.minimum, (np.uint32(0xFFFF_FFFF), 3), -1),
        (p.maximum, (np.int32(-5), 3), 3),
        (p.select, (2, np.int32(-1), 2**40), -1),  # the condition's lowest bit is clear
        (p.select, (False, np.int32(-1), 2**40), 2**40),
        (p.select, (True, np.float32(0.5), 1), 0.5),
        (p.select, (False, True, False), False),
    ],
)
def test_a_compiled_primitive(primitive, operands, expected):
    result = numba.njit(lambda operands: primitive(*operands))(operands)
    assert (result, type(result)) == (expected, type(expected))
