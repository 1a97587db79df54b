"""`x @ w` from the weights that `x @ w.T` reads, on every backend and on the instruction models."""

import dataclasses

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from numbafp4.kernels.gemm import dispatch, sm80_tiles, sm90_tiles
from numbafp4.runtime.models import modelled
from tests.support import BFLOAT16, BLOCK_FORMATS, assert_near, every_weight, exact_operand, small_integers

SMALL = sm90_tiles.Sm90Tile(n_blocks=2, m=16, m_step=16, box_rows=16, k_tiles=1, stages=2)
USUAL = [("mxfp4", None), ("nvfp4_e0m3", None), ("mxfp6_e3m2", 16), ("fp8", None), ("fp8", (128, 128))]
OTHERS = [("fp8", "row"), ("fp8_e5m2", 128), ("nvfp4", (16, 16)), ("mxfp4", 5)]


def check(rng, counts, n, k, format, block=None, activations=None, **options):
    q, shape = exact_operand(rng, (len(counts), n, k), format, block), (sum(counts), n)
    x = exact_operand(rng, shape, *activations) if activations else small_integers(rng, shape)
    y = nf.grouped_gemm(x, q, counts=counts, transposed=True, dtype=np.float32, **options)
    values = reference.dequantize(x) if activations else x
    expected = reference.grouped_gemm(values, reference.dequantize(q).swapaxes(1, 2), counts)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    ("format", "block"),
    USUAL[::2] + OTHERS[::3]
    if SIMULATED
    else [(name, None) for name in BLOCK_FORMATS] + USUAL[2::2] + OTHERS,
)
def test_every_format(backend, rng, format, block):
    sizes = ([2, 0, 1], 66, 67) if SIMULATED else ([300, 0, 7], 330, 651)
    check(rng, *sizes, format, block, device=backend)


@pytest.mark.parametrize(
    ("tile", "format", "block"),
    [(SMALL, *weights) for weights in USUAL]
    + [(sm80_tiles.PROMOTING_TILES[1], *weights) for weights in USUAL[::4]],
)
def test_on_the_models(rng, tile, format, block):
    with modelled("sm_90a", True), dispatch.forced(tile):
        check(rng, [0, 3], 130, 135 if block or format == "mxfp4" else 66, format, block, device="cuda")


def test_special_values_on_the_models():
    q = every_weight("mxfp4", unusual=True)[-40:]
    with modelled("sm_90a", True), dispatch.forced(dataclasses.replace(SMALL, n_blocks=1)):
        for own in (q[:20], q[20:]):
            x = np.ones((1, 20), BFLOAT16) / 2**40
            y = nf.linear(x, own, transposed=True, dtype=np.float32, device="cuda")
            np.testing.assert_allclose(y, reference.linear(x, reference.dequantize(own).T), rtol=1e-6)


@pytest.mark.parametrize(
    "tile",
    [pytest.param(tile, marks=pytest.mark.hopper) for tile in sm90_tiles.TRANSPOSED_TILES]
    + [pytest.param(tile, marks=pytest.mark.gpu) for tile in sm80_tiles.TILES],
)
def test_every_tile(rng, tile):
    with dispatch.forced(tile, splits=min(getattr(tile, "most_splits", 1), 2)):
        check(rng, [500, 3, 0, 90], 1000, 2900, "mxfp4", device="cuda")


@pytest.mark.parametrize("band_rows", [128, 3])
def test_bands_keep_their_own_global_scales(fast_device, rng, band_rows):
    parts = exact_operand(rng, (2 * band_rows, 80), "nvfp4")
    q, x = (
        nf.QuantizedArray("nvfp4", parts.data, parts.scales, np.float32([0.5, 3])),
        small_integers(rng, (4, len(parts))),
    )
    unscaled = reference.dequantize(nf.QuantizedArray("nvfp4", parts.data, parts.scales, np.float32(1)))
    expected = reference.linear(x, unscaled.T * np.repeat([0.5, 3], band_rows))
    np.testing.assert_array_equal(
        nf.linear(x, q, transposed=True, dtype=np.float32, device=fast_device), expected
    )


@pytest.mark.parametrize("activations", [("fp8", 128), ("nvfp4",)])
def test_quantised_rows(fast_device, rng, activations):
    check(rng, [5, 20], 300, 70, "mxfp4", None, activations, device=fast_device)


@pytest.mark.parametrize("compute_dtype", [BFLOAT16, np.float32, "e4m3"])
@pytest.mark.parametrize("hadamard", [False, True])
def test_rounding_and_rotation(device, rng, compute_dtype, hadamard):
    q, x = (
        nf.quantize(rng.standard_normal((9, 32)), "nvfp4", hadamard=hadamard),
        rng.standard_normal((2, 1, 9)),
    )
    y = nf.linear(
        x, nf.prepare(q, device=device), transposed=True, compute_dtype=compute_dtype, device=device
    )
    assert_near(y, reference.linear(x, reference.dequantize(q).T, compute_dtype=compute_dtype), 1e-5)


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_sizes(device, rng, shape):
    check(rng, [shape[0], 0], *shape[1:], "mxfp4", device=device)


def test_a_row_has_the_same_bits_in_any_batch(fast_device, rng):
    q, x = nf.quantize(rng.standard_normal((700, 300)), "mxfp4"), rng.standard_normal((400, 700), np.float32)
    options = {"transposed": True, "batch_invariant": True, "device": fast_device}
    assert nf.linear(x[:1], q, **options).tobytes() == nf.linear(x, q, **options)[0].tobytes()


def test_bad_input(rng):
    q, x = exact_operand(rng, (16, 32), "mxfp4"), np.ones((1, 16))
    for arguments, error, message in [
        ((np.ones(32), q), ValueError, r"transposed=True needs \[..., 16\]"),
        ((x, q, np.ones(16)), TypeError, "takes no bias"),
        ((nf.quantize(x, "nvfp4", hadamard=True), q), ValueError, "not rotated along"),
    ]:
        with pytest.raises(error, match=message):
            nf.linear(*arguments, transposed=True)
