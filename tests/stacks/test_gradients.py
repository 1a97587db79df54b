"""Gradients through frozen weights, against PyTorch's own through the same weights, decoded."""

import warnings

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from tests.stacks.tiny_models import torch

nft, F = pytest.importorskip("numbafp4.torch"), torch.nn.functional

EXACT = {"compute_dtype": torch.float32}
ACTIVATIONS = {
    "swiglu": lambda h: F.silu(h[:32]) * h[32:],
    "geglu": lambda h: F.gelu(h[:32], approximate="tanh") * h[32:],
    "gpt-oss": lambda h: (g := h[::2].clamp(max=7)) * torch.sigmoid(1.702 * g) * (h[1::2].clamp(-7, 7) + 1),
    "relu2": lambda h: F.relu(h) ** 2,
}
RUNNERS = {
    "eager": lambda function: function,
    "compiled": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "checkpointed": lambda function: (
        lambda *a: torch.utils.checkpoint.checkpoint(function, *a, use_reentrant=False)
    ),
}


def weights_and_values(rng, shape, device, format="nvfp4"):
    q = nf.quantize(rng.standard_normal(shape) / 2, format)
    return nft.Weights(q, device=device), torch.tensor(reference.dequantize(q), device=device)


def assert_same_gradients(ours, theirs, rng, shapes, device, tolerance=1e-4):
    """Two runs of ours must also agree in every bit."""
    inputs = [
        torch.tensor(rng.standard_normal(shape, np.float32), device=device, requires_grad=True)
        for shape in shapes
    ]
    expected = theirs(*inputs)
    dy = torch.tensor(rng.standard_normal(expected.shape, np.float32), device=device)
    first, second = (torch.autograd.grad(ours(*inputs), inputs, dy) for _ in range(2))
    for one, other, wanted in zip(first, second, torch.autograd.grad(expected, inputs, dy), strict=True):
        torch.testing.assert_close(one, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())
        assert one.equal(other)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(("compute_dtype", "tolerance"), [(torch.float32, 1e-5), ("e4m3", 1e-2)])
def test_linear(fast_device, rng, runner, compute_dtype, tolerance):
    w, values = weights_and_values(rng, (24, 64), fast_device, "mxfp4")
    ours = RUNNERS[runner](lambda x, bias: nft.linear(x, w, bias, compute_dtype=compute_dtype))
    assert_same_gradients(
        ours, lambda x, bias: F.linear(x, values, bias), rng, [(2, 3, 64), 24], fast_device, tolerance
    )


@pytest.mark.parametrize(
    ("runner", "bias_shape"), [("eager", (3, 24)), ("eager", (24,)), ("compiled", (3, 24))]
)
def test_grouped_gemm(fast_device, rng, runner, bias_shape):
    (w, values), counts = (
        weights_and_values(rng, (3, 24, 64), fast_device),
        torch.tensor([4, 0, 3], device=fast_device),
    )
    ids = torch.arange(3, device=fast_device).repeat_interleave(counts)

    def theirs(x, bias):
        return torch.einsum("rk,rnk->rn", x, values[ids]) + bias.expand(3, 24)[ids]

    ours = RUNNERS[runner](lambda x, bias: nft.grouped_gemm(x, w, counts=counts, bias=bias, **EXACT))
    assert_same_gradients(ours, theirs, rng, [(7, 64), bias_shape], fast_device)


