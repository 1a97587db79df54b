"""The Hopper kernel's own source on instruction models, against the reference, and faults planted in it."""

import dataclasses

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.arithmetic.floats import FLOAT8
from numbafp4.device.ptx import asynchronous, cluster, wgmma
from numbafp4.device.ptx.machine import ModelFault
from numbafp4.kernels.gemm import dispatch, sm80_tiles
from numbafp4.kernels.gemm.epilogues import FloatEpilogue
from numbafp4.kernels.gemm.pipeline import Pipeline
from numbafp4.kernels.gemm.sm90_tiles import PROMOTING_TILES, TILES, TOKEN_MAJOR_TILES, Sm90Tile
from numbafp4.kernels.moe import scatter
from numbafp4.operands import Compute, Packed, Weights
from numbafp4.runtime.models import modelled
from tests.support import (
    BFLOAT16,
    assert_exact_product,
    assert_near,
    every_weight,
    exact_operand,
    small_integers,
)

# Rings of two stages, which wrap after little work.
SMALL = Sm90Tile(n_blocks=1, m=32, m_step=8, box_rows=16, k_tiles=1, stages=2)
STAGED = dataclasses.replace(SMALL, stages_output=True)
SMALL_PAIR = dataclasses.replace(SMALL, cluster=2)


def tile_of(n_blocks, m):
    return next(tile for tile in TILES if (tile.n_blocks, tile.m) == (n_blocks, m))


def on_models(tile, x, q, counts, multiprocessors=2, splits=1, **options):
    with modelled("sm_90a", True, multiprocessors) as queue, dispatch.forced(tile, splits=splits):
        y = nf.grouped_gemm(x, q, counts=counts, device="cuda", **options)
    assert any(name.startswith("sm90_gemm") for name in queue.launched)
    return y


def check(rng, tile, counts, n, k, weights=("mxfp4",), activations=None, **options):
    q, shape = exact_operand(rng, (len(counts), n, k), *weights), (sum(counts), k)
    x = exact_operand(rng, shape, *activations) if activations else small_integers(rng, shape)
    bias = small_integers(rng, (len(counts), n))
    assert_exact_product(on_models(tile, x, q, counts, bias=bias, **options), x, q, counts, bias)


@pytest.mark.parametrize(
    ("tile", "counts", "n", "k"),
    [
        (SMALL, [40, 0, 3], 5, 170),
        (dataclasses.replace(SMALL, k_tiles=2, decodes_ahead=True), [3], 5, 170),
        (dataclasses.replace(SMALL, k_tiles=4, split_k=2, decodes_ahead=True), [1], 5, 400),
        (dataclasses.replace(SMALL, streams=True), [3], 5, 300),
        (dataclasses.replace(SMALL, k_tiles=4, split_k=2, streams=True), [1], 5, 700),
        (tile_of(1, 16), [3], 7, 330),
        (tile_of(4, 32), [20], 131, 130),
        (tile_of(3, 192), [100], 9, 70),
        *[pytest.param(tile, [tile.m + 9, 1], 300, 1800, marks=pytest.mark.exhaustive) for tile in TILES],
    ],
)
def test_tiles(rng, tile, counts, n, k):
    check(rng, tile, counts, n, k, multiprocessors=1)


@pytest.mark.parametrize(
    ("stage_k_tiles", "split_k", "k_tiles"),
    [(1, 1, 1), (1, 1, 2), (2, 1, 3), (2, 2, 1), (2, 2, 3), (4, 2, 5)],
)
def test_a_streaming_loop_may_end_in_either_turn(rng, stage_k_tiles, split_k, k_tiles):
    """The second expert's tile shows whether the first left the ring in step."""
    tile = dataclasses.replace(SMALL, k_tiles=stage_k_tiles, split_k=split_k, streams=True)
    check(rng, tile, [1, 1], 2, 64 * k_tiles, multiprocessors=1)


@pytest.mark.parametrize(
    ("tile", "n", "weights", "activations"),
    [
        (SMALL, 3, ("nvfp4",), None),
        (SMALL, 3, ("fp8", (2, 128)), None),
        (dataclasses.replace(SMALL, k_tiles=2, split_k=2), 3, ("mxfp4",), ("fp8", 128)),
        (SMALL_PAIR, 3, ("fp8_e5m2", "row"), ("fp8", "row")),
        (SMALL_PAIR, 67, ("fp8", 128), ("fp8_e5m2", 128)),
        (PROMOTING_TILES[-1], 67, ("fp8", (64, 128)), ("fp8", 128)),
    ],
)
def test_other_decoders_and_scales(rng, tile, n, weights, activations):
    check(rng, tile, [19], n, 270, weights, activations)


