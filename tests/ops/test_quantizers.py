"""The search for scales, the caller's own scales, and GPTQ."""

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from tests.ops.test_blocks import check
from tests.support import assert_same_quantized, awkward_values, on_gpu, rounded


@pytest.mark.parametrize(
    ("format", "options", "shape"),
    [
        ("nvfp4", {}, (-1,)),
        ("nvfp4", {"block": (2, 16)}, (2, 1, -1)),
        ("mxfp4", {"axis": 1}, (3, 1)),
        ("mxfp4", {"block": "row"}, (2, 3, -1)),
        ("int4", {}, (3, -1)),
    ],
)
def test_a_weighted_search(device, rng, format, options, shape):
    x = awkward_values(rng, (2, 3, 20 if SIMULATED else 300))
    importance = rng.random([x.shape[-1] if size < 0 else size for size in shape]) ** 4
    check(x, format, device, recipe="search", importance=importance, **options)


def test_a_search_over_rows_that_are_cut_into_pieces(rng):
    x = rng.standard_normal((2, (1 << 18) + 100), np.float32)
    check(x, "mxfp4", "cpu", recipe="search", block=(2, 200), importance=rng.random(x.shape[-1]))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
def test_the_search_lowers_the_error_that_it_is_told_of(rng, format):
    x, importance = rng.standard_t(4, (64, 256)).astype(np.float32), rng.random(256) ** 8
    options = {}, {"recipe": "search"}, {"recipe": "search", "importance": importance}
    squares = [np.square(nf.fake_quantize(x, format, **each) - x) for each in options]
    assert squares[1].sum() < squares[0].sum()
    assert (squares[2] * importance).sum() < 0.95 * (squares[1] * importance).sum()


@pytest.mark.parametrize(
    ("format", "options"),
    [("nvfp4", {}), ("nvfp4", {"block": (2, 16)}), ("mxfp4", {"axis": 1}), ("fp8", {"block": (2, 16)})],
)
def test_the_callers_own_scales(device, rng, format, options):
    x, other = awkward_values(rng, (2, 2, 3, 32))
    own = reference.quantize(other, format, **options)
    options |= {"scales": own.scales, "global_scale": own.global_scale}
    q = check(x, format, device, **options)
    assert_same_quantized(nf.quantize(other, format, device=device, **options), own)
    if q.format.scale:
        options["scales"] = reference.decode(own.scales, q.format.scale)
        assert_same_quantized(nf.quantize(x, format, device=device, **options), q)


def test_a_global_scale_alone(device, rng):
    q = check(rng.standard_normal((2, 3, 32), np.float32), "nvfp4", device, global_scale=[0.01, 0.125])
    assert q.global_scale.tolist() == np.float32([0.01, 0.125]).tolist()


def test_arrays_on_a_gpu(cuda, rng):
    x, importance = rng.standard_normal((3, 32), np.float32), rng.random(32, np.float32)
    expected = reference.quantize(x, "nvfp4", recipe="search", importance=importance)
    q = nf.quantize(on_gpu(x), "nvfp4", recipe="search", importance=on_gpu(importance))
    assert_same_quantized(q, expected)
    assert_same_quantized(
        nf.quantize(on_gpu(x), "nvfp4", scales=q.scales, global_scale=q.global_scale), expected
    )
    q = nf.gptq(on_gpu(x), on_gpu(x.T @ x), "nvfp4")
    assert q.device == "cuda:0"
    assert_same_quantized(q, nf.gptq(x, x.T @ x, "nvfp4"))


def correlated(rng, tokens, k):
    mixing = rng.standard_normal((k, k)) * np.logspace(0, -2, k)[:, None]
    return (rng.standard_normal((tokens, k)) @ mixing * rng.lognormal(size=k)).astype(np.float32)