@pytest.mark.parametrize(
    ("activation", "runner", "is_fused"),
    [
        *[(name, "eager", True) for name in ACTIVATIONS],
        ("gpt-oss", "compiled", True),
        ("swiglu", "checkpointed", True),
        ("relu2", "eager", False),
    ],
)
def test_experts(fast_device, rng, activation, runner, is_fused):
    width, activate = 32 if activation == "relu2" else 64, ACTIVATIONS[activation]
    (first, up), (second, down) = (
        weights_and_values(rng, shape, fast_device) for shape in ((3, width, 48), (3, 20, 32))
    )
    ids = torch.tensor([[0, 2], [2, -1], [1, 1], [-1, -1]], device=fast_device)

    def theirs(x, shares, up_bias, down_bias):
        y = torch.zeros(4, 20, device=fast_device)
        for token, choice in (ids >= 0).nonzero().tolist():
            e = ids[token, choice]
            y[token] += shares[token, choice] * (
                down[e] @ activate(up[e] @ x[token] + up_bias[e]) + down_bias[e]
            )
        return y

    def fused(x, shares, up_bias, down_bias):
        biases = {"gate_up_bias": up_bias, "down_bias": down_bias}
        return nft.moe(x, first, second, ids, shares, activation=activation, **biases, **EXACT)

    def unfused(x, shares, *biases):
        experts = nft.Experts(first, second, activation=activate, **EXACT)
        parameters = dict(zip(("gate_up_proj_bias", "down_proj_bias"), biases, strict=True))
        return torch.func.functional_call(experts, parameters, (x, ids, shares))

    ours = RUNNERS[runner](fused if is_fused else unfused)
    assert_same_gradients(ours, theirs, rng, [(4, 48), (4, 2), (3, width), (3, 20)], fast_device)
    # With frozen biases, the whole backward pass is one call.
    biases = [torch.tensor(rng.standard_normal((3, n), np.float32), device=fast_device) for n in (width, 20)]
    frozen = [lambda x, shares, f=f: f(x, shares, *biases) for f in (ours, theirs)]
    assert_same_gradients(*frozen, rng, [(4, 48), (4, 2)], fast_device)


@pytest.mark.parametrize("compute_dtype", [torch.bfloat16, "e4m3"])
def test_one_call_gives_the_gradients_of_the_steps(fast_device, rng, compute_dtype):
    first, second = (
        weights_and_values(rng, shape, fast_device, "mxfp4")[0] for shape in ((4, 384, 64), (4, 64, 192))
    )
    x, dy = torch.tensor(rng.standard_normal((2, 2, 300, 64)) / 2, dtype=torch.bfloat16, device=fast_device)
    ids = torch.tensor(rng.integers(-1, 4, (2, 300, 2)), device=fast_device)
    inputs, results = (x.requires_grad_(), torch.rand(ids.shape, device=fast_device, requires_grad=True)), []
    for bias in (torch.ones(64, device=fast_device, requires_grad=trains) for trains in (False, True)):
        y = nft.moe(
            x, first, second, ids, inputs[1], activation="swiglu", down_bias=bias, compute_dtype=compute_dtype
        )
        results.append(torch.autograd.grad(y, inputs, dy))
    for fused, stepwise in zip(*results, strict=True):
        torch.testing.assert_close(fused, stepwise, rtol=0, atol=2**-6 * stepwise.abs().max().item())


def test_a_second_derivative(rng):
    w, values = weights_and_values(rng, (24, 64), "cpu")

    def penalty(linear):
        return lambda x: torch.autograd.grad(linear(x).tanh().sum(), x, create_graph=True)[0]

    assert_same_gradients(
        penalty(lambda x: nft.linear(x / 9, w, **EXACT)),
        penalty(lambda x: x / 9 @ values.T),
        rng,
        [(3, 64)],
        "cpu",
    )


@pytest.mark.parametrize("runner", ["eager", "compiled"])
def test_a_scales_gradient_raises(rng, runner):
    w = weights_and_values(rng, (24, 64), "cpu")[0]
    w.global_scale.requires_grad_()
    y = RUNNERS[runner](lambda x: nft.linear(x, w))(torch.ones(64, requires_grad=True))
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()


def test_the_plain_function_warns_once(monkeypatch):
    monkeypatch.setattr("numbafp4.ops.checks._warned", set())
    x, q = torch.ones(32, requires_grad=True), nf.quantize(torch.ones(2, 32), "mxfp4")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nft.linear(x, nft.Weights(q)).sum().backward()
        with torch.no_grad():
            nf.linear(x, q)
        assert not caught
        nf.linear(x, q), nf.linear(x, q)
    assert [(each.filename, "numbafp4.torch.linear" in str(each.message)) for each in caught] == [
        (__file__, True)
    ]
