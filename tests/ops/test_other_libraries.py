"""The bytes that torchao, TransformerEngine, ModelOpt and compressed-tensors make of one input."""

import functools

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from tests.support import DATA, assert_same

VECTORS = dict(np.load(DATA / "blocks.npz"))
CASES = sorted(name.removesuffix(".codes") for name in VECTORS if name.endswith(".codes"))
MX_FORMATS = {
    "e2m1": "mxfp4",
    "e2m3": "mxfp6_e2m3",
    "e3m2": "mxfp6_e3m2",
    "e4m3": "mxfp8",
    "e5m2": "mxfp8_e5m2",
}


def check(case, quantize):
    family, *details = case.split(".")
    if family == "mx":
        format, options = MX_FORMATS[details[0]], {"recipe": details[1]}
    else:
        format, options = "nvfp4", {"block": (16, 16)} if details == ["te-16x16"] else {"recipe": details[0]}
    q, minus_zero = quantize(VECTORS["x"], format, **options), 1 << nf.get_format(format).element.bits - 1
    assert_same(q.scales, VECTORS[f"{case}.scales"])
    # The libraries differ on the sign of a zero code.
    assert_same(*(np.where(codes == minus_zero, 0, codes) for codes in (q.codes(), VECTORS[f"{case}.codes"])))
    if family == "nvfp4":
        np.testing.assert_allclose(q.global_scale, VECTORS[f"{case}.global"], rtol=2**-22)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_the_library(fast_device, case):
    check(case, functools.partial(nf.quantize, device=fast_device))


@pytest.mark.parametrize("case", CASES)
def test_the_reference(case):
    check(case, reference.quantize)


def test_the_128x4_swizzle(fast_device):
    plain, swizzled = VECTORS["swizzle.in"], VECTORS["swizzle.out"].reshape(-1)
    assert_same(nf.swizzle_scales(plain, "128x4", device=fast_device), swizzled)
    assert_same(reference.swizzle_scales(plain, "128x4"), swizzled)