@pytest.mark.parametrize(("n_blocks", "split_k", "splits", "counts"), [(1, 2, 3, [3]), (2, 1, 2, [1, 0, 2])])
def test_a_cluster_splits_k(rng, n_blocks, split_k, splits, counts):
    tile = Sm90Tile(n_blocks, 16, 16, 16, split_k, stages=2, split_k=split_k, most_splits=3)
    check(rng, tile, counts, 66 if split_k == 1 else 50, 430 if split_k > 1 else 170, splits=splits)


@pytest.mark.parametrize(("activations", "k"), [(None, 70), (("fp8", "row"), 70)])
def test_tma_stores_a_staged_tile(rng, activations, k):
    options = {"compute_dtype": "e4m3"} if activations else {}
    check(rng, STAGED, [19, 8], 72, k, activations=activations, multiprocessors=1, dtype=BFLOAT16, **options)


@pytest.mark.parametrize("activation", ["gpt-oss", "swiglu"])
def test_staged_activations_equal_stored_ones(rng, activation):
    q, x, results = exact_operand(rng, (1, 96, 64), "mxfp4"), small_integers(rng, (11, 64)), []
    for tile in (SMALL, STAGED):
        with modelled("sm_90a", True) as queue, dispatch.forced(tile):
            y, weights = (
                queue.temporary((11, 48), BFLOAT16),
                Weights(q._blocking, Packed(q._blocking, q.data, q.scales), None),
            )
            dispatch.multiply(queue, queue.resident(x), weights, None, y, Compute(), activation)
        results.append(queue.download(y).tobytes())
    assert queue.kernels[-1].spec.is_staged
    assert results[0] == results[1]


def test_an_idle_warpgroup_skips_each_range_of_a_serial_tile(rng):
    check(
        rng,
        Sm90Tile(2, 16, 16, 16, k_tiles=2, stages=2, is_serial=True),
        [1, 1],
        3,
        200,
        splits=3,
        multiprocessors=1,
    )


def test_summing_in_turn_gives_a_clusters_bits(rng):
    q, x = nf.quantize(rng.standard_normal((1, 20, 380)), "mxfp4"), rng.standard_normal((2, 380), np.float32)
    x *= rng.permutation(np.logspace(-3, 3, 380))
    four_ranges = [
        ({"most_splits": 4}, 4),
        ({"most_splits": 2, "split_k": 2, "k_tiles": 2}, 2),
        ({"is_serial": True, "k_tiles": 2, "streams": True}, 4),
    ]
    *cut, whole = (
        on_models(dataclasses.replace(SMALL, **fields), x, q, [2], 1, splits).tobytes()
        for fields, splits in [*four_ranges, ({}, 1)]
    )
    assert cut[0] == cut[1] == cut[2] != whole


@pytest.mark.parametrize(
    ("tile", "counts", "n", "k", "options"),
    [
        (TOKEN_MAJOR_TILES[0], [19], 70, 270, {"splits": 2}),
        (TOKEN_MAJOR_TILES[1], [150], 136, 140, {"dtype": BFLOAT16}),
    ],
)
def test_fp8_blocks(rng, tile, counts, n, k, options):
    check(rng, tile, counts, n, k, ("fp8", (64, 128)), ("fp8_e5m2", 128), **options)


