"""What `linear` and `grouped_gemm` compute, on every backend."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from tests.support import (
    BFLOAT16,
    assert_close_product,
    assert_exact_product,
    on_gpu,
    on_host,
    poisoned,
    random_weights,
    small_integers,
)

INTEGER_DTYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]


@pytest.mark.parametrize(
    ("counts", "n", "k"),
    [
        ([1], 1, 1),
        ([0, 3, 0], 5, 33),
        ([2, 5], 64, 64),
        ([3, 0, 1], 65, 63),
        ([7], 3, 131),
        ([0, 0, 2], 130, 8),
    ],
)
def test_small_integers_are_exact(device, rng, counts, n, k):
    q, x = random_weights(rng, (len(counts), n, k)), small_integers(rng, (sum(counts), k))
    bias, out = small_integers(rng, (len(counts), n)), poisoned((sum(counts), n), np.float32)
    assert nf.grouped_gemm(x, q, counts=counts, bias=bias, dtype=np.float32, out=out, device=device) is out
    assert_exact_product(out, x, q, counts, bias)


@pytest.mark.parametrize(("rows", "n", "k"), [(32, 32, 32), (300, 200, 96), (2, 3, 0), (0, 3, 32)])
def test_a_repeated_cpu_product_reads_each_calls_arrays_in_any_layout(rng, rows, n, k):
    for layout in (np.ascontiguousarray, np.asfortranarray, np.flipud):
        x, bias, q = small_integers(rng, (rows, k)), small_integers(rng, (n,)), random_weights(rng, (1, n, k))
        x, bias = layout(x), layout(bias)
        for w in (q[0], nf.prepare(q[0], device="cpu")):
            assert_exact_product(
                nf.linear(x, w, bias, dtype=np.float32, device="cpu"), x, q, [rows], bias[None]
            )


@settings(max_examples=40)
@given(
    counts=st.lists(st.sampled_from([0, 1, 2, 5, 6, 7, 9, 33, 200, 270]), min_size=1, max_size=5),
    n=st.integers(1, 300),
    k=st.one_of(st.integers(1, 200), st.sampled_from([1024, 1025, 2100])),
    prepared=st.booleans(),
)
def test_any_shape_is_exact(fast_device, counts, n, k, prepared):
    rng = np.random.default_rng(0)
    q, x = random_weights(rng, (len(counts), n, k)), small_integers(rng, (sum(counts), k), np.float32)
    w = nf.prepare(q, device=fast_device) if prepared else q
    assert_exact_product(nf.grouped_gemm(x, w, counts=counts, device=fast_device), x, q, counts)


@pytest.mark.parametrize("compute_dtype", [BFLOAT16, np.float32])
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32, np.float64])
def test_random_inputs_are_within_the_bound(device, rng, dtype, compute_dtype):
    counts, n, k = ([2, 1], 6, 70) if SIMULATED else ([40, 0, 17], 100, 500)
    q = nf.quantize(rng.standard_normal((len(counts), n, k)), "mxfp4")
    x, bias = rng.standard_normal((sum(counts), k)), rng.standard_normal((len(counts), n))
    y = nf.grouped_gemm(
        x, q, counts=counts, bias=bias, dtype=dtype, compute_dtype=compute_dtype, device=device
    )
    assert y.dtype == dtype
    assert_close_product(y, x, q, counts, bias, compute_dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, np.uint64, ">f4"])
def test_x_is_rounded_to_the_compute_dtype(device, dtype):
    one, x = nf.quantize(np.ones((1, 1)), "mxfp4"), np.array([[257], [259], [1027]], dtype)
    assert nf.linear(x, one, device=device).tolist() == [[256], [260], [1024]]
    assert nf.linear(x, one, compute_dtype="float32", device=device).tolist() == [[257], [259], [1027]]


@pytest.mark.parametrize(
    ("given_dtype", "expected"),
    [(BFLOAT16, BFLOAT16), ("f2", "f2"), ("f4", "f4"), ("f8", "f4"), ("i1", "f4"), ("?", "f4")],
)
def test_the_result_follows_the_dtype_of_x(device, given_dtype, expected):
    y = nf.linear(np.ones((1, 3), given_dtype), nf.quantize(np.ones((2, 3)), "mxfp4"), device=device)
    assert y.dtype == expected
    assert y.tolist() == [[3, 3]]


def test_every_scale_byte(device):
    """Each output is one weight, brought back into range by its activation."""
    scales, codes = np.arange(256, dtype=np.uint8), np.arange(16, dtype=np.uint8)
    value = reference.decode(codes, "e2m1").astype(np.float64) * 2.0 ** (scales[:, None].astype(int) - 127)
    fits = (np.abs(value) < 2.0**128) & ((np.abs(value) >= 2.0**-126) | (value == 0))
    fits[255] = True
    data = reference.pack(np.where(fits, codes, 0), "e2m1")
    q = nf.QuantizedArray("mxfp4", data, scales[:, None])
    y = nf.linear(np.eye(16, dtype=np.float32), q, device=device)
    np.testing.assert_array_equal(y.T[:255], np.where(fits, value, 0)[:255])
    assert np.isnan(y[:, 255]).all()


def test_a_nan_scale_among_small_ones_spoils_only_its_channel(device, rng):
    q = random_weights(rng, (4, 96), scales=(120, 129))
    scales = q.scales.copy()
    scales[2, 1] = 0xFF
    q, x = nf.QuantizedArray("mxfp4", q.data, scales), small_integers(rng, (2, 96), np.float32)
    y = nf.linear(x, q, device=device)
    assert np.isnan(y).tolist() == [[False, False, True, False]] * 2
    assert_exact_product(y, x, nf.stack([q]), [2])


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_activation_stays_in_its_row(device, special):
    q, x = nf.quantize(np.ones((2, 3, 40)), "mxfp4"), np.ones((4, 40), np.float32)
    x[2, 39] = special
    expected = np.repeat([[40], [40], [special], [40]], 3, axis=1)
    np.testing.assert_array_equal(nf.grouped_gemm(x, q, counts=[2, 2], device=device), expected)


def test_padding_in_the_last_byte_is_ignored(device):
    q = nf.QuantizedArray("mxfp4", np.array([[0x71]], np.uint8), np.array([[254]], np.uint8), shape=(1, 1))
    assert nf.linear([1.0], q, device=device).tolist() == [2.0**126]


def test_all_ones_with_k_2880(device):
    y = nf.linear(np.ones((1, 2880), np.float32), nf.quantize(np.ones((2, 2880)), "mxfp4"), device=device)
    assert y.tolist() == [[2880, 2880]]


@pytest.mark.parametrize(("rows", "n", "k"), [(0, 4, 32), (3, 0, 32), (3, 4, 0), (0, 0, 0)])
def test_empty_sizes(device, rng, rows, n, k):
    q, x, bias = random_weights(rng, (2, n, k)), small_integers(rng, (rows, k)), small_integers(rng, (2, n))
    for w in (q, nf.prepare(q, device=device)):
        assert_exact_product(
            nf.grouped_gemm(x, w, counts=[0, rows], bias=bias, device=device), x, q, [0, rows], bias
        )


@pytest.mark.parametrize("experts", [33, 1024, 3000])
def test_many_experts(fast_device, rng, experts):
    counts = rng.integers(0, 4, experts) * (rng.random(experts) < 0.6)
    q, x = random_weights(rng, (experts, 8, 32)), small_integers(rng, (counts.sum(), 32), np.float32)
    assert_exact_product(nf.grouped_gemm(x, q, counts=counts, device=fast_device), x, q, counts)


@pytest.mark.parametrize("leading", [(), (2,), (2, 1, 3)])
def test_linear_keeps_the_leading_axes(device, rng, leading):
    q, x, bias = random_weights(rng, (5, 24)), small_integers(rng, (*leading, 24), np.float32), np.arange(5)
    expected = reference.linear(x, reference.dequantize(q), bias)
    np.testing.assert_array_equal(
        nf.linear(x, q, bias, device=device), expected.astype(np.float32), strict=True
    )


def test_one_bias_serves_all_experts(device, rng):
    q, x, bias = (
        random_weights(rng, (2, 5, 8)),
        small_integers(rng, (3, 8), np.float32),
        np.arange(5, dtype="f2"),
    )
    assert_exact_product(
        nf.grouped_gemm(x, q, offsets=[0, 1, 3], bias=bias, device=device), x, q, [1, 2], bias
    )


def test_strided_host_operands(device, rng):
    big, x = random_weights(rng, (4, 6, 64)), small_integers(rng, (64, 6), np.float32).T[::-2]
    q = nf.QuantizedArray("mxfp4", big.data[::-2, ::2], big.scales[::-2, ::2])
    bias = np.broadcast_to(np.float32(2), (2, 3))
    assert_exact_product(nf.grouped_gemm(x, q, counts=[1, 2], bias=bias, device=device), x, q, [1, 2], bias)


@pytest.mark.parametrize("columns", [slice(0, 24), slice(1, 25), slice(0, 48, 2)])
def test_strided_device_operands(cuda, rng, columns):
    q, wide = random_weights(rng, (4, 5, 24)), small_integers(rng, (3, 48))
    bias, counts = small_integers(rng, (2, 10), np.float32), np.array([1, 9, 2, 9])
    y = nf.grouped_gemm(
        on_gpu(wide)[:, columns], q.to(cuda)[::2], counts=on_gpu(counts)[::2], bias=on_gpu(bias)[:, ::2]
    )
    assert_exact_product(y, wide[:, columns], q[::2], [1, 2], bias[:, ::2])


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_groups_of_any_integer_dtype(device, rng, dtype):
    q, x = random_weights(rng, (3, 2, 8)), small_integers(rng, (5, 8), np.float32)
    place = np.asarray if device == "cpu" else on_gpu
    for groups in ({"counts": [2, 0, 3]}, {"offsets": [0, 2, 2, 5]}):
        groups = {name: place(np.array(values, dtype)) for name, values in groups.items()}
        assert_exact_product(nf.grouped_gemm(place(x), q.to(device), **groups), x, q, [2, 0, 3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_past_the_last_device_offset_are_left_alone(cuda, rng, dtype):
    q, x = random_weights(rng, (2, 3, 8)), small_integers(rng, (6, 8))
    out = on_gpu(np.full((6, 3), 77, dtype))
    nf.grouped_gemm(on_gpu(x), q.to(cuda), offsets=on_gpu([0, 1, 4]), out=out, dtype=dtype)
    assert_exact_product(on_host(out)[:4], x[:4], q, [1, 3])
    assert (on_host(out)[4:] == 77).all()


@pytest.mark.parametrize("compute_dtype", [BFLOAT16, np.float32])
@pytest.mark.parametrize(
    "groups",
    [
        {"offsets": [0, 2**40, 3, 5]},
        {"offsets": [-7, -(2**62), 9, 2**63 - 1]},
        {"offsets": [5, 3, 1, 0]},
        {"counts": [-1, 2**31, 2**62]},
        {"counts": [4, 4, 4]},
    ],
)
def test_wrong_device_groups_stay_in_bounds(cuda, rng, groups, compute_dtype):
    """Each row is some expert's product or untouched, and the rows around the output are untouched."""
    q, x = random_weights(rng, (3, 4, 8)), small_integers(rng, (5, 8), np.float32)
    padded = on_gpu(np.full((9, 4), 0.125, np.float32))
    groups = {name: on_gpu(np.array(values, np.int64)) for name, values in groups.items()}
    nf.grouped_gemm(on_gpu(x), q.to(cuda), **groups, out=padded[2:7], compute_dtype=compute_dtype)
    result = on_host(padded)
    assert (result[[0, 1, 7, 8]] == 0.125).all()
    allowed = [reference.linear(x, weights) for weights in reference.dequantize(q)] + [np.full((5, 4), 0.125)]
    assert np.any([(result[2:7] == candidate).all(axis=1) for candidate in allowed], axis=0).all()


