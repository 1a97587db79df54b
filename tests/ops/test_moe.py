"""The expert layer, on every backend."""

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import SIMULATED
from numbafp4.ops.moe import moe_gradients
from tests.support import BFLOAT16, DATA, assert_near, assert_same, captured, on_gpu, on_host

ACTIVATIONS = ["gpt-oss", "swiglu", "geglu", "relu2"]


def make_layer(
    rng,
    tokens=3 if SIMULATED else 50,
    top_k=2,
    format="mxfp4",
    hadamard=False,
    experts=3,
    spare=0,
    activation=None,
):
    """Positional arguments and biases. Some gates pass the limit of 7."""
    k, width, n = (16, 16, 5) if SIMULATED else (96, 80 + spare, 1100)
    hidden = width if activation == "relu2" else 2 * width
    gate_up, down = (
        nf.quantize(rng.standard_normal((experts, *shape)) * 4 / shape[1] ** 0.5, format, hadamard=hadamard)
        for shape in ((hidden, k), (n, width))
    )
    x, ids = rng.standard_normal((tokens, k), np.float32), rng.integers(-1, experts, (tokens, top_k))
    biases = {
        "gate_up_bias": rng.standard_normal((experts, hidden)),
        "down_bias": rng.standard_normal((experts, n)),
    }
    return [x, gate_up, down, ids, rng.random(ids.shape, np.float32)], biases


def expected_of(arguments, **options):
    x, gate_up, down, ids, shares = arguments
    return reference.moe(x, reference.dequantize(gate_up), reference.dequantize(down), ids, shares, **options)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("compute_dtype", "tolerance"), [(BFLOAT16, 2**-7), (np.float32, 1e-5)])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_against_the_reference(backend, rng, activation, compute_dtype, tolerance, format):
    arguments, biases = make_layer(rng, format=format, activation=activation)
    options = {"activation": activation, "compute_dtype": compute_dtype, **biases}
    assert_near(nf.moe(*arguments, **options, device=backend), expected_of(arguments, **options), tolerance)


@pytest.mark.parametrize(
    ("tokens", "top_k"),
    [(1, 1), (0, 2), (2, 0), (3, 7)] if SIMULATED else [(1, 1), (0, 2), (2, 0), (64, 8), (171, 3), (300, 7)],
)
def test_any_number_of_tokens_and_choices(device, rng, tokens, top_k):
    arguments, _ = make_layer(rng, tokens, top_k, experts=3 if SIMULATED else 40)
    y = nf.moe(*arguments, activation="gpt-oss", device=device)
    assert_near(y, expected_of(arguments, activation="gpt-oss"))
    assert SIMULATED or y.tobytes() == nf.moe(*arguments, activation="gpt-oss", device=device).tobytes()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("format", "spare"), [("mxfp4", 3), ("fp8", 0), ("mxfp8", 16)])
def test_other_widths_and_formats(fast_device, rng, activation, format, spare):
    arguments, biases = make_layer(rng, format=format, spare=spare, activation=activation)
    options = {"activation": activation, **biases}
    assert_near(nf.moe(*arguments, **options, device=fast_device), expected_of(arguments, **options))


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_results_of_16_bits_are_the_float32_ones_rounded(device, rng, dtype):
    arguments, _ = make_layer(rng, top_k=5)
    arguments[2] = nf.quantize(nf.dequantize(arguments[2])[:, : 4 if SIMULATED else None], "mxfp4")
    wide, narrow = (nf.moe(*arguments, activation="gpt-oss", dtype=d, device=device) for d in ("f4", dtype))
    assert_near(wide, expected_of(arguments, activation="gpt-oss"))
    assert_same(narrow, wide.astype(dtype))


def test_hadamard_weights(device, rng):
    arguments, _ = make_layer(rng, hadamard=True)
    expected = expected_of(arguments, activation="gpt-oss", compute_dtype=np.float32)
    assert_near(nf.moe(*arguments, activation="gpt-oss", device=device), expected, 2**-5)


def test_what_transformers_gives_for_gpt_oss(fast_device):
    model, layer = (
        nf.open_checkpoint(DATA / "checkpoints/gpt-oss"),
        dict(np.load(DATA / "checkpoints/gpt-oss-moe.npz")),
    )
    mlp = {name.split(".mlp.")[1]: model[name] for name in model if ".mlp." in name}
    gate_up, down = mlp["experts.gate_up_proj"], mlp["experts.down_proj"]
    logits = layer["x"] @ mlp["router.weight"].T.astype(np.float32) + mlp["router.bias"].astype(np.float32)
    ids = np.argsort(-logits, axis=1)[:, :4]
    shares = np.exp(np.take_along_axis(logits, ids, axis=1))
    arguments = (layer["x"], gate_up, down, ids, shares / shares.sum(axis=1, keepdims=True))
    options = {
        "activation": "gpt-oss",
        "gate_up_bias": mlp["experts.gate_up_proj_bias"],
        "down_bias": mlp["experts.down_proj_bias"],
    }
    assert_near(nf.moe(*arguments, **options, device=fast_device), layer["y"])
    assert_near(nf.moe(*arguments, **options, compute_dtype=np.float32, device=fast_device), layer["y"], 1e-5)
    assert_near(expected_of(arguments, **options, compute_dtype=np.float32), layer["y"], 1e-5)