@pytest.mark.parametrize("shrinkage", [0, 0.2])
def test_gptq_gives_the_codes_of_the_papers_algorithm(rng, shrinkage):
    w, x = rng.standard_normal((20, 96), np.float32), correlated(rng, 500, 96)
    hessian = (x.T @ x).astype(np.float64)
    q = nf.gptq(w, hessian, "mxfp4", recipe="even", shrinkage=shrinkage)
    order = np.argsort(-hessian.diagonal())
    np.testing.assert_array_equal(q.scales, reference.quantize(w, "mxfp4", recipe="even").scales)
    scales = reference.decode(q.scales, "e8m0").repeat(32, 1)[:, order]
    damped = hessian[np.ix_(order, order)] + np.diag(
        0.01 * hessian.diagonal().mean() + shrinkage * hessian.diagonal()[order]
    )
    upper, rest = np.linalg.cholesky(np.linalg.inv(damped)).T, w[:, order].astype(np.float64)
    for j in range(96):
        column = reference.decode(reference.encode(rest[:, j] / scales[:, j], "e2m1"), "e2m1") * scales[:, j]
        rest[:, j:] -= np.outer((rest[:, j] - column) / upper[j, j], upper[j, j:])
    np.testing.assert_allclose(nf.dequantize(q)[:, order], rest, atol=1e-6)


@pytest.mark.parametrize(
    ("format", "options"), [("nvfp4", {}), ("mxfp4", {"hadamard": True}), ("int4", {"block": (8, 32)})]
)
def test_gptq_lowers_the_outputs_error(rng, format, options):
    w, x = rng.standard_normal((3, 21, 64), np.float32), correlated(rng, 200, 64)
    inputs = (
        x,
        x[:5] * (np.arange(64) > 9),
        0 * x,
    )  # The second has a singular Hessian, and the last no tokens.
    q = nf.gptq(w, np.stack([each.T @ each for each in inputs]), format, **options)
    ours, nearest = reference.dequantize(q), rounded(w, format, recipe="search", **options)
    for expert, each in enumerate(inputs[:2]):
        errors = [np.linalg.norm(each @ (values - w)[expert].T) for values in (ours, nearest)]
        assert errors[0] < 0.7 * errors[1]
    np.testing.assert_array_equal(ours[2], nearest[2])


def test_shrinkage_helps_on_inputs_that_the_samples_did_not_show(rng):
    w, x = rng.standard_normal((64, 128), np.float32), rng.standard_normal((100, 128), np.float32)
    # For independent inputs of one size, the outputs' expected error is the weights' own.
    shrunk, plain = (nf.gptq(w, x.T @ x, "nvfp4", **options) for options in ({}, {"shrinkage": 0}))
    errors = [np.linalg.norm(reference.dequantize(q) - w) for q in (shrunk, plain)]
    assert errors[0] < 0.8 * errors[1]


X = np.ones((2, 32), np.float32)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("needs recipe='search'", lambda: nf.quantize(X, "nvfp4", importance=X[0])),
        ("importance has shape", lambda: nf.quantize(X, "nvfp4", recipe="search", importance=[1, 2])),
        ("importance holds -1", lambda: nf.quantize(X, "nvfp4", recipe="search", importance=-X)),
        ("hadamard", lambda: nf.quantize(X, "nvfp4", recipe="search", importance=X, hadamard=True)),
        ("at most 65536", lambda: nf.quantize(np.ones((300, 300)), "fp8", recipe="search")),
        ("give that too", lambda: nf.quantize(X, "nvfp4", scales=X[:, :2])),
        ("scales has shape", lambda: nf.quantize(X, "mxfp4", scales=X)),
        ("scales has dtype int64", lambda: nf.quantize(X, "mxfp4", scales=[[127], [127]])),
        ("a negative one", lambda: nf.quantize(X, "mxfp4", scales=-X[:, :1])),
        ("only one can be given", lambda: nf.quantize(X, "nvfp4", amax=1, global_scale=1)),
        ("global_scale holds 0", lambda: nf.quantize(X, "nvfp4", global_scale=0)),
        ("hessian has shape", lambda: nf.gptq(X, np.eye(2), "nvfp4")),
        ("hessian holds NaN", lambda: nf.gptq(X, np.full((32, 32), np.nan), "nvfp4")),
        ("negative number", lambda: nf.gptq(X, -np.eye(32), "nvfp4")),
        ("positive semidefinite", lambda: nf.gptq(X, 10 - 9 * np.eye(32), "nvfp4")),
        ("shrinkage is -1", lambda: nf.gptq(X, np.eye(32), "nvfp4", shrinkage=-1)),
        ("no option 'axis'", lambda: nf.gptq(X, np.eye(32), "nvfp4", axis=0)),
    ],
)
def test_bad_input(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
