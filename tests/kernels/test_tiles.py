"""Every tile of every GEMM family, on the GPU, with outputs poisoned first."""

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.kernels.gemm import dispatch, plan, simt, sm80_tiles, sm90_tiles
from tests.support import (
    BFLOAT16,
    assert_close_product,
    assert_exact_product,
    assert_near,
    exact_operand,
    on_gpu,
    on_host,
    poisoned,
    random_weights,
    small_integers,
)


def on_hopper(tiles):
    return [
        pytest.param(tile, marks=pytest.mark.hopper, id=f"sm90-{tile.n_blocks}x{tile.m}x{tile.split_k}")
        for tile in tiles
    ]


def on_mma_sync(tiles):
    return [
        pytest.param(
            tile,
            marks=pytest.mark.gpu,
            id=f"sm80-{tile.n_blocks}x{tile.m}x{tile.split_k}x{tile.resident_blocks}",
        )
        for tile in tiles
    ]


SIMT_TILES = [pytest.param(tile, marks=pytest.mark.gpu, id=f"simt-{tile.rows}") for tile in simt.TILES]
TENSOR_TILES = on_hopper(sm90_tiles.TILES) + on_mma_sync(sm80_tiles.TILES + sm80_tiles.PROMOTING_TILES)
ONLY_GATHERING_TILES = on_hopper(tile for tile in sm90_tiles.GATHERING_TILES if tile not in sm90_tiles.TILES)
PROMOTING_TILES = on_hopper(sm90_tiles.PROMOTING_TILES) + on_mma_sync(sm80_tiles.PROMOTING_TILES) + SIMT_TILES
TILES = TENSOR_TILES + SIMT_TILES


def multiply(tile, x, q, counts, bias=None, dtype=np.float32, splits=1, **options):
    out = on_gpu(poisoned((len(x), q.shape[1]), dtype))
    offsets = on_gpu(np.cumsum([0, *counts]).astype(np.int32))
    with dispatch.forced(tile, splits=splits):
        bias = None if bias is None else on_gpu(bias)
        x = x.to("cuda") if isinstance(x, nf.QuantizedArray) else on_gpu(x)
        return nf.grouped_gemm(
            x, nf.prepare(q, device="cuda"), offsets=offsets, bias=bias, dtype=dtype, out=out, **options
        )


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
def test_every_width_and_edge(tile, dtype):
    rng = np.random.default_rng(1)
    cases = [
        ([*range(0, 260, 5), 400, 1000], 200, 200),  # every width, and experts of several m_blocks
        ([3, 0, 50], 1000, 2880),  # the ring wraps many times, and the one wave is a narrow tail
        ([9] * 70, 386, 64),  # a single stage a tile, and several waves
        ([1], 2, 8),
        ([17, 30], 130, 100),  # rows of x that must be padded
    ]
    for counts, n, k in cases:
        for scales in ((125, 129), (126, 131)):  # without and with large scales
            q, x = random_weights(rng, (len(counts), n, k), scales), small_integers(rng, (sum(counts), k))
            bias = small_integers(rng, (len(counts), n), dtype)
            assert_exact_product(multiply(tile, x, q, counts, bias, dtype), x, q, counts, bias)


@pytest.mark.parametrize("tile", TILES)
def test_random_inputs_give_the_same_bits_every_time(tile):
    rng, counts = np.random.default_rng(2), [700, 31, 0, 150, 8, 260]
    q = random_weights(rng, (len(counts), 2880, 1472), scales=(118, 124))
    x = rng.standard_normal((sum(counts), 1472)).astype(BFLOAT16)
    first, *others = (on_host(multiply(tile, x, q, counts)) for _ in range(4))
    assert_close_product(first, x, q, counts)
    assert all(first.tobytes() == other.tobytes() for other in others)


@pytest.mark.parametrize("tile", TILES[::3])
def test_odd_n_in_float16(tile):
    rng = np.random.default_rng(3)
    q, x, bias = (
        random_weights(rng, (2, 67, 40)),
        small_integers(rng, (30, 40)),
        small_integers(rng, (2, 67), "f2"),
    )
    assert_exact_product(multiply(tile, x, q, [11, 19], bias, np.float16), x, q, [11, 19], bias)


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_other_decoders(tile, format):
    check_formats(tile, (format,), None)


@pytest.mark.parametrize("tile", PROMOTING_TILES)
@pytest.mark.parametrize("weights", [("fp8", 128), ("mxfp4",)], ids=["fp8", "mxfp4"])
def test_promoted_sums(tile, weights):
    if weights == ("mxfp4",) and tile == sm90_tiles.PROMOTING_TILES[-1]:
        pytest.skip("promoted sums leave this tile no registers to decode in")
    check_formats(tile, weights, ("fp8", 128))


@pytest.mark.parametrize("tile", on_hopper(sm90_tiles.TOKEN_MAJOR_TILES))
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
def test_fp8_blocks(tile, dtype):
    for splits in {1, min(tile.most_splits, 3)}:
        check_formats(tile, ("fp8", (64, 128)), ("fp8", 128), dtype=dtype, splits=splits)


@pytest.mark.parametrize("tile", on_hopper(tile for tile in sm90_tiles.TILES if tile.most_splits > 1))
def test_clusters_split_k(tile):
    for splits in (2, 3, 8):
        check_formats(tile, ("mxfp4",), None, splits=splits)


