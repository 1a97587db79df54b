"""`modmatmul` against the oracle, with no tolerance."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from numbafp4.cpu import modular as cpu
from tests.support import MODULI, captured, on_gpu, on_host, worst_entry

DIGIT_METHODS = ["base256", "base128", "crt", "base13"]
METHODS = [*DIGIT_METHODS, "simt", "auto"]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
any_modulus = st.integers(1, 64).flatmap(
    lambda bits: st.integers(max(2, 2 ** (bits - 1)), max(2, 2**bits - 1))
)


def assert_right(a, b, modulus, **options):
    c = on_host(nf.modmatmul(a, b, modulus, **options))
    np.testing.assert_array_equal(
        c.astype(np.uint64), reference.modmatmul(on_host(a), on_host(b), modulus), strict=True
    )


def any_values(rng, shape, dtype):
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values.flat[:1], values.flat[-1:] = limits.min, limits.max
    return values


@given(any_modulus, st.sampled_from(INTEGERS), st.sampled_from(INTEGERS), st.integers(0, 9))
def test_the_oracle_is_python_s_arithmetic(modulus, left, right, k):
    rng = np.random.default_rng(k)
    a, b = any_values(rng, (2, k), left), any_values(rng, (k, 3), right)
    expected = [
        [sum(int(x) * int(y) for x, y in zip(row, column, strict=True)) % modulus for column in b.T]
        for row in a
    ]
    assert reference.modmatmul(a, b, modulus).tolist() == expected


def test_the_oracle_on_a_long_sum():
    k, p = 2**21 + 3, 2**16 + 1
    assert reference.modmatmul(np.full(k, 0xFFFF), np.full(k, 0xFFFF), p) == k * 0xFFFF**2 % p


@pytest.mark.parametrize("method", METHODS)
def test_random_and_extreme_entries(backend, rng, method):
    m, n, k = (2, 3, 5) if SIMULATED else (37, 70, 261)
    for p in MODULI[:: 4 if SIMULATED else 1]:
        options = {"method": method, "device": backend}
        assert_right(
            rng.integers(0, p, (m, k), np.uint64), rng.integers(0, p, (k, n), np.uint64), p, **options
        )
        signed = any_values(rng, (m, k), np.int64), any_values(rng, (k, n), np.int64)
        assert_right(*signed, p, **options)
        for value in (np.uint64(p - 1), np.uint64(p // 2), np.uint64((p - 1) // 2), np.int64(-(2**63))):
            assert_right(np.full((m, k), value), np.full((k, n), value), p, **options)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=60)
@given(any_modulus, st.integers(1, 300))
def test_any_modulus(fast_device, method, modulus, k):
    rng = np.random.default_rng(k)
    a, b = any_values(rng, (5, k), np.int64), any_values(rng, (k, 6), np.int64)
    a[1], b[:, 1], a[2], b[:, 2] = modulus // 2, modulus // 2, -(modulus // 2), 0
    assert_right(a, b, modulus, method=method, device=fast_device)


@pytest.mark.parametrize("dtype", [*INTEGERS, np.dtype(">i4"), np.dtype(bool)], ids=str)
def test_every_dtype(device, rng, dtype):
    native = np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")
    a, b = (any_values(rng, shape, native).astype(dtype) for shape in ((5, 16), (16, 6)))
    for modulus in (13, 2**40 + 1):
        assert_right(a, b, modulus, method="base256", device=device)


@pytest.mark.parametrize("method", ["base256", "base13", "crt"])
def test_narrow_results(backend, rng, method):
    for modulus, dtype, n in [
        (13, "u1", 6),
        (128, "i1", 7),
        (256, "u1", 2),
        (2, "u1", 4),
        (65536, "u2", 3),
        (2**31, "i4", 5),
    ]:
        a, b, out = any_values(rng, (3, 32), "u1"), any_values(rng, (32, n), "u1"), np.full((3, n), 99, dtype)
        assert nf.modmatmul(a, b, modulus, method=method, dtype=dtype, out=out, device=backend) is out
        np.testing.assert_array_equal(out, reference.modmatmul(a, b, modulus))


def test_the_default_dtype():
    assert [nf.modmatmul([1], [1], p).dtype for p in (2, 2**63, 2**63 + 1)] == [np.int64, np.int64, np.uint64]


@pytest.mark.parametrize(
    ("method", "modulus"),
    [
        ("base256", 251),
        ("base256", 65535),
        ("base256", 2**64 - 1),
        ("base128", 127),
        ("base128", 2**40 + 1),
        ("crt", 65521),
        ("crt", 2**64 - 59),
        ("base13", 13),
        ("base13", 257),
        ("auto", 257),
        ("auto", 2**22 - 1),
        ("auto", 2**64 - 1),
    ],
)
def test_worst_digits_on_both_sides_of_each_bound(fast_device, method, modulus):
    """The moduli are odd, since a sum that wraps is still right modulo a power of two."""
    if method == "auto":  # the CPU's own digits have 22 bits
        value = modulus // 2 if modulus <= 2**22 else -(2**21) * (1 + 2**22) % modulus
        bounds = [1023, 2047, 682]
    else:
        scheme = nf.DigitScheme(modulus, method)
        value, bounds = worst_entry(scheme), [scheme.max_k(dtype) for dtype in (np.float32, np.int32)]
    for k in [k for bound in bounds for k in (bound, bound + 1, 2 * bound + 3) if bound < 4e7]:
        a = np.full((5 if k < 1e4 else 1, k), value, np.uint64)
        a[:, -1] = 1  # an odd sum is the first that a float loses
        c = nf.modmatmul(a, a.T, modulus, method=method, device=fast_device)
        assert (c == ((k - 1) * value**2 + 1) % modulus).all(), k


@pytest.mark.parametrize("k", [33024, 33025, 33026, 33040])
def test_bytes_that_are_not_reduced_at_the_bound(fast_device, k):
    a = np.full((1, k), 255, np.uint8)
    for p in (251, 13):
        assert nf.modmatmul(a, a.T, p, method="base256", device=fast_device) == k * 255**2 % p


@pytest.mark.parametrize("modulus", [13, 65521, 2**31 - 1, 2**64 - 1])
def test_the_largest_sums_that_each_number_of_residues_covers(fast_device, modulus):
    for k in (1, 30, 4000):
        k = nf.DigitScheme(modulus, "crt", k=k).max_k(np.int32)
        a = np.int64([[modulus // 2], [-(modulus // 2)]]).repeat(k, axis=1)
        c = nf.modmatmul(a, a.T, modulus, method="crt", device=fast_device)
        assert c[0].tolist() == [sign * k * (modulus // 2) ** 2 % modulus for sign in (1, -1)]


@pytest.mark.parametrize("method", DIGIT_METHODS)
def test_a_product_in_many_blocks(fast_device, monkeypatch, rng, method):
    monkeypatch.setattr(cpu, "_BLOCK_ITEMS", 1 << 14)
    if fast_device == "cuda":
        monkeypatch.setattr("numbafp4.kernels.modular.product._BLOCK_ITEMS", 1 << 14)
    a, b = any_values(rng, (140, 300), np.uint8), any_values(rng, (300, 150), np.uint8)
    for modulus in (251, 1009):
        assert_right(a, b, modulus, method=method, dtype=np.min_scalar_type(modulus), device=fast_device)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((4,), (4,)),
        ((4,), (4, 3)),
        ((2, 4), (4,)),
        ((2, 3, 4), (4, 5)),
        ((4,), (2, 4, 3)),
        ((2, 1, 2, 4), (3, 4, 2)),
        ((0, 4), (4, 3)),
        ((2, 0), (0, 3)),
        ((0,), (0,)),
        ((2, 4), (4, 0)),
        ((0, 2, 4), (4, 3)),
    ],
)
@pytest.mark.parametrize("method", ["crt", "auto"])
def test_shapes_are_those_of_matmul(device, rng, left, right, method):
    a, b = rng.integers(-99, 99, left), rng.integers(-99, 99, right)
    out = np.full(np.shape(a @ b), -1)
    np.testing.assert_array_equal(
        nf.modmatmul(a, b, 101, method=method, out=out, device=device), a @ b % 101, strict=True
    )


@pytest.mark.parametrize("method", ["base256", "simt"])
def test_strided_device_arrays(cuda, rng, method):
    a, b = any_values(rng, (2, 7, 12), np.uint8), any_values(rng, (12, 10), np.uint8)
    c = nf.modmatmul(on_gpu(a)[:, 1:6, 1::2], on_gpu(b)[::2, 3:], 251, method=method)
    np.testing.assert_array_equal(on_host(c), reference.modmatmul(a[:, 1:6, 1::2], b[::2, 3:], 251))


def test_python_integers_of_any_size():
    a, b, p = [[-1, 2**63], [10**40, 3]], np.array([2**70, -5], object), 2**61 - 1
    assert nf.modmatmul(a, b, p).tolist() == [(-(2**70) - 5 * 2**63) % p, (10**40 * 2**70 - 15) % p]
    assert nf.modmatmul([[-1, 2**63 + 1]], [1, 1], p).tolist() == [2**63 % p]
    assert nf.modmatmul([], [], p) == 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": np.ones((2, 3))}, TypeError, "a has dtype float64"),
        ({"b": [[1], [2.0], [3]]}, TypeError, "b has dtype float64"),
        ({"a": np.array([["x"] * 3], object)}, TypeError, "a has dtype object"),
        *[({"modulus": m}, ValueError, r"from 2 to 2\*\*64 - 1") for m in (1, 0, -7, 2**64, 10**5000)],
        *[({"modulus": m}, TypeError, "modulus must be an integer") for m in (13.0, "13", True, None)],
        ({"b": np.ones((2, 3), int)}, ValueError, r"a has shape \(2, 3\) and b has shape \(2, 3\)"),
        ({"a": 3}, ValueError, "scalar"),
        ({"a": np.ones((2, 2, 3), int), "b": np.ones((3, 3, 1), int)}, ValueError, "broadcast"),
        ({"dtype": np.uint8}, ValueError, "uint8 cannot hold residues up to 256; uint16"),
        ({"dtype": np.int64, "modulus": 2**63 + 1}, ValueError, "uint64"),
        ({"dtype": float}, TypeError, "integer dtype"),
        ({"method": "fft"}, ValueError, "method must be one of 'auto'"),
        ({"out": np.zeros((2, 1), np.int32)}, TypeError, "out has dtype int32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        nf.modmatmul(**{"a": np.ones((2, 3), int), "b": np.ones((3, 1), int), "modulus": 257} | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_graph_replays_on_new_entries(rng, method):
    torch = pytest.importorskip("torch")
    a, p = torch.zeros((300, 300), dtype=torch.int64, device="cuda"), 2013265921
    nf.modmatmul(a, a.T, p, method=method)
    with captured() as graph:
        c = nf.modmatmul(a, a.T, p, method=method)
    values = any_values(rng, (300, 300), np.int64)
    a.copy_(torch.from_numpy(values))
    graph.replay()
    np.testing.assert_array_equal(c.cpu().numpy(), reference.modmatmul(values, values.T, p))