class TestW4A8:
    @pytest.mark.parametrize(
        ("tile", "k"), [(SMALL, 2300), (dataclasses.replace(SMALL, k_tiles=2, split_k=2, streams=True), 2400)]
    )
    def test_sums_with_and_without_promotion(self, rng, tile, k):
        """Promotion rounds to bfloat16, which holds these sums."""
        q = nf.quantize(rng.integers(-1, 2, (1, 5, k)) * 2.0 ** rng.integers(-9, 9, (5, 1)), "mxfp4")
        codes = reference.encode(rng.integers(-1, 2, (3, k)), "e4m3")
        x = nf.QuantizedArray("fp8", codes, np.float32([[0.5], [3], [1]]), block="row")
        assert_exact_product(on_models(tile, x, q, [3], 1, compute_dtype="e4m3"), x, q, [3])

    @pytest.mark.parametrize(
        "scales", [(140, 114), (129, 128), (17, 2), (254, 250), (140, 113), (1, 0), (127, 255)]
    )
    def test_no_weight_is_rounded(self, rng, scales):
        """The first four pairs fit the fast decoder. The last block is zeros, under a far scale."""
        codes = rng.permuted(np.tile(np.arange(16, dtype=np.uint8), (4, 6)), axis=1) & (
            9 if 254 in scales else 15
        )
        codes[:, 64:] &= 8
        scale_bytes = np.uint8([[*scales, 60], [*scales[::-1], 200], [127] * 3, [130] * 3])
        q = nf.QuantizedArray("mxfp4", reference.pack(codes, "e2m1")[None], scale_bytes[None])
        ones = reference.encode(np.eye(96)[::3], "e4m3")
        x = nf.QuantizedArray("fp8", ones, np.ones((32, 1), np.float32), block="row")
        assert_exact_product(on_models(SMALL, x, q, [32], 1, compute_dtype="e4m3"), x, q, [32])


@pytest.mark.parametrize("rows", [1, 9], ids=["the first width", "a later width"])
def test_weights_with_special_values_take_the_other_loop(rows):
    q = every_weight("mxfp4", unusual=True)[-40:]
    y = on_models(SMALL, np.ones((rows, 1), BFLOAT16), nf.stack([q]), [rows], dtype=np.float32)
    np.testing.assert_array_equal(y, reference.dequantize(q).T.repeat(rows, axis=0))


@pytest.mark.parametrize("k_tiles", [1, 2])
def test_the_producer_gathers_rows(rng, k_tiles):
    q, x, order = (
        exact_operand(rng, (2, 5, 168), "mxfp4"),
        small_integers(rng, (7, 168)),
        rng.integers(0, 7, 21),
    )
    with modelled("sm_90a", True) as queue, dispatch.forced(dataclasses.replace(SMALL, k_tiles=k_tiles)):
        y, weights = queue.temporary((21, 5), np.float32), Packed(q._blocking, q.data, q.scales)
        rows, tokens = queue.resident(x), queue.resident(order.astype(np.int32))
        dispatch.multiply(
            queue, rows, Weights(q._blocking, weights, None), np.int32([2, 19]), y, Compute(), None, tokens
        )
    assert_exact_product(queue.download(y), x[order], q, [2, 19])


def test_swiglu_in_w4a8(rng):
    q, x = exact_operand(rng, (1, 96, 140), "mxfp4"), rng.standard_normal((3, 140), np.float32)
    with modelled("sm_90a", True) as queue, dispatch.forced(SMALL):
        y, weights = (
            queue.temporary((3, 48), np.float32),
            Weights(q._blocking, Packed(q._blocking, q.data, q.scales), None),
        )
        dispatch.multiply(queue, queue.resident(x), weights, None, y, Compute(FLOAT8), "swiglu")
    gate, up = np.split(reference.linear(x, reference.dequantize(q)[0], compute_dtype="e4m3"), 2, axis=1)
    assert_near(queue.download(y), gate / (1 + np.exp(-gate)) * up, 1e-5)


def test_tokens_are_quantised_to_each_of_their_places(rng):
    x, places = rng.standard_normal((2, 2, 48), np.float32), np.int32([[[4, 0], [-1, 2]], [[1, 6], [5, 3]]])
    with modelled("sm_90a") as queue:
        packed = scatter.in_fp8(queue, queue.resident(x), queue.resident(places), False)
    expected = reference.quantize(x.reshape(4, 48)[[0, 2, 1, 3, 0, 3, 2]], "fp8", block="row")
    np.testing.assert_array_equal(queue.download(packed.data)[:7], expected.data)
    np.testing.assert_array_equal(queue.download(packed.scales)[:7], expected.scales)


