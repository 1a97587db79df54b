"""A user's own formats, wherever ours work."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
from safetensors import safe_open

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4 import scalar
from numbafp4.compat import SIMULATED
from numbafp4.kernels.gemm import dispatch
from numbafp4.kernels.gemm.sm80_tiles import PROMOTING_TILES
from numbafp4.ops.weights import can_read_back, read_back
from numbafp4.runtime.models import modelled
from tests.ops.test_blocks import check, extremes
from tests.support import (
    BFLOAT16,
    OWN_FORMATS,
    assert_exact_product,
    assert_same,
    assert_same_quantized,
    awkward_values,
    every_weight,
    exact_operand,
    seeded,
    small_integers,
)

# Each compiles its own CPU loops.
FORMATS = [
    *OWN_FORMATS[:2],
    *[pytest.param(*own.values, id=own.id, marks=pytest.mark.slow) for own in OWN_FORMATS[2:]],
]


@pytest.mark.parametrize("format", FORMATS)
def test_casts(device, rng, format):
    for shape in [(2, 19)] if SIMULATED else [(2, 9, 160), (3, 75)]:
        check(awkward_values(rng, shape), format, device, **seeded("stochastic"))
    check(extremes(rng)[:, :, ::4], format, device, **seeded("stochastic"))


@pytest.mark.parametrize("format", FORMATS)
def test_the_vectorized_kernels_in_every_recipe(rng, format):
    x = np.concatenate([awkward_values(rng, (2, 1, 64)), extremes(rng)[1::3]])
    for recipe in format.recipes:
        expected = reference.quantize(x, format, recipe=recipe)
        with modelled("sm_90a", allows_generic=recipe == "search"):
            assert_same_quantized(q := nf.quantize(x, format, recipe=recipe, device="cuda"), expected)
    with modelled("sm_90a"):
        assert_same(nf.dequantize(q, device="cuda"), reference.dequantize(expected))


@pytest.mark.parametrize("format", FORMATS)
def test_products(device, rng, format):
    counts, n, k = ([2, 1], 3, 40) if SIMULATED else ([21, 0, 1], 70, 288)
    q, x = exact_operand(rng, (len(counts), n, k), format), exact_operand(rng, (sum(counts), k), format)
    w, dy = nf.prepare(q, device=device), small_integers(rng, (sum(counts), n), np.float32)
    for tokens in (x, small_integers(rng, x.shape, np.float32)):
        assert_exact_product(nf.grouped_gemm(tokens, w, counts=counts, device=device), tokens, q, counts)
    expected = reference.grouped_gemm(dy, reference.dequantize(q).mT, counts)
    np.testing.assert_array_equal(
        nf.grouped_gemm(dy, w, counts=counts, transposed=True, device=device), expected
    )
    if can_read_back(q._blocking):
        np.testing.assert_array_equal(nf.dequantize(read_back(w).to("cpu")), reference.dequantize(q))
    every = every_weight(format, True, step=97 if SIMULATED else 1)
    y = nf.linear(np.ones((1, 1), np.float32), every, device=device)
    np.testing.assert_array_equal(y, reference.dequantize(every).T)


@pytest.mark.parametrize("format", [*OWN_FORMATS, "mxint8"])
def test_tensor_cores_take_what_bfloat16_holds(rng, format):
    whole = every_weight(format, True)
    q, dy = whole[:: -(-len(whole) // 128) | 1], small_integers(rng, (2, 20), np.float32)
    stack, is_exact = exact_operand(rng, (20, 48), format), whole.format.name != "seven"
    with modelled("sm_80", allows_generic=True) as queue:
        if not is_exact:
            assert dispatch.layout_of(nf.stack([stack])._blocking).span == 16
            return
        with dispatch.forced(PROMOTING_TILES[1]):
            y = nf.linear(np.ones((1, 1), BFLOAT16), q, dtype=np.float32, device="cuda")
            if whole.format.scale:
                dx = nf.linear(dy, stack, transposed=True, device="cuda")
                np.testing.assert_array_equal(dx, dy @ reference.dequantize(stack))
    np.testing.assert_array_equal(y, reference.dequantize(q).T)
    assert any(name.startswith("sm80_gemm") for name in queue.launched)


def test_records_with_one_name_share_nothing(device):
    x = np.float32([[0.3, 1.2, 2.6, 5] * 8])
    for element in (nf.get_format("e2m1"), *[nf.ElementFormat("e2m1", 4, bits) for bits in (0, 2)]):
        format = dataclasses.replace(nf.get_format("mxfp4"), element=element)
        q = check(x, format, device)
        assert nf.linear(np.ones(32), q, device=device) == reference.dequantize(q).sum()


@pytest.mark.parametrize("format", [*OWN_FORMATS, "int4", nf.get_format("mxfp4_e3m0")])
def test_files_and_pickles(tmp_path, rng, format):
    q = exact_operand(rng, (3, 40), format)
    nf.save_checkpoint(tmp_path / "own.safetensors", {"q": q})
    for other in (nf.open_checkpoint(tmp_path / "own.safetensors")["q"], pickle.loads(pickle.dumps(q))):
        assert other.format == q.format
        assert_same_quantized(other, q)
    with safe_open(tmp_path / "own.safetensors", "np") as file:
        assert json.loads(file.metadata()["numbafp4"])["version"] == 3


def test_scalars_and_comparisons():
    assert [scalar.decoder("e3m0")(code) for code in range(8)] == [0, 0.25, 0.5, 1, 2, 4, 8, 16]
    assert scalar.encoder("e3m0")(-5.9) == 8 + 5
    rows = nf.compare(np.float32([1, -2, 4, 3] * 8), ["e3m0", "mxfp4_e3m0"])
    assert [(row.bits, row.max_error) for row in rows] == [(4, 1), (4.25, 1)]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("E3M0", {"bits": 4, "bias": 3, "max": 16, "has_nan": False}),
        ("e0m2", {"bits": 3, "max": 3}),
        ("e2m5", {"bits": 8, "max": 7.75, "has_nan": True}),
        ("ue5m3", {"bits": 8, "signed": False, "max": 114688}),
        ("nvfp3_e1m1", {"block": 16, "scale": nf.get_format("e4m3"), "has_global_scale": True}),
        ("fp8_float8_e4m3fnuz", {"name": "fp8_e4m3fnuz", "scale": None}),
    ],
)
def test_names_build_the_usual_formats(name, fields):
    assert {field: getattr(nf.get_format(name), field) for field in fields} == fields


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("bits is 9", lambda: nf.get_format("e4m4")),
        ("unknown format", lambda: nf.get_format("mxfp6_e3m0")),
        ("mantissa_bits is 4", lambda: nf.ElementFormat("own", 4, 4)),
        ("bits must be an integer", lambda: nf.ElementFormat("own", 4.0, 1)),
        ("max_code is 8", lambda: nf.ElementFormat("own", 4, 1, max_code=8)),
        ("infinity needs", lambda: nf.ElementFormat("own", 4, 1, max_code=6, has_infinity=True)),
        ("is for integers", lambda: nf.ElementFormat("own", 4, 1, twos_complement=True)),
        ("its values run", lambda: nf.ElementFormat("own", 4, 1, bias=100)),
        ("printable", lambda: nf.ElementFormat("a\nb", 4, 1)),
        ("both signs", lambda: nf.BlockFormat("own", "e8m0", 32, "e8m0")),
        ("has no NaN", lambda: nf.BlockFormat("own", "e2m1", 32, "e3m2")),
        ("block must be", lambda: nf.BlockFormat("own", "e2m1", 0, None)),
        ("a global scale is for", lambda: nf.BlockFormat("own", "e2m1", 32, None, has_global_scale=True)),
        ("no recipe 'four-over-six'", lambda: nf.BlockFormat("own", "e3m0", 16, "e4m3", ("four-over-six",))),
    ],
)
def test_impossible_records(message, make):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
