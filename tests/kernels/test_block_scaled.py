"""sm_120's multiplies of quantised operands: the kernels' own source, on models of the instructions."""

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.device.ptx.mma import BF16, Multiply
from numbafp4.kernels import known_answers
from numbafp4.kernels.gemm import dispatch
from numbafp4.kernels.gemm.sm80_tiles import PROMOTING_TILES, SCALED_TILES, Sm80Tile
from numbafp4.runtime.models import modelled
from tests.support import BLOCK_FORMATS, assert_exact_product, every_weight, exact_operand

NV, MX = Multiply("e2m1", "e2m1", "e4m3", 16), Multiply("e2m1", "e2m1", "e8m0", 32)
SPLIT = Sm80Tile(n_blocks=1, m=16, stages=3, resident_blocks=1, split_k=2)


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """Every modelled GPU is new, and would start with the check that test_first_use.py covers."""
    monkeypatch.setattr(known_answers, "require", lambda *_: None)


def on_models(types, x, q, counts, tile=PROMOTING_TILES[1], **options):
    with modelled("sm_120a", allows_generic=True) as queue, dispatch.forced(tile):
        y = nf.grouped_gemm(x, q, counts=counts, device="cuda", **options)
    assert repr(types) in queue.launched[-1]
    return y


@pytest.mark.parametrize(
    ("weights", "activations", "types"),
    [
        (("mxfp4",), ("mxfp4",), MX),
        (("mxfp4", 64), ("mxfp4", "row"), MX),
        (("mxfp4",), ("mxfp4", 16), MX._replace(block=16)),
        (("nvfp4", (16, 16)), ("nvfp4",), NV),
        (("nvfp4_e0m3",), ("nvfp4",), NV._replace(a="e0m3")),
        (("nvfp4",), ("nvfp4_e0m3", 32), NV._replace(b="e0m3")),
        (("mxfp4",), ("mxfp4_e0m3", 32), Multiply("e2m1", "e0m3", "e8m0", 16)),
        (("mxfp4_e0m3",), ("mxfp4",), Multiply("e0m3", "e2m1", "e8m0", 16)),
        (("mxfp4",), ("mxfp8",), MX._replace(b="e4m3")),
        (("mxfp8",), ("mxfp8_e3m4",), Multiply("e4m3", "e3m4", "e8m0", 32)),
        (("mxfp8_e3m4",), ("mxfp6_e3m2",), Multiply("e3m4", "e3m2", "e8m0", 32)),
        (("mxfp6_e2m3",), ("mxfp4",), MX._replace(a="e2m3")),
        (("fp8_e3m4", (2, 128)), ("fp8", 128), Multiply("e3m4", "e4m3")),
        (("fp8_e5m2",), ("fp8_e3m4", "row"), Multiply("e5m2", "e3m4")),
        (("mxfp4_e0m3",), ("mxfp8",), BF16),
        (("nvfp4",), ("mxfp4",), BF16),
        (("mxfp8",), ("mxfp8", 16), BF16),
        (("mxfp4",), ("mxfp4", 24), BF16),
        (("mxfp8",), ("fp8",), BF16),
    ],
)
def test_each_pair_takes_its_instruction(rng, weights, activations, types):
    q, x = exact_operand(rng, (2, 19, 271), *weights), exact_operand(rng, (11, 271), *activations)
    bias = rng.integers(-4, 5, (2, 19))
    assert_exact_product(on_models(types, x, q, [0, 11], bias=bias), x, q, [0, 11], bias)


@pytest.mark.parametrize(
    ("tile", "counts", "n", "k"),
    [(SPLIT, [2, 3], 131, 1100), (SCALED_TILES[3], [35], 9, 64), (SCALED_TILES[4], [100], 3, 9)],
)
@pytest.mark.parametrize(
    ("format", "types"), [("nvfp4", NV), ("mxfp8", Multiply("e4m3", "e4m3", "e8m0", 32))]
)
def test_tiles(rng, format, types, tile, counts, n, k):
    q, x = exact_operand(rng, (len(counts), n, k), format), exact_operand(rng, (sum(counts), k), format)
    assert_exact_product(on_models(types, x, q, counts, tile), x, q, counts)


@pytest.mark.parametrize("format", [name for name in BLOCK_FORMATS if nf.get_format(name).scale])
def test_a_sample_of_all_codes_and_scales(format):
    record, whole = nf.get_format(format), every_weight(format, unusual=True)
    types = Multiply(record.element.name, record.element.name, record.scale.name, record.block)
    if format == "mxint8":  # no block-scaled instruction takes integers
        types = BF16
    scale = reference.encode([[1]], record.scale.name)
    data = reference.pack(reference.encode([[1]], record.element.name), record.element.name)
    one = nf.QuantizedArray(format, data, scale, 1.0 if record.has_global_scale else None, shape=(1, 1))
    for q in (whole[:: -(-len(whole) // 256) | 1], whole[-40:]):
        np.testing.assert_array_equal(on_models(types, one, nf.stack([q]), [1]), reference.dequantize(q).T)
    x = whole[:: -(-len(whole) // 32) | 1]
    np.testing.assert_array_equal(on_models(types, x, nf.stack([one]), [len(x)]), reference.dequantize(x))


def test_each_matrix_of_activations_keeps_its_global_scale(rng):
    x, q = exact_operand(rng, (4, 2, 48), "nvfp4"), exact_operand(rng, (5, 48), "nvfp4")
    with modelled("sm_121a", allows_generic=True):
        y = nf.linear(x, q, device="cuda")
    np.testing.assert_array_equal(y, reference.dequantize(x) @ reference.dequantize(q).T)