def test_swiglu_reads_both_halves_of_the_weights_and_their_scales(rng):
    """The reference's second product is the identity, so its layer gives the activations."""
    q, x = exact_operand(rng, (1, 32, 140), "fp8", 128), small_integers(rng, (3, 140))
    with modelled("sm_90a", allows_generic=True) as queue, dispatch.forced(SMALL):
        y, weights = queue.temporary((3, 16), np.float32), Packed(q._blocking, q.data, q.scales)
        dispatch.multiply(
            queue, queue.resident(x), Weights(q._blocking, weights, None), None, y, Compute(), "swiglu"
        )
    layers, ids = (reference.dequantize(q), np.eye(16)[None]), np.zeros((3, 1), int)
    expected = reference.moe(x, *layers, ids, ids + 1, activation="swiglu", compute_dtype=np.float32)
    assert_near(queue.download(y), expected, 1e-5)


@pytest.mark.parametrize("modulus", [13, 65521])
def test_integer_sums(rng, modulus):
    a, b = rng.integers(0, modulus, (5, 140)), rng.integers(0, modulus, (140, 6))
    with modelled("sm_90a", allows_generic=True), dispatch.forced(SMALL):
        assert np.array_equal(nf.modmatmul(a, b, modulus, device="cuda"), a @ b % modulus)


def skipped(*_):
    pass


def released_on_arrival(pipeline, slot, wait=Pipeline.wait):
    wait(pipeline, slot)
    asynchronous.barrier_arrive(pipeline.empty(slot))


def expecting(change, expect=asynchronous.barrier_expect):
    return lambda barrier, size: expect(barrier, size + change)


def waiting_only_on_the_first_lap(pipeline, slot, wait=Pipeline.wait):
    if slot == (0, 0):
        wait(pipeline, slot)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([(Pipeline, "release", skipped)], "deadlock"),
        ([(asynchronous, "barrier_expect", expecting(16))], "deadlock"),
        ([(asynchronous, "barrier_expect", expecting(-16 * 128))], "not ready|deadlock|too many"),
        ([(Pipeline, "wait", waiting_only_on_the_first_lap)], "not ready"),
        ([(Pipeline, "acquire", skipped)], "not ready|deadlock"),
        ([(Pipeline, "wait", released_on_arrival), (Pipeline, "release", skipped)], "already released"),
    ],
    ids=["no release", "too many bytes", "too few bytes", "no wait", "no acquire", "early release"],
)
def test_a_fault_in_the_pipeline_is_named(rng, monkeypatch, faults, message):
    for fault in faults:
        monkeypatch.setattr(*fault)
    with pytest.raises(ModelFault, match=message):
        check(rng, SMALL, [3], 2, 200)


def test_releasing_a_stage_under_its_multiplies_is_a_fault(rng, monkeypatch):
    release, wait = Pipeline.release, wgmma.wait
    monkeypatch.setattr(wgmma, "wait", skipped)
    monkeypatch.setattr(Pipeline, "release", lambda *arguments: (release(*arguments), wait()))
    with pytest.raises(ModelFault, match="already released"):
        check(rng, SMALL, [3], 2, 64)


def test_a_cluster_whose_blocks_do_not_release_to_each_other_deadlocks(rng, monkeypatch):
    monkeypatch.setattr(cluster, "barrier_arrive_in_pair", skipped)
    with pytest.raises(ModelFault, match="deadlock"):
        check(rng, SMALL_PAIR, [3], 2, 200)


def test_a_forced_epilogue_is_never_dropped_in_silence(rng):
    q = exact_operand(rng, (2, 64), "mxfp4")
    with (
        modelled("sm_90a", True),
        dispatch.forced(Sm90Tile, FloatEpilogue),
        pytest.raises(ValueError, match="forced"),
    ):
        nf.linear(np.ones(64), q, compute_dtype=np.float32, device="cuda")


@pytest.mark.parametrize(
    ("tile", "options", "message"),
    [
        (tile_of(3, 192), {}, "does not fit"),
        (sm80_tiles.TILES[5], {}, "does not fit"),
        (dataclasses.replace(SMALL, k_tiles=64), {}, "does not fit"),
        (SMALL, {"compute_dtype": np.float32}, "is forced, but only"),
    ],
)
def test_a_forced_tile_that_cannot_serve_raises(rng, tile, options, message):
    q = exact_operand(rng, (1, 2, 256), "fp8", 128)
    with pytest.raises(ValueError, match=message):
        on_models(tile, small_integers(rng, (1, 256)), q, [1], **options)
