"""`compute_dtype="e4m3"` and `batch_invariant`, on every backend."""

import ml_dtypes
import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from numbafp4.ops import placement
from numbafp4.runtime.models import modelled
from tests.ops.test_moe import expected_of, make_layer
from tests.support import (
    BFLOAT16,
    USUAL_BLOCKS,
    assert_close_product,
    assert_near,
    assert_same,
    exact_operand,
)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
def test_e4m3_rounds_each_token_under_its_own_scale(backend, rng, format, dtype):
    """The weights are the identity, so the product is the rounded `x`."""
    x = (rng.standard_normal((2, 2, 32)) * [[1e-9], [300]]).astype(dtype)
    w = nf.quantize(np.eye(32) * 448, format)
    expected = reference.linear(x, reference.dequantize(w), compute_dtype="e4m3")
    y = nf.linear(x, w, compute_dtype="e4m3", dtype=np.float32, device=backend)
    np.testing.assert_allclose(y, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "spelling", ["E4M3", "float8_e4m3fn", ml_dtypes.float8_e4m3fn, nf.get_format("e4m3")]
)
def test_any_spelling_of_e4m3(rng, spelling):
    x, w = rng.standard_normal((2, 40), np.float32), exact_operand(rng, (3, 40), "mxfp4")
    assert_same(nf.linear(x, w, compute_dtype=spelling), nf.linear(nf.quantize(x, "fp8", block="row"), w))


@pytest.mark.parametrize(
    "options",
    [{"compute_dtype": "e5m2"}, {"compute_dtype": ml_dtypes.float8_e4m3}, {"batch_invariant": "no"}],
)
def test_other_values_are_refused(rng, options):
    with pytest.raises(TypeError, match=f"{next(iter(options))} must be"):
        nf.linear(np.ones(32), exact_operand(rng, (3, 32), "mxfp4"), **options)


def test_a_quantised_x_is_not_rounded_again(backend, rng):
    x, w = exact_operand(rng, (3, 64), "mxfp8"), exact_operand(rng, (5, 64), "mxfp4")
    expected = reference.linear(reference.dequantize(x), reference.dequantize(w))
    np.testing.assert_array_equal(nf.linear(x, w, compute_dtype="e4m3", device=backend), expected)


def test_x_is_rotated_before_it_is_rounded(device, rng):
    x, w = rng.standard_normal((3, 32), np.float32), exact_operand(rng, (5, 32), "mxfp4", hadamard=True)
    rounded = reference.dequantize(reference.quantize(x, "fp8", block="row", hadamard=True))
    expected = reference.linear(rounded, reference.dequantize(w), compute_dtype=np.float32)
    assert_near(nf.linear(x, w, compute_dtype="e4m3", device=device), expected, 1e-3)


def test_infinity_spoils_its_own_token_alone(backend, rng):
    x, w = np.ones((3, 32), np.float32), exact_operand(rng, (5, 32), "mxfp4")
    x[1, 4], x[2] = np.inf, 0
    y = nf.linear(x, w, compute_dtype="e4m3", device=backend)
    assert np.isnan(y).tolist() == [[False] * 5, [True] * 5, [False] * 5]


@pytest.mark.parametrize(("rows", "k"), [(0, 32), (2, 0)])
def test_empty_products_in_e4m3(device, rows, k):
    y = nf.linear(
        np.ones((rows, k)), nf.quantize(np.ones((3, k)), "mxfp4"), compute_dtype="e4m3", device=device
    )
    assert_same(y, np.zeros((rows, 3), np.float32))


@pytest.mark.parametrize("activation", ["gpt-oss", "swiglu"])
def test_the_expert_layer_in_e4m3(backend, rng, activation):
    """A GPU holds the activation in bfloat16 first, so some of its codes are the reference's neighbours."""
    arguments, biases = make_layer(rng)
    options = {"activation": activation, **biases}
    y = nf.moe(*arguments, **options, compute_dtype="e4m3", device=backend)
    rounded, unrounded = (
        expected_of(arguments, **options, compute_dtype=kind) for kind in ("e4m3", BFLOAT16)
    )
    assert np.linalg.norm(y - rounded) < 0.5 * np.linalg.norm(y - unrounded)


@pytest.mark.skipif(SIMULATED, reason="the simulator has one tile")
@pytest.mark.parametrize("compute_dtype", [BFLOAT16, "e4m3"], ids=["bfloat16", "e4m3"])
class TestBatchInvariance:
    SIZES = (1, 2, 17, 70, 130, 600)

    @pytest.mark.parametrize(
        ("n", "k", "format"), [(200, 4200, "mxfp4"), (1100, 1500, "nvfp4"), (70, 900, "fp8")]
    )
    def test_linear(self, backend, rng, compute_dtype, n, k, format):
        x, w = rng.standard_normal((2500, k), np.float32), nf.quantize(rng.standard_normal((n, k)), format)
        options = {"compute_dtype": compute_dtype, "batch_invariant": True, "device": backend}
        whole = nf.linear(x, w, **options)
        assert_near(whole[:9], reference.linear(x[:9], reference.dequantize(w), compute_dtype=compute_dtype))
        for rows in self.SIZES:
            assert_same(nf.linear(x[-rows:], w, **options), whole[-rows:])

    def test_grouped_gemm(self, backend, rng, compute_dtype):
        x, w = (
            rng.standard_normal((1300, 1500), np.float32),
            nf.quantize(rng.standard_normal((3, 99, 1500)), "mxfp4"),
        )
        options = {"compute_dtype": compute_dtype, "batch_invariant": True, "device": backend}
        whole = nf.grouped_gemm(x, w, counts=[500, 0, 800], **options)
        for rows in self.SIZES:
            assert_same(nf.grouped_gemm(x[-rows:], w, counts=[0, 0, rows], **options), whole[-rows:])

    def test_moe(self, backend, rng, compute_dtype):
        (x, gate_up, down, ids, shares), biases = make_layer(rng, 1500, spare=400)
        options = {"compute_dtype": compute_dtype, "batch_invariant": True, "device": backend, **biases}

        def last(rows):
            return nf.moe(
                x[-rows:], gate_up, down, ids[-rows:], shares[-rows:], activation="swiglu", **options
            )

        whole = last(1500)
        for rows in self.SIZES:
            assert_same(last(rows), whole[-rows:])


@pytest.mark.parametrize("rows", [1, 1000])
def test_the_number_of_rows_does_not_choose_an_invariant_products_device(rng, monkeypatch, rows):
    monkeypatch.setattr(placement, "GPU_MULTIPLIES", 100 * 64)
    with modelled("sm_80") as queue:
        nf.linear(np.ones((rows, 32)), exact_operand(rng, (2, 32), "mxfp4"), batch_invariant=True)
    assert not queue.launched


@pytest.mark.parametrize(("format", "block"), USUAL_BLOCKS)
def test_the_cpu_sums_a_lone_row_as_it_does_any_other(rng, format, block):
    x = rng.standard_normal((2, 1152), np.float32)
    q = nf.quantize(
        rng.standard_normal((131, 1152)) * 2.0 ** rng.integers(-9, 9, (131, 1)), format, block=block
    )
    alone = nf.linear(x[:1], q, device="cpu")
    assert_close_product(alone, x[:1], nf.stack([q]), [1])
    assert_same(alone, nf.linear(x, q, device="cpu")[:1])
