"""A QuantizedArray as an array: each operation gives what NumPy's does of the decoded values, or raises."""

import pickle

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from tests.support import BFLOAT16, assert_same, awkward_values, exact_operand, on_gpu, on_host

KINDS = [
    ("nvfp4", {}),
    ("nvfp4", {"block": (2, 16), "hadamard": True}),
    ("mxfp6_e2m3", {"block": 16}),
    ("fp8", {"block": (2, 16)}),
    ("fp8", {}),
]
OPERATIONS = [
    lambda a: a.T,
    lambda a: a.mT,
    lambda a: a.T.T[1],
    lambda a: a[0].T[16:32, 1:],
    lambda a: a[..., 16:],
    lambda a: a[:, 1:3, :16],
    lambda a: a[:, -1],
    lambda a: a[1, 2],
    lambda a: a[1, 2][32:],
    lambda a: a[::-1, ::2],
    lambda a: a[:, :0],
    lambda a: a[..., 5:5],
    lambda a: a[[1, 1, 0]],
    lambda a: a.mT[:, :16, 0],
    lambda a: a.reshape(-1, 48),
    lambda a: a.reshape(-1, 48).T,
    lambda a: a.reshape((4, 1, 2, 48)),
]


def quantized(rng, format, options, shape=(2, 4, 48)):
    return nf.quantize(awkward_values(rng, shape, specials=False), format, **options)


@pytest.mark.parametrize(("format", "options"), KINDS[:1] if SIMULATED else KINDS)
def test_rearranging_commutes_with_decoding(device, rng, format, options):
    q = quantized(rng, format, options)
    for operation in OPERATIONS:
        result = operation(q.to(device))
        assert result.device[:4] == device
        assert_same(result.dequantize(), operation(reference.dequantize(q)))
        assert_same(reference.dequantize(pickle.loads(pickle.dumps(result))), result.dequantize(device="cpu"))


def test_slices_may_end_anywhere_and_start_inside_a_last_block(rng):
    q = quantized(rng, "mxfp6_e2m3", {"block": 5})
    for key in (np.s_[..., 5:12], np.s_[..., 6:9], np.s_[..., -3:]):
        assert_same(q[key].dequantize(), reference.dequantize(q)[key])


@pytest.mark.parametrize(("format", "options"), KINDS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concatenate(rng, format, options, axis):
    limit = {"amax": 100} if axis == -1 and format == "nvfp4" else {}
    qs = [
        quantized(rng, format, options | limit, np.insert([3, 48] if axis >= 0 else [2, 3], axis % 3, size))
        for size in ((48, 48, 16) if axis == -1 else (2, 3, 1))
    ]
    expected = np.concatenate([reference.dequantize(q) for q in qs], axis)
    assert_same(nf.concatenate(qs, axis).dequantize(), expected)
    assert_same(nf.concatenate([q.T for q in qs], 2 - axis % 3).dequantize(), expected.T)


def test_concatenated_weights_multiply_with_their_own_global_scales(device, rng):
    qs = [nf.quantize(size * rng.standard_normal((n, 32)), "nvfp4") for size, n in ((1, 4), (100, 2))]
    y = nf.linear(np.eye(32, dtype=np.float32), nf.concatenate(qs), device=device)
    np.testing.assert_allclose(y.T, np.concatenate([reference.dequantize(q) for q in qs]), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_matmul_does_not_round_the_other_side(device, rng, dtype):
    q, place = (
        exact_operand(rng, (6, 32), "nvfp4"),
        on_gpu if device == "cuda" and dtype == np.float32 else np.asarray,
    )
    w, x, dy = reference.dequantize(q), *(rng.standard_normal((3, k)).astype(dtype) for k in (32, 6))
    there = q.to(device) if place is on_gpu else q
    for actual, expected in [
        (place(x) @ there.T, x @ w.T),
        (place(dy) @ there, dy @ w),
        (q @ x.T, w @ x.T),
        (q.T @ dy[0], w.T @ dy[0]),
        (q @ q.T, w @ w.T),
        (q.T @ q, w.T @ w),
    ]:
        tolerance = 1e-5 if dtype == np.float32 else 2**-8
        np.testing.assert_allclose(on_host(actual).astype(float), expected, rtol=tolerance, atol=1e-5)


def test_compare_measures_arrays_as_they_are(rng):
    x = rng.standard_normal((32, 32), np.float32)
    q, exact = nf.quantize(x, "nvfp4", axis=0), nf.compare(x, [("nvfp4", {"axis": 0})])[0]
    rows = nf.compare(x, [q, {"mine": q}])
    assert [row.format for row in rows] == ["nvfp4", "mine"]
    assert rows[0][1:] == rows[1][1:] == exact[1:]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("must start at a multiple of 16", lambda q: q[:, 8:]),
        ("have no step", lambda q: q[:, ::2]),
        ("is not a block", lambda q: q[0, 1]),
        ("too many indices", lambda q: q[0, 1, 2]),
        ("must keep its size", lambda q: q.reshape(4, 16)),
        ("cannot cut a rotated run", lambda q: nf.quantize(np.ones(32), "nvfp4", hadamard=True)[:8]),
        (
            "a row has one global scale",
            lambda q: nf.concatenate([q, nf.quantize(np.ones((2, 16)), "nvfp4")], 1),
        ),
        ("whole blocks", lambda q: nf.concatenate([q[:, :8], q], 1)),
        ("has format", lambda q: nf.concatenate([q, nf.quantize(np.ones((2, 32)), "mxfp4")])),
        ("does not join", lambda q: nf.concatenate([q, q[:, :16]])),
        ("sums over 2 values", lambda q: np.ones(32) @ q),
        ("use grouped_gemm", lambda q: np.ones(2) @ nf.stack([q])),
        ("but x has", lambda q: nf.compare(np.ones(32), q)),
    ],
)
def test_what_cannot_be_exact_raises(message, call):
    with pytest.raises((IndexError, ValueError), match=message):
        call(nf.quantize(np.full((2, 32), 3.0), "nvfp4"))
