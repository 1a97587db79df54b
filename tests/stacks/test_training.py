"""Training recipes multiply what the reference makes of each operand."""

import copy
import dataclasses
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import numbafp4_reference as reference
from tests.stacks.rounded_models import assert_alike, model_of, nft, rounded_by_hand
from tests.stacks.tiny_models import torch
from tests.support import captured

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROTATED, SQUARES = {"hadamard": True}, {"block": (16, 16)}
# The options of x, w, dgrad's dy and w, and wgrad's dy and x.
EXPECTED = {
    "nvfp4": [{}, SQUARES, {}, SQUARES, ROTATED, ROTATED],
    "mxfp4": [{"recipe": "rceil"} | own for own in ({}, {"block": (32, 32)}) * 2 + (ROTATED, ROTATED)],
    "mxfp8": [{"recipe": "rceil"}] * 6,
    "fp8": [{"block": block} for block in (128, (128, 128), 128, (128, 128), 128, 128)],
}


def changed(name, **options):
    operands = vars(nft.Recipe.named(name)).values()
    return nft.Recipe(*[dataclasses.replace(operand, **options) for operand in operands])


def converted(recipe, device="cpu", inputs=144, outputs=40):
    torch.manual_seed(0)
    layer = torch.nn.Linear(inputs, outputs).to(device)
    assert nft.convert_for_training(layer, recipe) == [""]
    return layer


def passes(layer, x, dy):
    x = x.detach().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), dy)


def inputs(tokens, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(tokens, size, generator=generator).to(device) for size in (144, 40)]


def rounded(values, format, options):
    values = np.pad(values, ((0, 0), (0, -values.shape[1] % 16)))
    return reference.dequantize(reference.quantize(values, format, **options)).astype(np.float64)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("name", EXPECTED)
def test_the_three_products(name, tokens, device):
    layer, (x, dy) = converted(changed(name, rounding="nearest"), device), inputs(tokens, device)
    results = passes(layer, x, dy)
    x, dy, w, bias = (tensor.detach().cpu().numpy() for tensor in (x, dy, layer.weight, layer.bias))
    operands = [rounded(v, name, o) for v, o in zip((x, w, dy, w.T, dy.T, x.T), EXPECTED[name], strict=True)]
    for actual, a, b, added in zip(results, operands[::2], operands[1::2], (bias, 0, 0), strict=True):
        tolerance = 1e-3 if (name, device) == ("fp8", "cuda") else 1e-5  # FP8 tensor cores keep 14 bits
        np.testing.assert_allclose(actual.cpu(), a @ b.T + added, atol=tolerance * np.abs(a @ b.T).max())


@pytest.mark.parametrize("device", DEVICES)
def test_nvfp4_has_transformer_engines_operands(device):
    stored = np.load(Path(__file__).parents[1] / "data" / "training.npz")
    layer = converted(changed("nvfp4", rounding="nearest"), device, 64, 32)
    x, dy, layer.weight.data = (torch.from_numpy(stored[name]).to(device) for name in ("x", "dy", "w"))
    layer.bias, (y, dx, dw) = None, (torch.from_numpy(stored[name]) for name in ("y", "dx", "dw"))
    actual = [result.cpu() for result in passes(layer, x.bfloat16(), dy.bfloat16())]
    torch.testing.assert_close(actual[:2], [y.bfloat16(), dx.bfloat16()], rtol=2**-7, atol=1e-4)
    torch.testing.assert_close(actual[2], dw, rtol=0, atol=1e-4)


def test_no_tokens_give_a_zero_gradient():
    y, dx, dw = passes(converted("nvfp4"), *inputs(0))
    assert (y.shape, dx.shape, dw.shape, dw.any()) == ((0, 40), (0, 144), (40, 144), False)


def test_the_mean_of_stochastic_gradients_converges():
    dy_operand = nft.Operand("nvfp4", recipe="rceil", rounding="stochastic")
    recipe = nft.Recipe(dgrad_dy=dy_operand, wgrad_dy=dataclasses.replace(dy_operand, hadamard=True))
    layer, (x, dy) = converted(recipe), inputs(50)
    runs = [passes(layer, x, dy) for _ in range(256)]
    for index, exact in ((1, dy @ layer.weight), (2, dy.T @ x)):
        samples = torch.stack([run[index] for run in runs])
        assert (samples.mean(0) - exact).norm() < 1.2 / 16 * (samples[0] - exact).norm()


