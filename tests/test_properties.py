"""Public functions against the reference, over shapes, dtypes, strides and devices.

`encode`, `decode`, `quantize` and `dequantize` have theirs beside their other tests.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from tests.support import (
    BFLOAT16,
    ELEMENTS,
    assert_exact_product,
    assert_near,
    assert_same,
    assert_same_quantized,
    awkward_values,
    exact_operand,
    on_gpu,
    on_host,
    rounded,
    small_integers,
)

seeded = settings(max_examples=6 if SIMULATED else 50)
generators = st.integers(0, 2**32).map(np.random.default_rng)
SIZES = [0, 1, 2, 3, 5] if SIMULATED else [0, 1, 2, 3, 7, 16, 33, 64, 130]


def sizes(rng, count, least=0):
    return tuple(max(int(size), least) for size in rng.choice(SIZES, count))


def disguised(rng, array, device):
    """The same values with other strides, another byte order, or already on the device."""
    array, choice = np.asarray(array), rng.integers(6)
    if not array.size or not array.ndim:
        return array
    if choice == 0:
        return np.asfortranarray(array)
    if choice == 1:
        return array[..., ::-1].copy()[..., ::-1]
    if choice == 2 and array.dtype.kind in "iuf":
        return array.astype(array.dtype.newbyteorder())
    spread = array.repeat(2, axis=-1)
    return (on_gpu(spread) if device == "cuda" and choice == 3 else spread)[
        (*[slice(None)] * (array.ndim - 1), slice(1, None, 2))
    ]


def weights(rng, shape, format, device):
    """A QuantizedArray, and the form in which a product gets it."""
    q = exact_operand(rng, shape, format)
    if rng.integers(2):
        return q, nf.prepare(q, device=device)
    parts = disguised(rng, q.data, "cpu"), disguised(rng, q.scales, "cpu"), q.global_scale
    return q, nf.QuantizedArray(format, *parts, shape=shape)


@seeded
@given(generators, st.sampled_from(ELEMENTS), st.integers(1, 3))
def test_pack_and_unpack(device, rng, name, ndim):
    codes = rng.integers(0, 1 << nf.get_format(name).bits, sizes(rng, ndim), np.uint8)
    packed = reference.pack(codes, name)
    assert_same(nf.pack(disguised(rng, codes, device), name, device=device), packed)
    assert_same(nf.unpack(disguised(rng, packed, device), name, codes.shape[-1], device=device), codes)


@seeded
@given(generators, st.sampled_from(["128x4", "sm90"]), st.integers(2, 3))
def test_swizzles(device, rng, layout, ndim):
    scales = rng.integers(0, 256, sizes(rng, ndim), np.uint8)
    swizzled = reference.swizzle_scales(scales, layout)
    assert_same(nf.swizzle_scales(disguised(rng, scales, device), layout, device=device), swizzled)
    assert_same(
        nf.unswizzle_scales(disguised(rng, swizzled, device), layout, scales.shape, device=device), scales
    )


@seeded
@given(generators, st.sampled_from(["mxfp6_e2m3", "nvfp4", "fp8"]))
def test_stack_index_and_checkpoints(device, tmp_path, rng, format):
    x = awkward_values(rng, (3, *sizes(rng, 2, least=1)))
    expected = reference.quantize(x, format)
    stacked = nf.stack([nf.quantize(matrix, format).to(device) for matrix in x])
    nf.save_checkpoint(tmp_path / "file", {"q": stacked, "part": stacked[1:], "x": disguised(rng, x, device)})
    opened = nf.open_checkpoint(tmp_path / "file")
    assert_same_quantized(opened["q"], expected)
    assert_same(nf.dequantize(opened["part"]), reference.dequantize(expected)[1:])
    np.testing.assert_array_equal(opened["x"], x)


@seeded
@given(
    generators,
    st.sampled_from(["mxfp4", "nvfp4"]),
    st.sampled_from([BFLOAT16, np.float32, np.float64, np.int8]),
)
def test_linear_and_grouped_gemm(device, rng, format, dtype):
    counts, (n, k) = np.array(sizes(rng, rng.integers(1, 5)), rng.choice(["i2", "u4", "i8"])), sizes(rng, 2)
    (q, w), x = (
        weights(rng, (len(counts), n, k), format, device),
        small_integers(rng, (counts.sum(), k), dtype),
    )
    bias = small_integers(rng, (len(counts), n), np.float32) if rng.integers(2) else None
    groups = {"counts": counts} if rng.integers(2) else {"offsets": np.cumsum([0, *counts.tolist()])}
    options = {"dtype": np.float32, "device": device}
    y = nf.grouped_gemm(
        disguised(rng, x, device),
        w,
        **groups,
        bias=bias if bias is None else disguised(rng, bias, "cpu"),
        **options,
    )
    assert_exact_product(y, x, q, counts, bias)
    y = on_host(nf.linear(disguised(rng, x[None], device), q[0], **options))
    assert_exact_product(y[0], x, q[:1], [len(x)])


@seeded
@given(generators, st.sampled_from(["gpt-oss", "swiglu"]), st.sampled_from([np.float32, np.float64]))
def test_moe(device, rng, activation, dtype):
    (tokens, k, width, n), experts, top_k = sizes(rng, 4), rng.integers(1, 5), rng.integers(4)
    layers = [
        weights(rng, shape, "mxfp4", device)
        for shape in ((experts, 2 * width, k), (experts, max(n, 16), width))
    ]
    x, ids, shares = (
        small_integers(rng, (tokens, k), dtype) / 8,
        rng.integers(-1, experts, (tokens, top_k)),
        rng.random((tokens, top_k)),
    )
    routing = [disguised(rng, array, "cpu") for array in (ids, shares)]
    y = nf.moe(
        disguised(rng, x, device), *[w for _, w in layers], *routing, activation=activation, device=device
    )
    assert_near(
        on_host(y),
        reference.moe(x, *[reference.dequantize(q) for q, _ in layers], ids, shares, activation=activation),
    )


@seeded
@given(generators, st.sampled_from(["auto", "base256", "crt"]), st.sampled_from([np.uint8, np.int64]))
def test_modmatmul(device, rng, method, dtype):
    (m, n, k), modulus = sizes(rng, 3), int(rng.integers(2, 2 ** int(rng.integers(2, 64))))
    a, b = (rng.integers(-(2**63), 2**63, shape).astype(dtype) for shape in ((m, k), (k, n)))
    c = nf.modmatmul(
        disguised(rng, a, device), disguised(rng, b, device), modulus, method=method, device=device
    )
    assert_same(c, reference.modmatmul(a, b, modulus).astype(np.int64))


@seeded
@given(generators, st.sampled_from(["mxfp4", "nvfp4"]))
def test_compare(device, rng, format):
    x = rng.standard_normal(sizes(rng, 2, least=3), np.float32)
    error = rounded(x, format).astype(np.float64) - x
    (row,) = nf.compare(disguised(rng, x, device), [format], device=device)
    assert row.max_error == np.abs(error).max()
    assert row.sqnr == pytest.approx(
        10 * np.log10(np.square(x, dtype=np.float64).sum() / np.square(error).sum())
    )
