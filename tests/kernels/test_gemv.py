"""The GEMV's own source on instruction models, and on a GPU, against the reference."""

import contextlib

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.kernels import moe
from numbafp4.kernels.gemm import dispatch
from numbafp4.kernels.gemm.gemv_tiles import MOST_ROWS, TILES, GemvTile
from numbafp4.operands import Compute, Packed, Weights
from numbafp4.runtime.models import modelled
from numbafp4.runtime.queue import GPU
from numbafp4.runtime.recording import RecordingQueue
from tests.support import (
    BFLOAT16,
    assert_exact_product,
    assert_near,
    every_weight,
    exact_operand,
    random_weights,
    small_integers,
)

# Its ring wraps after little work.
SMALL = GemvTile(fragments=2, warps=2, stages=2)


@pytest.fixture(params=["sm_90a", pytest.param(None, marks=pytest.mark.gpu)], ids=["models", "gpu"])
def machine(request):
    with modelled(request.param, allows_generic=True) if request.param else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("tile", [SMALL, *TILES])
def test_tiles(machine, rng, tile):
    q, x = random_weights(rng, (1, 19, 424)), small_integers(rng, (MOST_ROWS + 1, 424))
    bias = small_integers(rng, (1, 19))
    with dispatch.forced(tile):
        assert_exact_product(nf.linear(x, q[0], bias[0], device="cuda"), x, q, [len(x)], bias)


@pytest.mark.parametrize(
    ("format", "block"),
    [("nvfp4", None), ("mxfp8", None), ("mxfp6_e2m3", None), ("fp8", (2, 128)), ("fp8", "row")],
)
def test_formats_and_groups(machine, rng, format, block):
    counts = [0, MOST_ROWS + 1, 1]
    q, x = exact_operand(rng, (3, 34, 264), format, block), small_integers(rng, (sum(counts), 264))
    with dispatch.forced(SMALL):
        assert_exact_product(
            nf.grouped_gemm(x, q, counts=counts, dtype=np.float32, device="cuda"), x, q, counts
        )


def test_weights_with_special_values_take_the_other_loop(machine):
    q = every_weight("mxfp4", unusual=True)[-40:]
    padded = nf.QuantizedArray("mxfp4", np.pad(q.data & 0xF, ((0, 0), (0, 3))), q.scales, shape=(40, 8))
    with dispatch.forced(SMALL):
        y = nf.linear(np.eye(1, 8, dtype=BFLOAT16), padded, dtype=np.float32, device="cuda")
    np.testing.assert_array_equal(y, reference.dequantize(q).T)


@pytest.mark.parametrize(
    ("tile", "top_k", "activation", "weights", "dtype"),
    [
        (SMALL, 1, "gpt-oss", ("mxfp4",), np.float32),
        (SMALL, 2, "swiglu", ("fp8", (2, 128)), np.float64),
        (TILES[2], 3, "swiglu", ("nvfp4",), BFLOAT16),
        (TILES[3], 2, "gpt-oss", ("mxfp8",), BFLOAT16),
    ],
)
def test_an_expert_layer_with_no_sort(machine, rng, tile, top_k, activation, weights, dtype):
    """A skipped slot's weight is NaN, and the last token has no expert at all."""
    layers = [exact_operand(rng, shape, *weights) for shape in ((3, 160, 136), (3, 35, 80))]
    x, ids = (small_integers(rng, (3, 136), np.float32) / 16).astype(dtype), rng.integers(0, 3, (3, top_k))
    ids[-1] = ids[1, 1:2] = -1
    shares = np.where(ids < 0, np.nan, rng.random(ids.shape)).astype(dtype)
    options = {"gate_up_bias": small_integers(rng, (3, 160)), "down_bias": 64 * small_integers(rng, (3, 35))}
    with dispatch.forced(tile):
        y = nf.moe(x, *layers, ids, shares, activation=activation, **options, device="cuda")
    assert_near(
        y, reference.moe(x, *map(reference.dequantize, layers), ids, shares, activation=activation, **options)
    )
    assert not y[-1].any()


@pytest.mark.parametrize("offsets", [[2, 1, 9, -4], [-1, 2**40, 1, 2], [0, 0, 1, 1]])
def test_wrong_offsets_stay_inside_the_arrays(rng, offsets):
    """The models raise on any other access. Each row is some expert's product, or is left alone."""
    q, x = random_weights(rng, (3, 5, 8)), small_integers(rng, (3, 8))
    with modelled("sm_90a", True) as queue, dispatch.forced(SMALL):
        y, weights = queue.resident(np.full((3, 5), 0.1, np.float32)), Packed(q._blocking, q.data, q.scales)
        dispatch.multiply(
            queue, queue.resident(x), Weights(q._blocking, weights, None), np.int64(offsets), y, Compute()
        )
    allowed = np.float32([*[reference.linear(x, w) for w in reference.dequantize(q)], np.full((3, 5), 0.1)])
    assert (queue.download(y) == allowed).all(axis=2).any(axis=0).all()


@pytest.mark.parametrize(
    ("rows", "experts", "options", "launches"),
    [(1, 4, {}, 2), (4, 16, {}, 2), (2, 4, {}, 4), (1, 4, {"batch_invariant": True}, 4)],
)
def test_a_few_tokens_take_two_launches(rng, rows, experts, options, launches):
    layers = [exact_operand(rng, (experts, n, 32), "mxfp4") for n in (64, 32)]
    queue = RecordingQueue(GPU(0, "an H100", "sm_90a", 132))
    array, weights = (
        queue.temporary,
        [Weights(q._blocking, queue.temporary((1 << 20,), "u1"), None) for q in layers],
    )
    routing = array((rows, 2), "i8"), array((rows, 2), "f4")
    x, out = (array((rows, 32), BFLOAT16) for _ in range(2))
    moe.run_layer(queue, x, *routing, *weights, "swiglu", out, Compute(**options))
    assert len(queue.steps) == launches


def test_more_experts_than_threads(machine, rng):
    counts = np.zeros(300, int)
    counts[[0, 4, 151, 299]] = 1, 2, 1, 1
    q, x = random_weights(rng, (300, 2, 8)), small_integers(rng, (5, 8))
    with dispatch.forced(SMALL):
        assert_exact_product(nf.grouped_gemm(x, q, counts=counts, device="cuda"), x, q, counts)
