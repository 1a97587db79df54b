"""Products with weights in every format, and with quantised activations."""

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from tests.support import (
    BFLOAT16,
    BLOCK_FORMATS,
    UNUSUAL_BLOCKS,
    USUAL_BLOCKS,
    assert_close_product,
    assert_exact_product,
    every_weight,
    exact_operand,
    small_integers,
)

COUNTS, N, K = ([2, 1], 3, 150) if SIMULATED else ([21, 0, 40], 150, 300)
PAIRS = [
    (("fp8",), ("fp8",)),
    (("fp8", "row"), ("fp8_e5m2", "row")),
    (("fp8_e5m2", (128, 128)), ("fp8", 128)),
    (("fp8", "row"), ("fp8", (16, 128))),
    (("fp8", 128), ("fp8_e3m4",)),
    (("fp8", 128), ("mxfp6_e2m3",)),
    (("mxfp4",), ("mxfp8",)),
    (("nvfp4",), ("nvfp4",)),
    (("nvfp4",), ("fp8", 128)),
    (("mxfp4",), ("fp8", 50)),
]


@pytest.mark.parametrize(("format", "block"), USUAL_BLOCKS + UNUSUAL_BLOCKS)
def test_small_integers_are_exact(backend, rng, format, block):
    q, x = (
        exact_operand(rng, (len(COUNTS), N, K), format, block),
        small_integers(rng, (sum(COUNTS), K), np.float32),
    )
    bias = small_integers(rng, (len(COUNTS), N))
    for w in (q, nf.prepare(q, device=backend))[SIMULATED:]:
        assert_exact_product(
            nf.grouped_gemm(x, w, counts=COUNTS, bias=bias, device=backend), x, q, COUNTS, bias
        )


@pytest.mark.parametrize(("format", "block"), USUAL_BLOCKS + UNUSUAL_BLOCKS)
def test_random_inputs_are_within_the_bound(device, rng, format, block):
    weights = rng.standard_normal((len(COUNTS), N, K)) * np.logspace(-3, 2, len(COUNTS))[:, None, None]
    q, x = nf.quantize(weights, format, block=block), rng.standard_normal((sum(COUNTS), K), np.float32)
    assert_close_product(nf.grouped_gemm(x, nf.prepare(q), counts=COUNTS, device=device), x, q, COUNTS)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("unusual", [False, True], ids=["small", "large-or-special"])
def test_every_code_under_every_scale(backend, format, unusual):
    q = every_weight(format, unusual, step=97 if SIMULATED else 1)
    y = nf.linear(np.ones((1, 1), np.float32), q, device=backend)
    np.testing.assert_array_equal(y, reference.dequantize(q).T)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2"])
@pytest.mark.parametrize("rows", [1, 2])
def test_every_byte_in_whole_vectors_on_the_cpu(format, rows):
    """Each channel has one weight that is not zero, in a column of its own."""
    q = every_weight(format, unusual=True)
    data, channels = np.zeros((len(q), 32), np.uint8), np.arange(len(q))
    data[channels, channels % 31] = q.data[:, 0]
    y = nf.linear(np.ones((rows, 32), np.float32), nf.QuantizedArray(format, data, q.scales), device="cpu")
    np.testing.assert_array_equal(y[-1], reference.dequantize(q)[:, 0])


@pytest.mark.parametrize(("weights", "activations"), PAIRS, ids=str)
def test_quantised_activations(backend, rng, weights, activations):
    for k in (K, K + 1):
        q, x = (
            exact_operand(rng, (len(COUNTS), N, k), *weights),
            exact_operand(rng, (sum(COUNTS), k), *activations),
        )
        y = nf.grouped_gemm(x, q, counts=COUNTS, device=backend)
        assert y.dtype == np.float32
        assert_exact_product(y, x, q, COUNTS)


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_each_matrix_of_quantised_activations_keeps_its_scale(backend, rng, format):
    q, x = exact_operand(rng, (N, 32), format), exact_operand(rng, (4, 3, 32), format)
    expected = reference.linear(reference.dequantize(x), reference.dequantize(q))
    np.testing.assert_array_equal(nf.linear(x, q, device=backend), expected)


@pytest.mark.parametrize("block", ["row", 128])
def test_fp8_sums_stay_accurate_over_a_long_k(fast_device, rng, block):
    """All products are positive, so an accumulator that drops bits would fall short by over 1%."""
    q, x = (nf.quantize(rng.random((rows, 16384)), "fp8", block=block) for rows in (64, 16))
    expected = reference.linear(reference.dequantize(x), reference.dequantize(q), compute_dtype=np.float32)
    np.testing.assert_allclose(nf.linear(x, q, device=fast_device), expected, rtol=2**-9)


def test_quantised_activations_are_not_rounded(device):
    x = nf.QuantizedArray("fp8", np.uint8([[0x38]]), np.float32([[1 + 2**-20]]))
    assert nf.linear(x, nf.quantize(np.ones((1, 1)), "mxfp4"), device=device)[0, 0] == np.float32(1 + 2**-20)


@pytest.mark.parametrize("compute_dtype", [BFLOAT16, np.float32])
def test_hadamard_weights_rotate_x_before_it_is_rounded(device, rng, compute_dtype):
    q, x = exact_operand(rng, (1, N, 48), "nvfp4", hadamard=True), rng.standard_normal((3, 48), np.float32)
    plain = nf.QuantizedArray("nvfp4", q.data, q.scales, q.global_scale)
    y = nf.grouped_gemm(x, nf.prepare(q, device=device), counts=[3], compute_dtype=compute_dtype)
    assert_close_product(y, reference.rotate(x), plain, [3], compute_dtype=compute_dtype)
    np.testing.assert_allclose(y, x @ reference.dequantize(q)[0].T, atol=0.5)


def test_two_rotated_operands(device, rng):
    q, x = (exact_operand(rng, shape, "mxfp4", hadamard=True) for shape in ((N, 48), (3, 48)))
    expected = reference.linear(reference.dequantize(x), reference.dequantize(q), compute_dtype=np.float32)
    np.testing.assert_array_equal(nf.linear(x, q, device=device), expected)


@pytest.mark.parametrize(
    ("format", "block"), [("nvfp4", None), ("fp8", 128), ("fp8", "row"), ("mxfp6_e2m3", None)]
)
def test_empty_sizes(device, rng, format, block):
    for rows, n, k in [(0, 4, 32), (3, 0, 32), (3, 4, 0)]:
        q, x = (exact_operand(rng, shape, format, block) for shape in ((1, n, k), (rows, k)))
        assert_exact_product(nf.grouped_gemm(x, nf.prepare(q, device=device), counts=[rows]), x, q, [rows])


@pytest.mark.parametrize(
    ("format", "block"), [("nvfp4", None), ("fp8_e5m2", None), ("fp8", "row"), ("fp8", 128)]
)
@pytest.mark.parametrize(("x_size", "w_size"), [(1e36, 1e-10), (1e-10, 1e36), (1e-30, 1e30), (1e30, 1e-32)])
def test_sums_overflow_only_where_the_true_products_do(device, rng, format, block, x_size, w_size):
    """A scale that waited for the end would leave the sums of large inputs and whole codes infinite."""
    q = nf.quantize(w_size * rng.standard_normal((1, N, K)), format, block=block)
    x = np.float32(x_size * rng.standard_normal((2, K)))
    y = nf.grouped_gemm(x, q, counts=[2], compute_dtype=np.float32, device=device)
    assert np.isfinite(y).all()
    assert_close_product(y, x, q, [2], compute_dtype=np.float32)
