"""`quantize`, `dequantize` and `stack`, on every backend."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from tests.support import (
    BFLOAT16,
    BLOCK_FORMATS,
    RECIPES,
    ROUNDINGS,
    assert_same,
    assert_same_quantized,
    awkward_values,
    on_gpu,
    on_host,
    seeded,
)

FLT_MAX = np.finfo(np.float32).max


def check(x, format, device, dtype=np.float32, **options):
    """Both directions against the reference."""
    expected = reference.quantize(x, format, **options)
    q = nf.quantize(x, format, device=device, **options)
    assert_same_quantized(q, expected)
    with np.errstate(over="ignore"):
        assert_same(
            nf.dequantize(q, dtype=dtype, device=device), reference.dequantize(expected).astype(dtype)
        )
    return q


def extremes(rng):
    """Matrices whose largest magnitudes run from zero, through the subnormals, to the largest float."""
    sizes = np.array([0, 1e-45, 1e-42, 3e-39, 1e-37, 7.8e-36, 1e-35, 1e-20, 1, 1e36, FLT_MAX])
    values = rng.uniform(-1, 1, (len(sizes), 1, 64)) * np.repeat([1, 1e-2, 1e-5, 1e-9], 16)
    values[..., 0] = 1
    return (values * sizes[:, None, None]).astype(np.float32)


@pytest.mark.parametrize(("format", "recipe"), RECIPES)
def test_every_format_and_recipe(device, rng, format, recipe):
    for shape in [(2, 2, 48)] if SIMULATED else [(2, 70, 160), (3, 75)]:
        check(
            awkward_values(rng, shape, specials=not format.startswith("fp8")), format, device, recipe=recipe
        )
    check(extremes(rng)[:, :, ::4] if SIMULATED else extremes(rng), format, device, recipe=recipe)


@pytest.mark.parametrize("recipe", [recipe for format, recipe in RECIPES if format == "nvfp4"])
def test_scales_on_the_edge_of_a_rounding(fast_device, rng, recipe):
    """Only these tell one order of float32 operations from another."""
    steps = reference.decode(np.arange(0x7F, dtype=np.uint8), "e4m3")
    edges = np.concatenate([steps[1:], (steps[1:] + steps[:-1]) / 2]) / steps[-1]
    maxima = (rng.uniform(1, 2, (8, 1, 1)) * edges[:, None]).astype(np.float32)
    neighbours = (maxima.view(np.int32) + np.int32([-1, 0, 1])).view(np.float32)
    x = np.repeat(neighbours, 16, axis=-1) * np.tile(np.linspace(1, 0, 16, dtype=np.float32), 3)
    check(x, "nvfp4", fast_device, recipe=recipe)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("rounding", ROUNDINGS[1:])
@pytest.mark.slow
def test_every_rounding(device, rng, format, rounding):
    for shape, offset in [((2, 21), 3)] if SIMULATED else [((2, 9, 96), 2**35), ((5, 43), 3)]:
        check(
            awkward_values(rng, shape, specials=not format.startswith("fp8")),
            format,
            device,
            **seeded(rounding, offset),
        )


@pytest.mark.parametrize(
    ("format", "block", "recipe"),
    [
        ("nvfp4", (16, 16), None),
        ("nvfp4", (16, 16), "four-over-six"),
        ("nvfp4", "tensor", None),
        ("nvfp4", 7, "four-over-six"),
        ("mxfp4", 16, None),
        ("mxfp4", "row", None),
        ("mxfp6_e3m2", (3, 5), None),
        ("mxfp8", (32, 32), None),
        ("mxfp8", 10**12, None),
        ("fp8", "row", None),
        ("fp8", "tensor", None),
        ("fp8", 128, None),
        ("fp8", (128, 128), None),
        ("fp8", (2, 40), None),
    ],
)
@pytest.mark.parametrize("axis", [-1, 1])
def test_blocks_and_axes(device, rng, format, block, recipe, axis):
    for shape in [(2, 18, 5)] if SIMULATED else [(2, 144, 272), (3, 32, 1200), (2, 33, 19)]:
        x = awkward_values(rng, shape)
        x[0] = np.nan_to_num(x[0], posinf=0, neginf=0)
        check(x, format, device, block=block, recipe=recipe, axis=axis)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_every_float_dtype_in_and_out(device, rng, dtype, axis):
    x = awkward_values(rng, (4, 20) if SIMULATED else (208, 144), dtype)
    for format in ("mxfp4", "mxfp6_e2m3"):
        check(x, format, device, dtype, axis=axis)


def test_input_is_first_rounded_to_float32(device):
    x = np.zeros((3, 32))
    x[:, 0], x[:, 1] = [1e39, 4, 4], [1, 0.25 + 2**-40, 0.25 + 2**-25]
    assert_same(check(x, "mxfp4", device).codes()[:, 1], np.uint8([0, 0, 1]))
    check(np.array([2**62, -(2**40) - 1, 3], np.int64), "mxfp8", device)


@pytest.mark.parametrize(
    ("format", "block"), [("nvfp4", None), ("mxfp4", None), ("fp8", "row"), ("mxfp8", 48)]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_hadamard(device, rng, format, block, axis):
    x = awkward_values(rng, (2, 48) if SIMULATED else (36, 96))
    x[-1] = FLT_MAX / 4 * (format != "nvfp4") * np.eye(1, x.shape[1])
    check(x if axis else x.T.copy(), format, device, BFLOAT16, block=block, axis=axis, hadamard=True)


def test_hadamard_is_an_orthogonal_rotation_with_fixed_signs(device):
    signs, sylvester = 1 - 2 * (0xD7E8 >> np.arange(16) & 1), np.ones((1, 1))
    for _ in range(4):
        sylvester = np.kron([[1, 1], [1, -1]], sylvester)
    q = nf.quantize(np.eye(16), "mxfp4", hadamard=True, device=device)
    rotated = nf.dequantize(nf.QuantizedArray("mxfp4", q.data, q.scales))
    np.testing.assert_array_equal(rotated, signs[:, None] * sylvester / 4)
    np.testing.assert_array_equal(nf.dequantize(q, device=device), np.eye(16))


@pytest.mark.parametrize("recipe", nf.get_format("nvfp4").recipes)
def test_a_given_amax(device, rng, recipe):
    x = rng.standard_normal((2, 2, 1, 32), np.float32)
    for amax in (1.5, 0, 1e-44, FLT_MAX, [1.0, 8.0], np.array([[3], [4]])):
        check(x, "nvfp4", device, amax=amax, recipe=recipe)


def test_an_amax_on_the_device(cuda, rng):
    x = rng.standard_normal((2, 2, 1, 32), np.float32)
    for amax in (
        np.float32([2.5]),
        np.float64([[3], [4]]),
        np.array([1, 8], BFLOAT16),
        np.float32([[1, 2], [3, -0.0]]),
    ):
        expected = reference.quantize(x, "nvfp4", amax=np.abs(amax))
        assert_same_quantized(nf.quantize(on_gpu(x), "nvfp4", amax=on_gpu(amax)), expected)
    q = nf.quantize(on_gpu(x), "nvfp4", amax=on_gpu(np.float32([[-1, np.inf], [np.nan, 5]])))
    assert np.isnan(on_host(nf.dequantize(q))).all(axis=(2, 3)).tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("rounding", ROUNDINGS[2:])
def test_given_random_bits(device, rng, rounding):
    x, dtype = rng.standard_normal((32, 4), np.float32), np.uint16 if rounding == "stochastic" else np.uint8
    bits = rng.integers(0, np.iinfo(dtype).max, (32, 4), dtype).T
    check(x, "mxfp4", device, axis=0, rounding=rounding, random_bits=bits)


def test_chunks_of_whole_blocks_equal_one_call(device, rng):
    x = rng.standard_normal((5, 32), np.float32)
    options = {"rounding": "stochastic", "seed": 9, "amax": 3.0, "device": device}
    chunks = [nf.quantize(x[:2], "nvfp4", **options), nf.quantize(x[2:], "nvfp4", offset=64, **options)]
    assert_same(np.concatenate([chunk.data for chunk in chunks]), nf.quantize(x, "nvfp4", **options).data)


@settings(max_examples=15 if SIMULATED else 120)
@given(data=st.data(), format=st.sampled_from(["mxfp4", "mxfp6_e2m3", "nvfp4", "fp8"]))
def test_any_shape_strides_and_axis(device, data, format):
    sizes = st.sampled_from([0, 1, 2, 3, 5] if SIMULATED else [0, 1, 2, 3, 4, 16, 33, 48])
    shape = tuple(data.draw(st.lists(sizes, min_size=1, max_size=3)))
    x = awkward_values(np.random.default_rng(0), shape, specials=data.draw(st.booleans()))
    x = x[data.draw(st.tuples(*[st.sampled_from([np.s_[:], np.s_[::-1], np.s_[::2]])] * len(shape)))]
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    x = x.astype(">f4") if data.draw(st.booleans()) else x
    block = data.draw(st.sampled_from([None, None, 3, "row", "tensor", (2, 3)]))
    check(x, format, device, axis=data.draw(st.integers(-x.ndim, x.ndim - 1)), block=block)


@pytest.mark.parametrize("key", [np.s_[:, :32], np.s_[:, 1:33], np.s_[::2, 16:], np.s_[:, ::2]])
@pytest.mark.parametrize("axis", [0, 1])
def test_strided_device_arrays(cuda, rng, key, axis):
    x = awkward_values(rng, (4 if SIMULATED else 32, 64))
    expected = reference.quantize(x[key], "mxfp4", axis=axis)
    assert_same_quantized(nf.quantize(on_gpu(x)[key], "mxfp4", axis=axis), expected)
    q = nf.quantize(x, "mxfp4")
    assert_same(nf.dequantize(q.to(cuda)[1::2]), reference.dequantize(q)[1::2])


def test_broadcast_and_read_only_input(device, rng):
    check(np.broadcast_to(rng.standard_normal(40, np.float32), (3, 40)), "mxfp4", device)


@pytest.mark.parametrize("format", ["mxfp6_e3m2", "nvfp4", "fp8"])
def test_rows_and_matrices_that_span_pieces_of_cpu_work(rng, format):
    for shape, block in [((2, 300_007), 48), ((3, 401, 300), (7, 100)), ((700, 400), None)]:
        check(
            awkward_values(rng, shape, specials=block is not None),
            format,
            "cpu",
            block=block,
            **seeded("stochastic"),
        )


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "mxfp4"])
def test_zeros_decode_to_zeros(device, format):
    assert_same(nf.dequantize(check(np.zeros((2, 32)), format, device)), np.zeros((2, 32), np.float32))
    values = nf.dequantize(check(np.repeat([0, 0.01], 16), format, device))
    np.testing.assert_allclose(values, np.repeat([0, 0.01], 16), rtol=0.2)


@pytest.mark.parametrize(
    ("x", "format", "recipe", "scale", "codes"),
    [
        ([2**-125, 2**-126, 0], "mxfp4", None, 0, [6, 4, 0]),
        ([np.nextafter(np.float32(8), 0)], "mxfp4", None, 127, [7]),
        ([957], "mxfp8", "floor", 128, [0x7E]),  # 896
        ([957], "mxfp8", "rceil", 129, [0x77]),  # 960
    ],
)
def test_known_answers(device, x, format, recipe, scale, codes):
    q = nf.quantize(np.pad(np.float32(x), (0, 32 - len(x))), format, recipe=recipe, device=device)
    assert (q.scales.tolist(), q.codes()[: len(x)].tolist()) == ([scale], codes)


def test_the_smallest_and_the_nan_scale(device):
    q = nf.QuantizedArray("mxfp8", np.full((2, 32), 0x38, np.uint8), np.uint8([[0], [255]]))
    assert_same(nf.dequantize(q, device=device)[:, 0], np.float32([2**-127, np.nan]))


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_any_bytes_decode(device, rng, format):
    like = nf.quantize(
        np.ones((3, 1 if SIMULATED else 90, 96)), format, block=32 if "fp8" in format else None
    )
    data, scales = (rng.integers(0, 256, part.nbytes, np.uint8) for part in (like.data, like.scales))
    global_scale = None if like.global_scale is None else np.float32([1e-40, -0.3, 3e38])
    scales = scales.view(like.scales.dtype).reshape(like.scales.shape)
    q = nf.QuantizedArray(format, data.reshape(like.data.shape), scales, global_scale, block=like.block)
    assert_same(nf.dequantize(q, device=device), reference.dequantize(q))


@pytest.mark.parametrize("special", [np.nan, -np.inf])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_special_value_spoils_only_its_block(device, format, special):
    width = nf.get_format(format).block
    x = np.ones((width, 2 * width), np.float32)
    x[:, :width] = 1e6
    x[np.arange(width), np.arange(width)] = special
    values = nf.dequantize(nf.quantize(x[::5] if SIMULATED else x, format, device=device), device=device)
    assert np.isnan(values[:, :width]).all()
    np.testing.assert_allclose(values[:, width:], 1, rtol=1e-6)


def test_no_block_crosses_a_row(device):
    q = check(np.repeat([[1], [1024]], 48, axis=1), "mxfp4", device)
    assert q.scales.tolist() == [[125, 125], [135, 135]]


@pytest.mark.slow
@pytest.mark.parametrize("columns", [1 << 16, (1 << 16) + 2])
def test_more_than_two_to_the_31_values(fast_device, columns):
    x = np.zeros(((1 << 15) + 1, columns), np.float16)
    x[-1, -1] = 3
    q = nf.quantize(x, "mxfp4", device=fast_device)
    assert (q.data[-1, -1], np.count_nonzero(q.data)) == (0x70, 1)
    values = nf.dequantize(q, dtype=np.float16, out=x, device=fast_device)
    assert (values[-1, -1], np.count_nonzero(values.view(np.uint16))) == (3, 1)


def test_stacked_experts_keep_their_global_scales(device):
    data, scales = np.full((2, 8), 0x22, np.uint8), np.full((2, 1), 0x38, np.uint8)
    experts = [nf.QuantizedArray("nvfp4", data, scales, factor).to(device) for factor in (1, 2)]
    assert_same(nf.dequantize(nf.stack(experts)), np.repeat(np.float32([1, 2]), 32).reshape(2, 2, 16))


def test_stacking_keeps_the_block_axis(device, rng):
    x = rng.standard_normal((2, 20, 3), np.float32)
    stacked = nf.stack([nf.quantize(matrix, "fp8", axis=0, block=8) for matrix in x], device=device)
    assert_same_quantized(stacked, reference.quantize(x, "fp8", axis=1, block=8))


@pytest.mark.parametrize(
    ("dtype", "result"), [(BFLOAT16, BFLOAT16), (">f4", np.float32), (np.int8, np.float32)]
)
def test_fake_quantize_keeps_the_dtype(device, dtype, result):
    x = (np.random.default_rng(0).standard_normal((32, 5)) * 20).astype(dtype)
    options = {"axis": 0, "hadamard": True, "rounding": "stochastic", "seed": 3}
    expected = reference.dequantize(reference.quantize(x, "nvfp4", **options)).astype(result)
    assert_same(nf.fake_quantize(x, "nvfp4", device=device, **options), expected)