@pytest.mark.parametrize(
    ("activation", "exact", "rounded"), [("gpt-oss", 55.9996, 56), ("swiglu", 99.995, 100)]
)
def test_gate_and_up_both_10(backend, activation, exact, rounded):
    weights = [nf.quantize(np.ones(shape), "mxfp4") for shape in ((1, 2, 1), (1, 1, 1))]
    arguments, options = ([10.0], *weights, [0], [1]), {"activation": activation, "device": backend}
    assert nf.moe(*arguments, **options).tolist() == [rounded]
    assert nf.moe(*arguments, **options, compute_dtype=np.float32).tolist() == [
        pytest.approx(exact, rel=1e-5)
    ]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_stays_in_its_token_and_skipped_slots_count_for_nothing(backend, rng, activation):
    arguments, _ = make_layer(rng, tokens=3, activation=activation)
    x, _, _, ids, shares = arguments
    ids[:], x[1:, 3], shares[0, 1] = [[0, -1], [0, 1], [-1, -1]], np.nan, np.nan
    y = nf.moe(*arguments, activation=activation, device=backend)
    assert_near(y[:1], expected_of(arguments, activation=activation)[:1])
    assert np.isnan(y[1]).all()
    assert not y[2].any()


@pytest.mark.parametrize("dtype", ["i1", "i4", "u8"])
def test_device_ids_out_of_range_are_skipped(cuda, rng, dtype):
    arguments, _ = make_layer(rng, tokens=5 if SIMULATED else 300)
    x, gate_up, down, ids, shares = arguments
    wrong = np.where(ids < 0, rng.choice([-100, 3, 127], ids.shape), ids).astype(dtype)
    y = nf.moe(
        on_gpu(x[None]),
        gate_up.to(cuda),
        nf.prepare(down, device=cuda),
        on_gpu(wrong[None]),
        shares[None],
        activation="swiglu",
    )
    assert_near(on_host(y)[0], expected_of(arguments, activation="swiglu"))


def test_cpu_batches_give_the_same_bits(rng, monkeypatch):
    arguments, _ = make_layer(rng)
    whole = nf.moe(*arguments, activation="swiglu")
    monkeypatch.setattr("numbafp4.cpu.moe._BATCH_BYTES", 100_000)
    assert nf.moe(*arguments, activation="swiglu").tobytes() == whole.tobytes()


@pytest.mark.gpu
def test_a_graph_replays_on_new_routing(rng):
    torch = pytest.importorskip("torch")
    arguments, _ = make_layer(rng, tokens=400)
    x, ids, shares = (torch.from_numpy(arguments[i]).cuda() for i in (0, 3, 4))
    weights, stale = [nf.prepare(q, device="cuda") for q in arguments[1:3]], torch.zeros_like(ids)
    nf.moe(x, *weights, stale, shares, activation="gpt-oss")
    with captured() as graph:
        y = nf.moe(x, *weights, stale, shares, activation="gpt-oss")
    stale.copy_(ids)
    graph.replay()
    assert_near(on_host(y), expected_of(arguments, activation="gpt-oss"))


def test_the_gradients_are_the_references_slopes(device, rng):
    (x, gate_up, down, ids, shares), biases = make_layer(rng)
    dy, place = (
        rng.standard_normal((len(x), down.shape[1]), np.float32),
        on_gpu if device == "cuda" else np.asarray,
    )
    arrays = {"x": place(x), "gate_up": gate_up.to(device), "gate_up_bias": place(biases["gate_up_bias"])}
    arrays |= {"down": down.to(device), "down_bias": place(biases["down_bias"])}
    arrays |= {"ids": place(ids), "shares": place(shares), "dy": place(dy)}
    dx, terms = map(on_host, moe_gradients(arrays, "swiglu", np.float32, False))
    along_x, along_shares = (rng.standard_normal(like.shape) / 1024 for like in (x, shares))
    options = {"activation": "swiglu", "compute_dtype": np.float32, **biases}
    ahead, behind = (
        expected_of([x + way * along_x, gate_up, down, ids, shares + way * along_shares], **options)
        for way in (1, -1)
    )
    change = np.vecdot(dx, along_x) + np.vecdot(terms.sum(1).reshape(ids.shape), along_shares)
    np.testing.assert_allclose(change, np.vecdot(ahead - behind, dy) / 2, atol=1e-3 * np.abs(change).max())
