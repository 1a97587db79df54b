"""Hardware converts, software ones and the generic kernels give the CPU's bytes, on a GPU."""

import contextlib

import numpy as np
import pytest

import numbafp4 as nf
from numbafp4.kernels.quant import casts
from tests.support import (
    BFLOAT16,
    ELEMENTS,
    RECIPES,
    ROUNDINGS,
    SIGNED_ELEMENTS,
    assert_same,
    assert_same_quantized,
    awkward_values,
    seeded,
)

pytestmark = pytest.mark.gpu


def paths():
    return contextlib.nullcontext(), casts.forced(casts.SOFTWARE), casts.forced(casts.GENERIC)


@pytest.mark.parametrize(
    ("name", "rounding"), [*[(n, r) for n in SIGNED_ELEMENTS for r in ROUNDINGS[:3]], ("e8m0", "nearest")]
)
def test_all_float32_inputs(name, rounding):
    torch = pytest.importorskip("torch")
    chunk = 1 << 28
    for start in range(-(1 << 31), 1 << 31, chunk):
        x = (torch.arange(chunk, dtype=torch.int32, device="cuda") + start).view(torch.float32)
        results = []
        for path in paths():
            with path:
                results.append(nf.encode(x, name, **seeded(rounding)))
        assert all(torch.equal(codes, results[-1]) for codes in results[:-1])


@pytest.mark.parametrize("name", ELEMENTS)
def test_every_code(name):
    codes = np.arange(1 << nf.get_format(name).bits, dtype=np.uint8)
    for path in paths():
        with path:
            assert_same(nf.decode(codes, name, device="cuda"), nf.decode(codes, name))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("format", "recipe"), RECIPES)
def test_every_format_recipe_and_rounding(rng, format, recipe, rounding):
    x = awkward_values(rng, (2, 300, 512), specials=not format.startswith("fp8"))
    options = {"recipe": recipe, **seeded(rounding)}
    assert_same_quantized(nf.quantize(x, format, device="cuda", **options), nf.quantize(x, format, **options))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "nvfp4", "fp8"])
def test_every_path(rng, format):
    x = awkward_values(rng, (300, 512), BFLOAT16, specials=format != "fp8")
    q = nf.quantize(x, format)
    for path in paths():
        with path:
            assert_same_quantized(nf.quantize(x, format, device="cuda"), q)
            assert_same(nf.dequantize(q, device="cuda"), nf.dequantize(q))


@pytest.mark.parametrize("columns", [16, 1024, 1040, 8208, 40000])
def test_rows_of_every_length(rng, columns):
    x, options = awkward_values(rng, (2, 5, columns), BFLOAT16), {"block": "row", **seeded("stochastic")}
    assert_same_quantized(nf.quantize(x, "fp8", device="cuda", **options), nf.quantize(x, "fp8", **options))
