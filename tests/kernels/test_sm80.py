"""The `mma.sync` kernel's own source on instruction models, with the decoders that Hopper shares."""

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.kernels.gemm import dispatch
from numbafp4.kernels.gemm.sm80_tiles import PROMOTING_TILES, TILES
from numbafp4.operands import Compute, Packed, Weights
from numbafp4.runtime.models import modelled
from tests.support import (
    BFLOAT16,
    BLOCK_FORMATS,
    assert_exact_product,
    assert_near,
    every_weight,
    exact_operand,
    small_integers,
)


def on_models(architecture, tile, x, q, counts, **options):
    with modelled(architecture, allows_generic=True) as queue, dispatch.forced(tile):
        y = nf.grouped_gemm(x, q, counts=counts, device="cuda", **options)
    assert any(name.startswith("sm80_gemm") for name in queue.launched)
    return y


@pytest.mark.parametrize(
    ("tile", "counts", "n", "k"),
    [
        (TILES[0], [3], 66, 330),
        (TILES[1], [17, 0, 2, 1, 1], 5, 40),
        (TILES[2], [2], 131, 70),
        (TILES[3], [20], 70, 500),
        (TILES[4], [35], 9, 330),
        (TILES[5], [70], 3, 9),
    ],
)
def test_every_tile(rng, tile, counts, n, k):
    q, x = exact_operand(rng, (len(counts), n, k), "mxfp4"), small_integers(rng, (sum(counts), k))
    bias = small_integers(rng, (len(counts), n))
    assert_exact_product(on_models("sm_86", tile, x, q, counts, bias=bias), x, q, counts, bias)


@pytest.mark.parametrize(
    ("format", "block"), [*[(name, None) for name in BLOCK_FORMATS], ("fp8", (2, 128)), ("mxfp8", 16)]
)
def test_every_format(rng, format, block):
    k = 140 if format == "fp8" else 64
    q, x = exact_operand(rng, (2, 5, k), format, block), small_integers(rng, (3, k))
    assert_exact_product(on_models("sm_80", PROMOTING_TILES[1], x, q, [0, 3], dtype=np.float32), x, q, [0, 3])


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4_e0m3", "mxfp4_e0m3", "mxfp8_e5m2", "fp8"])
@pytest.mark.parametrize("unusual", [False, True])
def test_a_sample_of_all_codes_and_scales(format, unusual):
    whole = every_weight(format, unusual)
    for q in (whole[:: -(-len(whole) // 128) | 1], whole[-40:]):  # the last have the largest scales
        y = on_models("sm_80", TILES[3], np.ones((1, 1), BFLOAT16), nf.stack([q]), [1], dtype=np.float32)
        np.testing.assert_array_equal(y, reference.dequantize(q).T)


@pytest.mark.parametrize(
    ("architecture", "weights", "activations"),
    [
        ("sm_89", ("fp8", (2, 128)), ("fp8_e5m2", 128)),
        ("sm_89", ("fp8_e5m2", "row"), ("fp8", "row")),
        ("sm_80", ("fp8",), ("fp8", 128)),
        ("sm_120a", ("nvfp4",), ("nvfp4",)),
    ],
)
def test_quantised_activations(rng, architecture, weights, activations):
    q, x = exact_operand(rng, (1, 3, 161), *weights), exact_operand(rng, (18, 161), *activations)
    assert_exact_product(on_models(architecture, PROMOTING_TILES[1], x, q, [18]), x, q, [18])


@pytest.mark.parametrize(
    ("activation", "format", "block", "width"),
    [
        ("gpt-oss", "mxfp4", None, 35),
        ("swiglu", "mxfp4", None, 80),
        ("swiglu", "fp8", "row", 16),
        ("geglu", "mxfp4", None, 16),
        ("relu2", "nvfp4", None, 7),
    ],
)
def test_activations_in_the_epilogue(rng, activation, format, block, width):
    """The reference's second product is the identity, so its layer gives the activations."""
    n = width if activation == "relu2" else 2 * width
    q, x = exact_operand(rng, (1, n, 8), format, block), small_integers(rng, (11, 8))
    bias = small_integers(rng, (1, n), np.float32)
    out = np.full((11, width), np.nan, np.float32)
    with modelled("sm_80", allows_generic=True) as queue, dispatch.forced(TILES[3]):
        weights = Weights(q._blocking, Packed(q._blocking, q.data, q.scales, q.global_scale), bias)
        y = queue.resident(out)
        dispatch.multiply(queue, queue.resident(x), weights, None, y, Compute(), activation)
        queue.download(y, out)
    layers, ids = (reference.dequantize(q), np.eye(width)[None]), np.zeros((11, 1), int)
    options = {"activation": activation, "gate_up_bias": bias, "compute_dtype": np.float32}
    assert_near(out, reference.moe(x, *layers, ids, ids + 1, **options), 1e-5)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
def test_blocks_split_k(rng, dtype):
    q, x = exact_operand(rng, (5, 300), "nvfp4"), small_integers(rng, (3, 300), dtype)
    bias = small_integers(rng, 5, dtype)
    with modelled("sm_80", True), dispatch.forced(TILES[3], splits=3):
        assert_exact_product(nf.linear(x, q, bias, device="cuda"), x, nf.stack([q]), [3], bias)
