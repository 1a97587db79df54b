"""Format records, and the spellings that find them."""

import ml_dtypes
import numpy as np
import pytest

import numbafp4 as nf


@pytest.mark.parametrize(
    ("name", "bits", "largest", "emax", "has_nan"),
    [
        ("e4m3", 8, 448, 8, True),
        ("e5m2", 8, 57344, 15, True),
        ("e3m4", 8, 30, 4, True),
        ("e3m2", 6, 28, 4, False),
        ("e2m3", 6, 7.5, 2, False),
        ("e2m1", 4, 6, 2, False),
        ("e0m3", 4, 7, 2, False),
        ("e8m0", 8, 2.0**127, 127, True),
    ],
)
def test_element_records(name, bits, largest, emax, has_nan):
    element = nf.get_format(name)
    assert (element.bits, element.max, element.emax, element.has_nan) == (bits, largest, emax, has_nan)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("E4M3", "e4m3"),
        ("float8_e4m3fn", "e4m3"),
        ("torch.float8_e5m2", "e5m2"),
        ("fp4_e2m1", "e2m1"),
        (ml_dtypes.float6_e3m2fn, "e3m2"),
        (np.dtype(ml_dtypes.float8_e8m0fnu), "e8m0"),
        ("MXFP8_E4M3", "mxfp8"),
        ("fp8_e4m3", "fp8"),
        (nf.get_format("nvfp4"), "nvfp4"),
    ],
)
def test_spellings(spelling, name):
    assert nf.get_format(spelling).name == name
