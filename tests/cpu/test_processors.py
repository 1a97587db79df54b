"""The CPU loops on other instruction sets than this machine's best."""

import os
import platform

import pytest

from tests.support import run_python

CHECK = """
import numpy as np, numbafp4 as nf, numbafp4_reference as reference
from tests.support import *
rng = np.random.default_rng(0)
q, x = random_weights(rng, (2, 9, 100)), small_integers(rng, (12, 100), np.float32)
assert_exact_product(nf.grouped_gemm(x, q, counts=[11, 1]), x, q, [11, 1])
for format in ("mxfp4", "nvfp4", "mxfp4_e0m3"):
    q, x = exact_operand(rng, (1, 9, 1088), format), small_integers(rng, (1, 1088), np.float32)
    assert_exact_product(nf.grouped_gemm(x, q, counts=[1]), x, q, [1])
x = awkward_values(rng, (3, 160))
assert_same_quantized(nf.quantize(x, "mxfp6_e2m3"), reference.quantize(x, "mxfp6_e2m3"))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the features named are x86's")
@pytest.mark.parametrize("features", ["+sse2", "+avx,+avx2,+fma"])
def test_fewer_features(features):
    result = run_python(
        CHECK, os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}, check=False
    )
    assert result.returncode == 0, result.stderr