def test_results_return_to_where_x_was(cuda, rng):
    q, x = random_weights(rng, (1, 3, 8)), small_integers(rng, (2, 8))
    from_gpu_weights = nf.grouped_gemm(x, nf.prepare(q, device=cuda), counts=[2])
    computed_on_cpu = nf.grouped_gemm(on_gpu(x), q.to(cuda), counts=on_gpu([2]), device="cpu")
    assert isinstance(from_gpu_weights, np.ndarray)
    assert type(computed_on_cpu) is type(on_gpu(x))
    for y in (from_gpu_weights, computed_on_cpu, nf.grouped_gemm(x, nf.prepare(q), counts=[2], device=cuda)):
        assert_exact_product(y, x, q, [2])


def test_equal_calls_give_equal_bits(fast_device, rng):
    q, x = random_weights(rng, (3, 200, 1100)), rng.standard_normal((300, 1100), np.float32)
    first, second = (nf.grouped_gemm(x, q, counts=[100, 3, 197], device=fast_device) for _ in range(2))
    assert first.tobytes() == second.tobytes()


def test_prepared_weights_are_barely_larger_than_packed_ones(fast_device, rng):
    q = random_weights(rng, (2, 2880, 2880))
    w = nf.prepare(q, device=fast_device)
    assert (w.shape, w.format.name, w.device[:4]) == (q.shape, "mxfp4", fast_device)
    assert q.nbytes <= w.nbytes <= 1.001 * q.nbytes + 4 * 2 * 2880  # W4A8 keeps a float for each channel


