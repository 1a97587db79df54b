"""`encode`, `decode`, `pack` and `unpack`, on every backend."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from tests.support import (
    BFLOAT16,
    ELEMENTS,
    ROUNDINGS,
    SIGNED_ELEMENTS,
    assert_same,
    awkward_values,
    on_gpu,
    seeded,
)

ML_DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
GFLOAT = {name: getattr(gfloat.formats, f"format_info_ocp_{name}") for name in ML_DTYPES if name != "e8m0"}
GFLOAT_MODES = {
    "nearest": (gfloat.RoundMode.TiesToEven, 0),
    "toward_zero": (gfloat.RoundMode.TowardZero, 0),
    "stochastic": (gfloat.RoundMode.Stochastic, 16),
    "stochastic_fast": (gfloat.RoundMode.StochasticFastest, 8),
}


def all_codes(name):
    return np.arange(1 << nf.get_format(name).bits, dtype=np.uint8)


def around_every_boundary(name, dtype):
    """Each value and each tie of the format, their neighbours in `dtype`, and the special values."""
    values = reference.decode(all_codes(name), name).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    beyond = 2 * values[-1] - values[-2]
    points = np.concatenate([values, (values + np.append(values[1:], beyond)) / 2, [beyond, 0, 1e-45, 3e38]])
    with np.errstate(over="ignore"):
        points = points.astype(dtype)
        near = [points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf)), [np.inf, np.nan]]
    return np.concatenate([np.concatenate(near), -np.concatenate(near)], dtype=dtype)


@pytest.mark.parametrize("name", ELEMENTS)
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32, np.float64])
def test_every_code_decodes(device, name, dtype):
    codes = all_codes(name)
    with np.errstate(over="ignore"):
        assert_same(
            nf.decode(codes, name, dtype=dtype, device=device), reference.decode(codes, name).astype(dtype)
        )


@pytest.mark.parametrize("name", ML_DTYPES)
def test_narrow_arrays_decode_as_ml_dtypes_casts_them(device, name):
    narrow = all_codes(name).view(ML_DTYPES[name])
    assert_same(nf.decode(narrow, device=device), narrow.astype(np.float32))


def test_the_formats_that_no_other_library_has():
    assert nf.decode(np.arange(16), "e0m3").tolist() == [*range(8), *range(0, -8, -1)]
    assert nf.decode([0x01, 0x10, 0x30, 0x7E], "e3m4").tolist() == [2**-6, 0.25, 1, 30]


@pytest.mark.parametrize("name", ELEMENTS)
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_every_16_bit_input(fast_device, name, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    codes = nf.encode(x, name, device=fast_device)
    assert_same(codes, reference.encode(x, name))
    if name in GFLOAT:
        largest = nf.get_format(name).max
        with np.errstate(invalid="ignore"):
            wide = x.astype(np.float32)
        numbers = ~np.isnan(wide)
        clipped = np.clip(wide[numbers], -largest, largest)
        assert_same(codes[numbers], clipped.astype(ML_DTYPES[name]).view(np.uint8))
        rounded = gfloat.round_ndarray(GFLOAT[name], clipped.astype(np.float64), sat=True)
        assert_same(reference.decode(codes[numbers], name), rounded.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize(
    ("name", "rounding"), [*[(n, r) for n in SIGNED_ELEMENTS for r in ROUNDINGS[:2]], ("e8m0", "nearest")]
)
def test_both_neighbours_of_every_tie(device, name, rounding, saturate, dtype):
    x, options = around_every_boundary(name, dtype), {"rounding": rounding, "saturate": saturate}
    x = x[::7] if SIMULATED else x
    assert_same(nf.encode(x, name, **options, device=device), reference.encode(x, name, **options))


@pytest.mark.parametrize("name", GFLOAT)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_every_rounding_agrees_with_gfloat(fast_device, rng, name, rounding):
    (mode, width), largest = GFLOAT_MODES[rounding], nf.get_format(name).max
    x = np.concatenate([around_every_boundary(name, np.float32), awkward_values(rng, (20000,))])
    x = np.clip(x[~np.isnan(x)], -largest, largest)
    bits = rng.integers(0, 1 << width, x.shape).astype(f"u{width // 8}") if width else None
    expected = gfloat.round_ndarray(
        GFLOAT[name],
        x.astype(np.float64),
        mode,
        sat=True,
        srbits=bits if bits is None else bits.astype(int),
        srnumbits=width,
    )
    codes = nf.encode(x, name, rounding=rounding, random_bits=bits, device=fast_device)
    assert_same(reference.decode(codes, name), expected.astype(np.float32))
    assert_same(codes, reference.encode(x, name, rounding=rounding, random_bits=bits))


@pytest.mark.parametrize(
    ("x", "name", "saturate", "expected"),
    [
        ([464, 465, 3e10], "e4m3", True, [448, 448, 448]),
        ([464, 465, 3e10], "e4m3", False, [448, np.nan, np.nan]),
        ([61439, 61440, -np.inf], "e5m2", False, [57344, np.inf, -np.inf]),
        ([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], "e2m1", True, [0, 1, 1, 2, 2, 4, 4]),
        ([np.nan, -np.nan, -np.inf, -0.0], "e2m1", True, [6, 6, -6, -0.0]),
        ([1.0625 + 2**-40], "e4m3", True, [1.125]),
        ([0, -0.0, 1.5, 1.49, -1, np.inf], "e8m0", True, [2**-127, 2**-127, 2, 1, np.nan, 2.0**127]),
    ],
)
def test_known_answers(device, x, name, saturate, expected):
    assert_same(
        reference.decode(nf.encode(x, name, saturate=saturate, device=device), name), np.float32(expected)
    )


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integers(device, dtype):
    x = np.array([0, 1, 17, 19, 100, 127, -1, -17, -128]).astype(dtype)
    assert_same(nf.encode(x, "e5m2", device=device), reference.encode(x.astype(np.float64), "e5m2"))


def test_wide_integers_are_rounded_once(device):
    tie = 3 << 60
    assert nf.encode(np.array([tie - 1, tie], np.int64), "e8m0", device=device).tolist() == [188, 189]
    assert nf.encode(np.array([4 * tie - 1, 4 * tie], np.uint64), "e8m0", device=device).tolist() == [
        190,
        191,
    ]


@pytest.mark.parametrize("name", SIGNED_ELEMENTS)
def test_round_ups_over_all_256_random_bytes(fast_device, rng, name):
    grid = reference.decode(np.arange(nf.get_format(name).max_code + 1), name).astype(np.float64)
    below = np.repeat(np.arange(len(grid) - 1), 8)
    fractions = np.tile([0, 2**-9, 2**-8, 0.25, 0.5 - 2**-18, 0.5, 0.7, 1 - 2**-18], len(grid) - 1)
    x = np.broadcast_to(
        (grid[below] + fractions * np.diff(grid)[below]).astype(np.float32), (256, len(below))
    )
    bits = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], x.shape)
    codes = nf.encode(x, name, rounding="stochastic_fast", random_bits=bits, device=fast_device)
    assert np.isin(codes - below, [0, 1]).all()
    assert_same((codes - below).sum(axis=0), np.floor(fractions * 256).astype(int))


@pytest.mark.parametrize("name", SIGNED_ELEMENTS)
@pytest.mark.parametrize("rounding", ROUNDINGS[2:])
@pytest.mark.parametrize("offset", [0, 5, 2**40 + 16])
def test_the_generator_gives_each_position_its_bits(device, rng, name, rounding, offset):
    x, options = awkward_values(rng, (3, 23) if SIMULATED else (50, 203)), seeded(rounding, offset)
    bits = reference.random_bits(x.shape, rounding, options["seed"], offset)
    expected = reference.encode(x, name, rounding=rounding, random_bits=bits)
    assert_same(nf.encode(x, name, **options, device=device), expected)


@pytest.mark.parametrize("rounding", ROUNDINGS[2:])
def test_stochastic_rounding_of_a_constant(fast_device, rounding):
    x = np.full((2, 1 << 16), 2.5, np.float32)
    first, second, fresh, other = (
        nf.decode(nf.encode(x, "e2m1", rounding=rounding, seed=seed, device=fast_device), "e2m1")
        for seed in (1, 2, None, None)
    )
    assert set(np.unique(first)) == {2, 3}
    for agreement in (first == 2, first[0] == first[1], first == second, fresh == other):
        assert abs(agreement.mean() - 0.5) < 0.02


@pytest.mark.parametrize("cut", [16, 37])
def test_chunks_round_as_one_call_does(device, rng, cut):
    x, options = rng.standard_normal(100, np.float32), {"rounding": "stochastic", "seed": 7, "device": device}
    chunks = [nf.encode(x[:cut], "e2m1", **options), nf.encode(x[cut:], "e2m1", offset=cut, **options)]
    assert_same(np.concatenate(chunks), nf.encode(x, "e2m1", **options))


@settings(max_examples=10 if SIMULATED else 40)
@given(data=st.data(), shape=arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
def test_any_shape_and_strides(device, data, shape):
    whole = awkward_values(np.random.default_rng(0), shape)
    x = whole[(*data.draw(st.tuples(*map(st.slices, shape))), ...)]
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    x = x.astype(">f4") if data.draw(st.booleans()) else x
    bits = reference.random_bits(x.shape, "stochastic", 3)
    codes = nf.encode(x, "e4m3", rounding="stochastic", seed=3, device=device)
    assert_same(codes, reference.encode(x, "e4m3", rounding="stochastic", random_bits=bits))
    assert_same(nf.decode(codes.T, "e4m3", device=device), reference.decode(codes.T, "e4m3"))


def test_scalars_and_lists(device):
    assert_same(nf.encode(1.5, "e2m1", device=device), np.uint8(3))
    assert_same(nf.decode(3, "e2m1", device=device), np.float32(1.5))
    assert_same(nf.encode([[1, -2]], "e2m1", device=device), np.uint8([[2, 12]]))
    assert_same(nf.decode([], "e2m1", device=device), np.float32([]))


@pytest.mark.parametrize("key", [np.s_[1:], np.s_[::3], np.s_[16:]])
def test_unaligned_and_strided_device_arrays(cuda, rng, key):
    x, bits = awkward_values(rng, (83,)), rng.integers(0, 1 << 16, 83, np.uint16)
    expected = reference.encode(x, "e3m2", rounding="stochastic", random_bits=bits)
    assert_same(nf.encode(on_gpu(x)[key], "e3m2"), reference.encode(x[key], "e3m2"))
    assert_same(
        nf.encode(on_gpu(x)[key], "e3m2", rounding="stochastic", random_bits=on_gpu(bits)[key]), expected[key]
    )
    assert_same(nf.decode(on_gpu(expected | 0xC0)[key], "e3m2"), reference.decode(expected[key], "e3m2"))


@pytest.mark.parametrize("name", ["e2m1", "e3m2", "e4m3"])
@pytest.mark.parametrize("shape", [(0,), (1,), (7,), (3, 0), (0, 3), (2, 3, 5), (2, 70)])
def test_pack_and_unpack(device, rng, name, shape):
    codes = rng.choice(all_codes(name), shape)
    assert_same(nf.pack(codes, name, device=device), reference.pack(codes, name))
    assert_same(nf.unpack(reference.pack(codes, name), name, shape[-1], device=device), codes)


def test_the_order_of_packed_codes(device):
    assert nf.decode(nf.unpack([0x21], "e2m1", 2, device=device), "e2m1").tolist() == [0.5, 1]
    assert nf.pack([1, 2, 3, 4], "e3m2", device=device).tobytes() == (
        1 | 2 << 6 | 3 << 12 | 4 << 18
    ).to_bytes(3, "little")


def test_rows_longer_than_a_piece_of_cpu_work(rng):
    codes = rng.integers(0, 64, (2, 600_001), np.uint8)
    assert_same(nf.pack(codes, "e2m3"), reference.pack(codes, "e2m3"))
    assert_same(nf.unpack(reference.pack(codes, "e2m3"), "e2m3", 600_001), codes)
    assert_same(nf.encode(reference.decode(codes, "e2m3"), "e2m3"), codes)
