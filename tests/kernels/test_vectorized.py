"""The vectorized kernels' own source, on instruction models: the one way to run Blackwell's paths here."""

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.arithmetic.primitives import bits_of
from numbafp4.arithmetic.recipes import recipe_for
from numbafp4.kernels.quant.generic.elements import Randomness, Rounder
from numbafp4.runtime.models import modelled
from tests.support import (
    BFLOAT16,
    ELEMENTS,
    assert_same,
    assert_same_quantized,
    awkward_values,
    seeded,
)

WITH_CONVERTS = ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1"]


@pytest.mark.parametrize("name", ELEMENTS)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_120a"])
def test_encode_and_decode(rng, name, architecture):
    codes = np.arange(1 << nf.get_format(name).bits, dtype=np.uint8)
    values = reference.decode(codes, name)
    x = np.concatenate([values, values / 2 + np.roll(values, 1) / 2, awkward_values(rng, (96,))])
    with modelled(architecture):
        assert_same(nf.encode(x, name, device="cuda"), reference.encode(x, name))
        assert_same(nf.decode(codes, name, device="cuda"), values)


@pytest.mark.parametrize(
    ("architecture", "format", "shape", "dtype", "options"),
    [
        ("sm_80", "mxfp8", (5, 128), BFLOAT16, {}),
        ("sm_80", "mxfp4", (2, 3, 48), np.float16, seeded("stochastic")),
        ("sm_90a", "mxfp6_e2m3", (32, 8), np.float32, {"axis": 0, **seeded("toward_zero")}),
        ("sm_90a", "mxfp4_e0m3", (133, 16), np.float32, {"hadamard": True}),
        ("sm_90a", "nvfp4", (2, 4, 32), BFLOAT16, {"recipe": "four-over-six"}),
        ("sm_90a", "nvfp4", (19, 32), BFLOAT16, {"block": (16, 16), "recipe": "modelopt"}),
        ("sm_90a", "fp8", (37, 16), np.float32, {"block": (128, 128)}),
        ("sm_90a", "fp8", (2, 2, 64), BFLOAT16, {}),
        ("sm_90a", "fp8_e5m2", (2, 1056), BFLOAT16, {"block": "row"}),
        ("sm_90a", "fp8_e3m4", (2, 144), np.float32, {"block": 128}),
        ("sm_90a", "nvfp4", (0, 1, 16), BFLOAT16, {}),
        ("sm_100a", "mxfp6_e3m2", (3, 64), BFLOAT16, {}),
        ("sm_120a", "mxfp6_e2m3", (3, 64), np.float32, {}),
        ("sm_120a", "nvfp4", (3, 64), BFLOAT16, {"amax": 100.0}),
        ("sm_121a", "mxfp4", (3, 64), BFLOAT16, seeded("stochastic_fast")),
    ],
)
def test_quantize_and_dequantize(rng, architecture, format, shape, dtype, options):
    x = awkward_values(rng, shape, dtype, specials=not format.startswith("fp8"))
    expected = reference.quantize(x, format, **options)
    with modelled(architecture), np.errstate(over="ignore"):
        q = nf.quantize(x, format, device="cuda", **options)
        assert_same_quantized(q, expected)
        assert_same(
            nf.dequantize(q, dtype=dtype, device="cuda"), reference.dequantize(expected).astype(dtype)
        )


@pytest.mark.parametrize("name", WITH_CONVERTS)
def test_cvt_rs_rounds_to_a_neighbour_without_bias(name):
    """Each place in a quad has its own value, a quarter of a step above a code."""
    below = np.tile(np.uint8([2, 5, 3 + (1 << nf.get_format(name).bits - 1), 6]), 128)
    x = 0.75 * reference.decode(below, name) + 0.25 * reference.decode(below + 1, name)
    with modelled("sm_100a"):
        codes = nf.encode(x, name, rounding="stochastic_fast", seed=1, offset=16, device="cuda")
    assert np.isin(codes - below, [0, 1]).all()
    np.testing.assert_allclose((codes - below).reshape(-1, 4).mean(axis=0), 0.25, atol=0.12)
    # The generic kernels must round alike, or chunks would not equal one call.
    rounder = Rounder(nf.get_format(name), "stochastic_fast", True, has_bits=False, in_hardware=True)
    assert [rounder.encode(x[i], i, Randomness(None, 1, 16)) for i in range(64)] == codes[:64].tolist()


def test_stochastic_e2m1_at_every_edge():
    """Each value is a few last places from a code, or from where its draw starts to round up."""
    draws = reference.random_bits((8, 128), "stochastic", 3).reshape(-1)
    steps = np.arange(1024) % 7 + np.where(np.arange(1024) % 5, 1 - (draws + 0.5) / 65536, 0)
    x = np.interp(steps, range(8), reference.decode(np.arange(8), "e2m1")).astype(np.float32)
    x = (
        (x.view(np.int32) + np.arange(1024) % 3 - 1).clip(0).astype(np.int32).view(np.float32)
        * (-1.0) ** (draws & 1)
    ).astype(np.float32)
    x[::32], x[1::64] = 7.9, -0.0
    options = {"rounding": "stochastic", "seed": 3}
    with modelled("sm_90a"):
        q = nf.quantize(x.reshape(8, 128), "mxfp4", device="cuda", **options)
    assert_same_quantized(q, reference.quantize(x.reshape(8, 128), "mxfp4", **options))


@pytest.mark.parametrize("size", [1, 3e-11, 1e-20, 1e19])
def test_estimates_of_four_over_six_never_change_its_choice(rng, size):
    """Blocks of a few small integers often have two errors that only rounding tells apart."""
    x = rng.integers(-12, 13, (40000, 16)) * (rng.random((40000, 16)) < 0.2)
    x = (x * 2.0 ** rng.integers(-20, 1, (40000, 1)) * size).astype(np.float32)
    recipe, largest = recipe_for(nf.get_format("nvfp4"), "four-over-six"), bits_of(np.abs(x).max(axis=1))
    matrix = recipe.matrix(largest.max())
    with np.errstate(all="ignore"):
        errors, are_enough = recipe.estimate(tuple(x.T), largest, matrix)
    is_right = (
        recipe.choose(largest, matrix, errors)[0]
        == reference.quantize(x, "nvfp4", recipe="four-over-six").scales[:, 0]
    )
    assert is_right[are_enough].all()
    assert not is_right.all()
    assert size != 1 or are_enough.mean() > 0.8
