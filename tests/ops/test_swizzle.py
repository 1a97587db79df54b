"""Scales in other libraries' layouts."""

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from tests.support import assert_same, on_gpu


@pytest.mark.parametrize("layout", ["128x4", "sm90"])
@pytest.mark.parametrize(
    "shape", [(1, 1), (128, 4), (130, 5), (2, 3, 90), (2, 1, 3, 2), (0, 4), (3, 0), (0, 2, 2)]
)
def test_there_and_back(device, rng, layout, shape):
    scales = rng.integers(1, 256, shape, np.uint8)
    expected = reference.swizzle_scales(scales, layout)
    out = np.full_like(expected, 0xAA)
    assert_same(nf.swizzle_scales(scales, layout, out=out, device=device), expected)
    assert_same(nf.unswizzle_scales(expected, layout, shape, device=device), scales)


def test_one_scale_fills_a_tile(device):
    assert nf.swizzle_scales(np.uint8([[9]]), "128x4", device=device).tolist() == [9] + [0] * 511


def test_the_sm90_order(device):
    swizzled = nf.swizzle_scales(np.arange(1, 11, dtype=np.uint8).reshape(1, 2, 5), "sm90", device=device)
    assert swizzled.tolist() == [[[1, 2, 3, 4, 6, 7, 8, 9], [5, 0, 0, 0, 10, 0, 0, 0]]]


def test_strided_scales_on_the_device(cuda, rng):
    scales = rng.integers(0, 256, (6, 10), np.uint8)
    assert_same(
        nf.swizzle_scales(on_gpu(scales)[::2, 1:], "sm90"), reference.swizzle_scales(scales[::2, 1:], "sm90")
    )