@pytest.mark.parametrize("compiles", [False, True])
def test_random_bits_follow_the_seed(compiles):
    layer, (x, dy) = converted("nvfp4"), inputs(20)
    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    runs = []
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        runs.append(passes(layer, x, dy)[2])
    assert [run.equal(runs[0]) for run in runs] == [True, True, False]
    assert not passes(layer, x, dy)[2].equal(runs[2])


@pytest.mark.gpu
def test_each_replay_of_a_graph_has_new_bits():
    x = inputs(64, "cuda")[0]
    nft.fake_quantize(x, "nvfp4", rounding="stochastic")
    with captured() as graph:
        y = nft.fake_quantize(x, "nvfp4", rounding="stochastic")
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not y.equal(first)


def test_autocast_keeps_the_masters_gradient_in_float32():
    layer, (x, dy) = converted(changed("nvfp4", rounding="nearest")), inputs(20)
    with torch.autocast("cpu", torch.bfloat16):
        y, dx, dw = passes(layer, x, dy.bfloat16())
    assert (y.dtype, dx.dtype, dw.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert dw.equal(passes(layer, x.bfloat16(), dy.bfloat16())[2])


def test_a_copy_uses_its_own_weights():
    layer, (x, _) = converted("mxfp8"), inputs(3)
    y, copies = layer(x), [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    torch.nn.init.zeros_(layer.weight)
    assert all(other(x).equal(y) for other in copies)
    assert list(layer.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize(
    "name",
    [
        "GPT2LMHeadModel",
        "Qwen3MoeForCausalLM",
        "GptOssForCausalLM",
        "Llama4ForCausalLM",
        "NemotronHForCausalLM",
    ],
)
def test_a_model_has_the_gradients_of_its_rounded_weights(name):
    model, weights = model_of(name), nft.Operand("mxfp4")
    original, modules = copy.deepcopy(model), nft.convert_for_training(model, nft.Recipe(w=weights))
    assert_alike(model, rounded_by_hand(original, modules, "mxfp4"))

    nft.convert_for_training(model, nft.Recipe())
    tokens = torch.arange(3, 15).reshape(2, 6)
    for each in (model, original):
        each(input_ids=tokens, labels=tokens).loss.backward()
    ours, theirs = ({key: p.grad for key, p in each.named_parameters()} for each in (model, original))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: converted("fp4"), ValueError, "recipe must be"),
        (lambda: nft.Operand("nvfp4", recipe="floor"), ValueError, "no recipe 'floor'"),
        (lambda: nft.Recipe(x="nvfp4"), TypeError, "x must be an Operand"),
        (lambda: nft.Recipe(nft.Operand("nvfp4", hadamard=True), nft.Operand("nvfp4")), ValueError, "agree"),
        (lambda: nft.convert_for_training(torch.nn.ReLU()), ValueError, "no Linear layer"),
        (lambda: nft.fake_quantize(torch.arange(4), "nvfp4"), TypeError, "tensor of floats"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("compiles", [False, True])
def test_fake_quantize_has_a_straight_through_gradient(compiles):
    fake = (
        torch.compile(nft.fake_quantize, fullgraph=True, backend="aot_eager")
        if compiles
        else nft.fake_quantize
    )
    x, dy = inputs(40)[0].requires_grad_(), inputs(41)[0][1:]
    y = fake(x, "mxfp4")
    np.testing.assert_array_equal(y.detach(), rounded(x.detach().numpy(), "mxfp4", {}))
    assert torch.autograd.grad(y, x, dy)[0].equal(dy)
    runs = torch.stack([fake(x, "mxfp4", axis=0, recipe="rceil", rounding="stochastic") for _ in range(64)])
    assert (runs.mean(0) - x).norm() < 1.2 / 8 * (runs[0] - x).norm()


def train_as_rank(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layer, (x, dy) = converted("nvfp4"), inputs(64)
    own_gradient = passes(layer, x, dy)[2]
    sharded = fully_shard(torch.nn.Sequential(copy.deepcopy(layer)), mesh=init_device_mesh("cpu", (2,)))
    for model in (torch.nn.parallel.DistributedDataParallel(layer), sharded):
        torch.manual_seed(0)
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for _ in range(20):
            losses.append((model(x[rank::2]) - dy[rank::2]).square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < 0.3 * losses[0]
    torch.testing.assert_close(sharded[0].weight.full_tensor(), layer.weight)
    torch.save((own_gradient, layer.weight), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_ranks_train_together_with_bits_of_their_own(tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_as_rank, (tmp_path,), 2)
    gradients, weights = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True)
    assert not torch.equal(*gradients)
    assert torch.equal(*weights)
