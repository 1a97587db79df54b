"""PEFT's LoRA on quantised models does what it does on the same weights, decoded by hand."""

import copy

import pytest

from tests.stacks.rounded_models import EXACT, assert_alike, model_of, nfh, nft, rounded_by_hand
from tests.stacks.tiny_models import torch

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:vLLM and SGLang")

STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "LlamaForCausalLM": {"target_modules": "all-linear"},
    "GPT2LMHeadModel": {"target_modules": ["c_attn", "c_fc"]},
    "Qwen3MoeForCausalLM": {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
    "GptOssForCausalLM": {"target_modules": ["v_proj", "down_proj"], **STACKS},
    "Llama4ForCausalLM": {"target_modules": ["v_proj"], **STACKS},
}


def trained(model, targets):
    """After two steps from random factors, so that every gradient shows."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=4, init_lora_weights=False, **copy.deepcopy(targets))
    )
    optimizer, tokens = torch.optim.SGD(adapted.parameters(), 0.1), torch.arange(3, 15).reshape(2, 6)
    for _ in range(2):
        optimizer.zero_grad()
        adapted(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    return adapted


@pytest.mark.parametrize("name", CASES)
def test_training_saving_loading_and_merging(tmp_path, name):
    model = model_of(name)
    plain, report = copy.deepcopy(model), nft.quantize_model(model, "mxfp4", **EXACT)
    base, plain = copy.deepcopy(model), rounded_by_hand(plain, report.quantized, "mxfp4")
    ours, theirs = trained(model, CASES[name]), trained(plain, CASES[name])
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (ours, theirs)), rtol=1e-3, atol=1e-4)

    ours.save_pretrained(tmp_path / "adapter")
    loaded, expected = (
        peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter"),
        theirs.merge_and_unload(),
    )
    with ours.disable_adapter():
        assert_alike(ours.get_base_model(), base)
    assert_alike(loaded.get_base_model(), expected)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_alike(nfh.from_pretrained(tmp_path / "merged", **EXACT), expected)
    assert_alike(ours.unload(), base)
