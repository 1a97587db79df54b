"""The PyTorch modules and models that earlier releases stored still open, and give the same products."""

import pickle

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from tests.support import STORED, STORED_FORMAT, STORED_WEIGHTS, VERSION_2, VERSION_3, rounded, stored_bands

torch, nft = pytest.importorskip("torch"), pytest.importorskip("numbafp4.torch")


def from_pickle():
    return pickle.loads((STORED / "linear.pickle").read_bytes())


def from_state_dict():
    layer = nft.Linear.from_linear(torch.nn.Linear(64, 6), "nvfp4")
    layer.load_state_dict(torch.load(STORED / "linear-state.pt"))
    return layer


@pytest.mark.parametrize("load", [from_pickle, from_state_dict])
def test_a_stored_linear(load, fast_device):
    weights = rounded(STORED_WEIGHTS, "nvfp4")
    y = load().to(fast_device)(torch.eye(64, device=fast_device))
    np.testing.assert_allclose(y.cpu().numpy(), weights.T + np.arange(6), atol=1e-6)


def test_a_stored_linear_in_a_format_of_ones_own():
    filled = nft.Linear.from_linear(torch.nn.Linear(64, 6), STORED_FORMAT, compute_dtype=torch.float32)
    filled.load_state_dict(torch.load(VERSION_3 / "linear-state.pt"))
    expected = rounded(STORED_WEIGHTS, STORED_FORMAT).T + np.arange(6)
    for layer in (filled, torch.load(VERSION_3 / "linear.pt", weights_only=False)):
        np.testing.assert_allclose(layer(torch.eye(64)), expected, atol=1e-5)


def pickled_layers():
    return torch.load(VERSION_2 / "layers.pt", weights_only=False)


def layers_from_state_dict():
    zeros, exact = nf.quantize(np.zeros((6, 64)), "nvfp4"), {"compute_dtype": torch.float32}
    bands = nf.QuantizedArray("nvfp4", zeros.data, zeros.scales, [1, 1], shape=zeros.shape)
    weights = nf.quantize(np.zeros((1, 6, 64)), "mxfp4"), nf.quantize(np.zeros((1, 64, 3)), "mxfp8")
    experts = nft.Experts(*weights, activation="swiglu", down_bias=torch.zeros(1, 64), **exact)
    layers = torch.nn.ModuleDict({"linear": nft.Linear(bands, torch.zeros(6), **exact), "experts": experts})
    layers.load_state_dict(torch.load(VERSION_2 / "layers-state.pt"))
    return layers


@pytest.mark.parametrize("load", [pickled_layers, layers_from_state_dict])
def test_stored_bands_and_experts(load, fast_device):
    layers, x = load().to(fast_device), torch.eye(64, device=fast_device)
    np.testing.assert_allclose(layers["linear"](x).cpu(), stored_bands().T + np.arange(6), atol=1e-5)

    routing = np.zeros((64, 1), np.int64), np.ones((64, 1), np.float32)
    weights = rounded(STORED_WEIGHTS[None], "mxfp4"), rounded(STORED_WEIGHTS.T[None, :, :3], "mxfp8")
    expected = reference.moe(np.eye(64), *weights, *routing, activation="swiglu", compute_dtype=np.float32)
    y = layers["experts"](x, *(torch.tensor(array, device=fast_device) for array in routing))
    np.testing.assert_allclose(y.cpu(), expected + np.arange(64), atol=1e-4)


def test_a_model_in_our_own_layout():
    nfh, transformers = pytest.importorskip("numbafp4.transformers"), pytest.importorskip("transformers")
    model = nfh.from_pretrained(VERSION_2 / "model", compute_dtype=torch.float32)
    expected = transformers.MixtralForCausalLM(model.config).eval().requires_grad_(False)
    for name, parameter in expected.named_parameters():
        values = np.resize(STORED_WEIGHTS, parameter.shape) / 8
        parameter.copy_(
            torch.tensor(rounded(values, "mxfp6_e2m3") if "proj" in name or "lm_head" in name else values)
        )
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits)