@pytest.mark.parametrize("tile", on_mma_sync(sm80_tiles.TILES[::2]) + on_hopper([sm90_tiles.SERIAL_TILE]))
def test_dense_products_in_several_ranges_of_k(tile):
    rng = np.random.default_rng(8)
    for rows, n, k, splits in [(1, 1000, 2880, 8), (300, 130, 700, 3), (20, 67, 100, 4)]:
        q, x, bias = random_weights(rng, (1, n, k)), small_integers(rng, (rows, k)), small_integers(rng, n)
        with dispatch.forced(tile, splits=splits):
            y = nf.linear(x, q[0], bias, device="cuda")
        assert_exact_product(y, x, q, [rows], bias[None])


@pytest.mark.parametrize("tile", on_hopper(sm90_tiles.W4A8_TILES))
def test_w4a8(tile):
    """Promotion rounds to bfloat16, which holds these sums. One channel is too wide for the fast decoder."""
    rng = np.random.default_rng(7)
    for counts, n, k in [([*range(0, 200, 13), 500], 200, 320), ([3, 0, 50], 1000, 4700)]:
        w = rng.integers(-1, 2, (len(counts), n, k)) * 2.0 ** rng.integers(-9, 9, (n, 1))
        w[-1, 5, :32] *= 2.0**-40
        q, signs = nf.quantize(w, "mxfp4"), rng.integers(-1, 2, (sum(counts), k)) * (np.arange(k) >= 32)
        scales = np.float32(rng.integers(1, 4, (sum(counts), 1)))
        x = nf.QuantizedArray("fp8", reference.encode(signs, "e4m3"), scales, block="row")
        for splits in {1, min(tile.most_splits, 2)}:
            y = multiply(tile, x, q, counts, None, BFLOAT16, splits, compute_dtype="e4m3")
            assert_exact_product(y, x, q, counts)


def check_formats(tile, weights, activations, **options):
    rng = np.random.default_rng(4)
    for counts, n, k in [
        ([*range(0, 200, 13), 500], 200, 321),
        ([3, 0, 50], 1000, 1472),
        ([9] * 70, 386, 136),
    ]:
        q, bias = exact_operand(rng, (len(counts), n, k), *weights), small_integers(rng, (len(counts), n))
        x = (
            exact_operand(rng, (sum(counts), k), *activations)
            if activations
            else small_integers(rng, (sum(counts), k))
        )
        assert_exact_product(multiply(tile, x, q, counts, bias, **options), x, q, counts, bias)


@pytest.mark.parametrize(
    ("tile", "activation"),
    [
        pytest.param(*tile.values, name, marks=tile.marks, id=f"{tile.id}-{name}")
        for name, step in [("gpt-oss", 1), ("swiglu", 1), ("geglu", 5), ("relu2", 5)]
        for tile in (TENSOR_TILES + ONLY_GATHERING_TILES)[::step]
    ],
)
def test_activations_in_the_epilogue(monkeypatch, tile, activation):
    if isinstance(tile, sm90_tiles.Sm90Tile) and not tile.can_gather:
        monkeypatch.setattr(dispatch, "can_gather", lambda *_: False)
    rng = np.random.default_rng(5)
    for tokens, width in [(700, 208), (9, 16), (100, 1456)]:
        n = width if activation == "relu2" else 2 * width
        layers = [random_weights(rng, shape, (121, 125)) for shape in ((5, n, 200), (5, 70, width))]
        x, ids = small_integers(rng, (tokens, 200), np.float32), rng.integers(0, 5, (tokens, 2))
        options = {"activation": activation, "gate_up_bias": small_integers(rng, (5, n))}
        with dispatch.forced(tile):
            y = nf.moe(x, *layers, ids, np.ones(ids.shape), **options, device="cuda")
        assert_near(
            y, reference.moe(x, *map(reference.dequantize, layers), ids, np.ones(ids.shape), **options)
        )


@pytest.mark.parametrize("tile", TENSOR_TILES)
def test_tiles_taken_down_groups_of_m_blocks(tile):
    rng, counts = np.random.default_rng(6), [2500, 1100]
    q, x = random_weights(rng, (2, 16000, 64)), small_integers(rng, (sum(counts), 64), np.float32)
    assert plan.group_m_for(1800, 16000 * 34) > 1
    weights = reference.dequantize(q)
    expected = np.concatenate([x[:2500] @ weights[0].T, x[2500:] @ weights[1].T])
    assert np.array_equal(on_host(multiply(tile, x, q, counts)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("compute_dtype", [BFLOAT16, np.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize(("n", "k"), [(2, 1024), (1024, 8)], ids=["x", "out"])
def test_rows_past_two_to_the_31_items(n, k, compute_dtype):
    torch = pytest.importorskip("torch")
    rows = 2**21 + 50
    x = torch.zeros((rows, k), dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 3
    w = nf.prepare(nf.quantize(np.ones((2, n, k)) * [[[1]], [[2]]], "mxfp4"), device="cuda")
    y = nf.grouped_gemm(x, w, counts=[rows - 7, 7], compute_dtype=compute_dtype)
    assert (y[-1] == 6).all()
    assert not y[:-1].any()
