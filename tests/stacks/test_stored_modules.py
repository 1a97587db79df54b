"""The PyTorch modules that version 0.1.0 stored still open, and give the same products."""

import pickle

import numpy as np
import pytest

import numbafp4_reference as reference
from tests.support import STORED, STORED_WEIGHTS

torch = pytest.importorskip("torch")


def from_pickle():
    return pickle.loads((STORED / "linear.pickle").read_bytes())


def from_state_dict():
    import numbafp4.torch as nft

    layer = nft.Linear.from_linear(torch.nn.Linear(64, 6), "nvfp4")
    layer.load_state_dict(torch.load(STORED / "linear-state.pt"))
    return layer


@pytest.mark.parametrize("load", [from_pickle, from_state_dict])
def test_a_stored_linear(load, fast_device):
    weights = reference.dequantize(reference.quantize(STORED_WEIGHTS, "nvfp4"))
    y = load().to(fast_device)(torch.eye(64, device=fast_device))
    np.testing.assert_allclose(y.cpu().numpy(), weights.T + np.arange(6), atol=1e-6)
