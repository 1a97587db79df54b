"""Comparing a converted model with the stock one, whose weights are rounded by hand."""

import copy

import pytest

from tests.stacks.test_transformers import SETTINGS
from tests.stacks.tiny_models import output_of, tiny_model, torch
from tests.support import rounded

nft, nfh = pytest.importorskip("numbafp4.torch"), pytest.importorskip("numbafp4.transformers")

# So that only the order of sums differs from the stock model's.
EXACT = {"compute_dtype": torch.float32}


def model_of(name, dtype=torch.float32, **changes):
    return tiny_model(name, dtype, **SETTINGS.get(name, {}) | changes)


def assert_alike(model, expected):
    actual, expected = output_of(model), output_of(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4 * expected.abs().max().item())


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_alike(model, expected)


@torch.no_grad()
def rounded_by_hand(model, modules, format):
    model = copy.deepcopy(model)
    for module in map(model.get_submodule, modules):
        flips = getattr(module, "is_transposed", type(module).__name__ in ("Conv1D", "Llama4TextExperts"))
        for name, weight in module.named_parameters(recurse=False):
            if "bias" not in name:
                weight = weight.mT if flips else weight
                weight.copy_(torch.from_numpy(rounded(weight.numpy(), format)))
    return model
