"""Philox4x32-10 against Random123's known answers."""

import numba
import numpy as np
import pytest

import numbafp4_reference as reference
from numbafp4.arithmetic.philox import PHILOX
from numbafp4.arithmetic.primitives import i32
from numbafp4.device import specialise

KNOWN_ANSWERS = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]

philox = specialise.compiled(PHILOX.encrypt)
compiled = numba.njit("UniTuple(i4, 4)(UniTuple(i4, 4), UniTuple(i4, 2))")(
    lambda counter, key: philox(counter, key)
)


@pytest.mark.parametrize("vector", KNOWN_ANSWERS)
def test_known_answers(vector):
    counter, key, expected = ([int(word, 16) for word in words.split()] for words in vector)
    signed = [tuple(np.int64(i32(word)) for word in words) for words in (counter, key)]
    for generate in (PHILOX.encrypt, compiled):
        assert [int(word) & 0xFFFFFFFF for word in generate(*signed)] == expected
    assert reference.philox(np.array([counter], np.uint32), tuple(key)).tolist() == [expected]