def test_weights_past_two_to_the_31(fast_device):
    """The last expert's last channel holds the only weights that are not zero."""
    experts, n, k = 17, 16384, 16384
    data, scales = np.zeros((experts, n, k // 2), np.uint8), np.full((experts, n, k // 32), 127, np.uint8)
    data[-1, -1, -1] = 0x75
    x = np.ones((2, k), np.float32)
    y = nf.grouped_gemm(
        x, nf.QuantizedArray("mxfp4", data, scales), counts=[1] + [0] * 15 + [1], device=fast_device
    )
    assert data.size > 2**31
    assert y[1, -1] == 9
    assert np.count_nonzero(y) == 1


@pytest.mark.parametrize(
    ("rows", "experts", "goes"), [(256, 1, True), (255, 1, False), (256, 256, True), (256, 257, False)]
)
def test_only_large_host_products_go_to_a_gpu(monkeypatch, rows, experts, goes):
    """256 rows by 512 x 512 weights are the documented 2**26 multiplies."""
    asked = []
    monkeypatch.setattr("numbafp4.runtime.devices.gpu_count", lambda: asked.append("is there a GPU?"))
    q = nf.QuantizedArray("mxfp4", *(np.zeros((experts, 512, size), np.uint8) for size in (256, 16)))
    nf.grouped_gemm(np.ones((rows, 512), np.float32), q, counts=[rows] + [0] * (experts - 1))
    assert bool(asked) == goes
