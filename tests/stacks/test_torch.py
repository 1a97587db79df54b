"""The PyTorch operators and modules."""

import copy
import io

import numpy as np
import pytest

import numbafp4_reference as reference
from tests.support import assert_near, captured, exact_operand, small_integers

torch = pytest.importorskip("torch")
nft = pytest.importorskip("numbafp4.torch")


class Model(torch.nn.Module):
    def __init__(self, rng):
        super().__init__()
        shapes = {(24, 64): "mxfp4", (3, 32, 64): "nvfp4", (3, 8, 16): "fp8"}
        self.q = [exact_operand(rng, shape, format) for shape, format in shapes.items()]
        self.dense, self.first, self.second = (
            nft.Linear(self.q[0], torch.arange(24.0)),
            *map(nft.Weights, self.q[1:]),
        )

    def forward(self, x, counts, ids):
        mixed = nft.moe(x / 64, self.first, self.second, ids, torch.ones_like(ids) / 2, activation="swiglu")
        return self.dense(x + 1) * 2, nft.grouped_gemm(x, self.first, counts=counts), mixed

    def check(self, outputs, *inputs):
        (dense, grouped, mixed), (x, counts, ids) = (
            [t.detach().cpu().numpy() for t in part] for part in (outputs, inputs)
        )
        weights = [reference.dequantize(q) for q in self.q]
        np.testing.assert_array_equal(dense, 2 * reference.linear(x + 1, weights[0], np.arange(24)))
        np.testing.assert_array_equal(grouped, reference.grouped_gemm(x, weights[1], counts))
        assert_near(
            mixed, reference.moe(x / 64, *weights[1:], ids, np.full(ids.shape, 0.5), activation="swiglu")
        )


def inputs(rng, rows, device="cpu"):
    arrays = (
        small_integers(rng, (rows, 64), np.float32),
        rng.multinomial(rows, [0.5, 0.2, 0.3]),
        rng.integers(-1, 3, (rows, 2)),
    )
    return [torch.from_numpy(array).to(device) for array in arrays]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_operators(fast_device, rng, compiled):
    model = Model(rng).to(fast_device)
    run = torch.compile(model, fullgraph=True) if compiled else model
    for rows in (5, 9, 12):
        arguments = inputs(rng, rows, fast_device)
        model.check(run(*arguments), *arguments)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("spelling", ["e4m3", torch.float8_e4m3fn])
def test_the_options_of_the_arithmetic(fast_device, rng, compiled, spelling):
    q, x = exact_operand(rng, (24, 64), "mxfp4"), rng.standard_normal((5, 64), np.float32)
    w = nft.Weights(q, device=fast_device)

    def product(x):
        return nft.linear(x, w, compute_dtype=spelling, batch_invariant=True)

    run = torch.compile(product, fullgraph=True, backend="eager") if compiled else product
    y = run(torch.from_numpy(x).to(fast_device)).cpu().numpy()
    assert_near(y, reference.linear(x, reference.dequantize(q), compute_dtype="e4m3"), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_cuda_graph(rng, compiled):
    model, held = Model(rng).cuda(), inputs(rng, 9, "cuda")
    run = torch.compile(model, fullgraph=True) if compiled else model
    run(*held)
    with captured() as graph:
        outputs = run(*held)
    for old, new in zip(held, inputs(rng, 9), strict=True):
        old.copy_(new)
    graph.replay()
    model.check(outputs, *held)


def test_it_replaces_a_linear_layer(fast_device):
    layer, x = torch.nn.Linear(64, 10, device=fast_device), torch.randn(2, 3, 64).bfloat16()
    replaced = nft.Linear.from_linear(layer, "nvfp4", recipe="rceil").bfloat16()
    weights = reference.dequantize(
        reference.quantize(layer.weight.detach().cpu().numpy(), "nvfp4", recipe="rceil")
    )
    y = replaced(x.to(fast_device))
    assert (y.dtype, replaced.in_features, replaced.out_features) == (torch.bfloat16, 64, 10)
    assert_near(
        y.float().cpu().numpy(),
        reference.linear(x.float().numpy(), weights, layer.bias.detach().cpu().numpy()),
    )


def test_state_dicts_and_pickles_hold_the_quantised_array(fast_device, rng):
    model, other, file = Model(rng).to(fast_device), Model(rng), io.BytesIO()
    torch.save(model.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    np.testing.assert_array_equal(model.state_dict()["dense.weights.data"], model.q[0].data)
    for restored in (other, copy.deepcopy(model).cpu()):
        arguments = inputs(rng, 5)
        model.check(restored(*arguments), *arguments)


def test_bad_input(rng):
    layer, other = (nft.Linear(exact_operand(rng, (2, 32), format)) for format in ("mxfp8", "mxfp8_e5m2"))
    for call, error, message in [
        (lambda: layer.load_state_dict(other.state_dict()), RuntimeError, "layout is .*mxfp8_e5m2"),
        (lambda: layer.load_state_dict({}), RuntimeError, "Missing key.*weights.data"),
        (lambda: layer(torch.ones(3)), ValueError, "last sizes must agree"),
        (
            lambda: nft.linear(torch.ones(32), layer.weights.quantized),
            TypeError,
            "must be numbafp4.torch.Weights",
        ),
        (lambda: nft.Weights(torch.ones(2, 32)), TypeError, "must be a QuantizedArray"),
        (lambda: nft.Linear(layer.weights.quantized, torch.ones(3)), ValueError, r"bias \[N\]"),
    ]:
        with pytest.raises(error, match=message):
            call()
