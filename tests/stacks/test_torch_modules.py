"""The modules stand in for PyTorch's own, whatever is done to them."""

import copy
import gc
import pickle

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from tests.support import assert_near, exact_operand, run_python, small_integers

torch = pytest.importorskip("torch")
nft = pytest.importorskip("numbafp4.torch")


@pytest.fixture(params=["cpu", "prepared", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """A device. The CPU has a second turn, in which it holds one prepared buffer as a GPU does."""
    if request.param == "prepared":
        monkeypatch.setattr("numbafp4.torch.weights._PREPARED_ON", ("cpu", "cuda"))
    return "cuda" if request.param == "cuda" else "cpu"


def layer_and_matrix(rng, place, format="nvfp4"):
    q = exact_operand(rng, (6, 64), format)
    return nft.Linear(q, device=place), reference.dequantize(q)


def assert_multiplies_by(layer, matrix, place):
    np.testing.assert_array_equal(layer(torch.eye(64, device=place)).cpu().numpy(), matrix.T)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("keeps_the_state", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_load_into_the_state_dict_reaches_the_products(place, rng, tmp_path, keeps_the_state, compiled):
    import torch.distributed.checkpoint as checkpoint

    (source, matrix), (layer, old) = layer_and_matrix(rng, place), layer_and_matrix(rng, place)
    checkpoint.save(source.state_dict(), checkpoint_id=tmp_path)
    run = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer
    state = {name: tensor.detach() for name, tensor in layer.state_dict().items()}
    assert_multiplies_by(run, old, place)
    checkpoint.load(state, checkpoint_id=tmp_path)
    if not keeps_the_state:
        del state
        gc.collect()
        assert not nft.loans.OPEN
    assert_multiplies_by(run, matrix, place)


def test_loading_keeps_the_address_that_a_graph_holds(place, rng):
    (source, matrix), (layer, _) = layer_and_matrix(rng, place), layer_and_matrix(rng, place)
    before = [parameter.data_ptr() for parameter in layer.parameters()]
    layer.load_state_dict(source.state_dict())
    assert [parameter.data_ptr() for parameter in layer.parameters()] == before
    assert_multiplies_by(layer, matrix, place)


def test_another_format_written_in_place_is_refused(rng):
    layer, other = (layer_and_matrix(rng, "cpu", format)[0] for format in ("mxfp6_e2m3", "mxfp6_e3m2"))
    layer(torch.ones(64))
    for name, tensor in layer.state_dict().items():
        tensor.copy_(other.state_dict()[name])
    with pytest.raises(ValueError, match=r"mxfp6_e3m2.* were loaded into"):
        layer(torch.ones(64))


def test_the_weights_are_held_once_and_counted(place, rng):
    q = exact_operand(rng, (256, 1024), "mxfp4")
    layer = nft.Linear(q, device=place).requires_grad_(True)
    assert q.nbytes <= sum(parameter.nbytes for parameter in layer.parameters()) < 1.01 * q.nbytes
    assert {parameter.device.type for parameter in layer.parameters()} == {place}


def test_moving_and_copying(place, rng):
    layer, matrix = layer_and_matrix(rng, place)
    with torch.inference_mode():
        state, copies = layer.state_dict(), [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    assert layer.to("meta").weight.is_meta
    assert layer(torch.empty(3, 64, device="meta")).shape == (3, 6)
    with pytest.raises(ValueError, match="weights are on meta"):
        layer(torch.ones(64))
    with pytest.raises(NotImplementedError, match="meta"):
        layer.to(place)
    assigned, emptied = copy.deepcopy(layer), layer.to_empty(device=place)
    assigned.load_state_dict(state, assign=True)
    emptied.load_state_dict(state)
    for each in (*copies, assigned.to(place), emptied):
        assert_multiplies_by(each.half().float(), matrix, place)


@pytest.mark.parametrize("to_disk", [False, True])
def test_offloading(fast_device, rng, tmp_path, to_disk):
    accelerate = pytest.importorskip("accelerate")
    layer, matrix = layer_and_matrix(rng, "cpu")
    model = torch.nn.Sequential(layer)
    if to_disk:
        accelerate.disk_offload(model, tmp_path, torch.device(fast_device))
    else:
        accelerate.cpu_offload(model, torch.device(fast_device))
    for _ in range(3):
        assert_multiplies_by(model, matrix, fast_device)
        assert all(parameter.is_meta for parameter in model.parameters())
        assert not layer.weights._ready
    np.testing.assert_array_equal(layer.weight.cpu().numpy(), matrix)


def test_the_weight_attribute(place, rng):
    layer, matrix = layer_and_matrix(rng, place)
    weight, x = layer.bfloat16().weight, torch.eye(64, device=place, dtype=torch.bfloat16)
    assert (weight.shape, weight.dtype, weight.device.type) == ((6, 64), torch.bfloat16, place)
    for product in (x @ weight.T, torch.nn.functional.linear(x, weight), weight.data.detach().t()):
        np.testing.assert_array_equal(product.float().cpu().numpy(), matrix.T)
    for change in (weight.data.zero_, layer.reset_parameters, lambda: weight.__setitem__(0, 1)):
        with pytest.raises(RuntimeError, match="cannot be changed"):
            change()


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_inside_an_encoder_layer(fast_device, compiled):
    torch.manual_seed(0)
    expected = torch.nn.TransformerEncoderLayer(64, 2, 96, batch_first=True, device=fast_device).eval()
    block, x = copy.deepcopy(expected), torch.randn(2, 5, 64, device=fast_device)
    for name in ("linear1", "linear2", "self_attn.out_proj"):
        plain = expected.get_submodule(name)
        block.set_submodule(name, nft.Linear.from_linear(plain, "mxfp4", compute_dtype=torch.float32))
        plain.weight.copy_(
            torch.from_numpy(reference.dequantize(reference.quantize(plain.weight.cpu().numpy(), "mxfp4")))
        )
    run = torch.compile(block.eval(), fullgraph=True, backend="eager") if compiled else block.eval()
    torch.testing.assert_close(run(x), expected(x), atol=1e-3, rtol=0)


def test_autocast_tangents_and_quantised_inputs(fast_device, rng):
    (layer, matrix), x = layer_and_matrix(rng, fast_device), torch.eye(64, device=fast_device)
    with torch.autocast(fast_device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    np.testing.assert_array_equal(nft.linear(nf.quantize(x, "mxfp8"), layer.weights).cpu().numpy(), matrix.T)


def squared_relu(hidden):
    return hidden.clip(0) ** 2


def swiglu(hidden):
    gate, up = hidden.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("activation", "width"), [("swiglu", 32), (swiglu, 32), (squared_relu, 16)])
def test_experts(fast_device, rng, compiled, activation, width):
    qs = [exact_operand(rng, shape, "nvfp4") for shape in ((3, width, 64), (3, 8, 16))]
    first, second = (torch.from_numpy(reference.dequantize(q)) for q in qs)
    x, biases = (
        torch.from_numpy(small_integers(rng, (2, 5, 64), np.float32)) / 16,
        [torch.randn(3, n) for n in (width, 8)],
    )
    ids, shares, expected = (
        torch.from_numpy(rng.integers(-1, 4, (2, 5, 2))),
        torch.rand(2, 5, 2),
        torch.zeros(2, 5, 8),
    )
    for e in range(3):
        hidden = (activation if callable(activation) else swiglu)(x @ first[e].T + biases[0][e])
        expected += (shares * (ids == e)).sum(-1, keepdim=True) * (hidden @ second[e].T + biases[1][e])
    experts = nft.Experts(*qs, activation=activation, gate_up_bias=biases[0], down_bias=biases[1]).to(
        fast_device
    )
    run = (
        torch.compile(experts, fullgraph=True, backend="aot_eager")
        if compiled
        else pickle.loads(pickle.dumps(experts))
    )
    assert_near(run(*[t.to(fast_device) for t in (x, ids, shares)]).cpu().numpy(), expected.numpy())


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("nvfp4", {}),
        ("nvfp4", {"amax": 9.0, "axis": 0}),
        ("fp8", {"block": (4, 32)}),
        ("mxfp4", {"hadamard": True}),
    ],
)
def test_the_casts_compile(fast_device, rng, format, options):
    def casts(x):
        q = nf.quantize(x, format, **options)
        codes = nf.encode(x, "e4m3", rounding="stochastic", seed=2**63 + 1)
        return q, nf.dequantize(q) * 2, nf.decode(codes, "e4m3", dtype=torch.bfloat16)

    torch.compiler.reset()
    run = torch.compile(casts, fullgraph=True, backend="aot_eager")
    for rows in (5, 9, 40):
        x = rng.standard_normal((rows, 64), np.float32)
        q, values, rounded = run(torch.from_numpy(x).to(fast_device))
        expected = reference.dequantize(reference.quantize(x, format, **options))
        np.testing.assert_array_equal(values.cpu().numpy(), 2 * expected)
        np.testing.assert_array_equal(nf.dequantize(q).cpu().numpy(), expected)
        bits = reference.random_bits(x.shape, "stochastic", 2**63 + 1)
        codes = reference.encode(x, "e4m3", rounding="stochastic", random_bits=bits)
        np.testing.assert_array_equal(rounded.float().cpu().numpy(), reference.decode(codes, "e4m3"))


COMPILED = """
import torch, numbafp4 as nf
x, w = torch.ones(2, 32), nf.quantize(torch.ones(3, 32), "mxfp4")
print(torch.compile(lambda x: nf.dequantize(nf.quantize(x, "nvfp4")).sum(), fullgraph=True)(x).item())
print(torch.compile(lambda x: nf.linear(x + 1, w).sum(), backend="eager")(x).item())
"""


def test_compiling_needs_no_other_import():
    assert run_python(COMPILED).stdout.split() == ["64.0", "384.0"]


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_repeated_call_sees_every_change(place, rng, has_bias):
    (source, matrix), (layer, old) = layer_and_matrix(rng, place), layer_and_matrix(rng, place)
    layer.bias = torch.nn.Parameter(torch.zeros(6, device=place), False) if has_bias else None

    def check(matrix, bias=0, dtype=torch.float32, rows=1):
        inputs = [small_integers(rng, (rows, 64), np.float32) for _ in range(4)]
        results = [layer(torch.tensor(x, dtype=dtype, device=place)) for x in inputs]
        for x, y in zip(inputs, results, strict=True):
            assert y.cpu().equal(torch.tensor(x @ matrix.T + bias).to(dtype))

    check(old)
    assert place == "cpu" or layer.weights._ready[0].last[0][1]
    layer.load_state_dict(source.state_dict(), strict=False)
    check(matrix)
    if has_bias:
        layer.bias.data += 1
    for options in ({}, {"dtype": torch.bfloat16}, {"rows": 3}, {}):
        check(matrix, has_bias, **options)
    x = torch.ones(1, 64, device=place)
    assert layer(x.clone().requires_grad_()).requires_grad
    with torch.autocast(place, torch.float16):
        assert layer(x).dtype == torch.float16
