"""NVFP4 matrices whose bands of rows have their own global scales, and reading prepared weights back."""

import json
import pickle

import numpy as np
import pytest
import safetensors

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.ops.weights import read_back
from tests.support import (
    USUAL_BLOCKS,
    assert_same,
    assert_same_quantized,
    exact_operand,
    on_host,
    small_integers,
)


def banded(rng, shape, bands):
    """The array, and its values from the reference's unscaled ones."""
    plain, scales = (
        exact_operand(rng, shape, "nvfp4"),
        rng.choice(np.float32([0.5, 3, 8]), (*shape[:-2], bands)),
    )
    scales[..., 0] = 1
    unscaled = reference.dequantize(nf.QuantizedArray("nvfp4", plain.data, plain.scales, 1.0, shape=shape))
    values = unscaled * scales.repeat(shape[-2] // bands, -1)[..., None]
    return nf.QuantizedArray("nvfp4", plain.data, plain.scales, scales, shape=shape), values


@pytest.mark.parametrize(("shape", "bands"), [((6, 32), 2), ((2, 6, 40), 3), ((5, 16), 5)])
def test_decoding(device, rng, shape, bands):
    q, values = banded(rng, shape, bands)
    assert_same(nf.dequantize(q, device=device), values)
    assert_same(reference.dequantize(q), values)


def test_products(backend, rng):
    (w, weights), (x, tokens) = banded(rng, (2, 6, 32), 2), banded(rng, (4, 32), 4)
    floats = small_integers(rng, (4, 32), np.float32)
    y = nf.grouped_gemm(floats, nf.prepare(w, device=backend), counts=[1, 3])
    np.testing.assert_array_equal(y, reference.grouped_gemm(floats, weights, [1, 3]))
    np.testing.assert_array_equal(nf.linear(x, w[1], device=backend), tokens @ weights[1].T)


def test_indexing_and_storing(rng, tmp_path):
    q, values = banded(rng, (6, 32), 2)
    for key in (4, slice(1, 5), slice(3, 6), slice(None, None, -2), slice(0, 0)):
        assert_same(nf.dequantize(q[key]), values[key])
    assert q[3:].global_scale.shape == ()
    for name, stored, version in (("banded", q, 2), ("plain", q[3:], 1)):
        nf.save_checkpoint(path := tmp_path / f"{name}.safetensors", {"q": stored})
        assert json.loads(safetensors.safe_open(path, "np").metadata()["numbafp4"])["version"] == version
        assert_same_quantized(nf.open_checkpoint(path)["q"], stored)
    assert_same(nf.dequantize(pickle.loads(pickle.dumps(nf.stack([q, q])))), np.stack([values] * 2))


def test_bands_must_divide_the_rows(rng):
    q = exact_operand(rng, (6, 32), "nvfp4")
    with pytest.raises(ValueError, match=r"global_scale has shape \(4,\)"):
        nf.QuantizedArray("nvfp4", q.data, q.scales, [1, 2, 3, 4])


@pytest.mark.parametrize(("format", "block"), [*USUAL_BLOCKS, ("fp8", (3, 64))])
def test_prepared_weights_read_back(device, rng, format, block):
    shape = (2, 5, 150) if format == "fp8" else (3, 70)
    expected = reference.quantize(
        rng.standard_normal(shape) * 2.0 ** rng.integers(-4, 4, (shape[-2], 1)), format, block=block
    )
    q = nf.QuantizedArray(
        format, expected.data, expected.scales, expected.global_scale, shape=shape, block=block
    )
    assert_same_quantized(read_back(nf.prepare(q.to(device))), expected)


def test_bands_and_odd_scales_read_back_to_their_values(device, rng):
    q, values = banded(rng, (2, 66, 16), 2)
    np.testing.assert_array_equal(on_host(nf.dequantize(read_back(nf.prepare(q.to(device))))), values)
