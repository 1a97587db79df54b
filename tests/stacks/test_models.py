"""Whole models on our layers give what the stock model gives with the same weights, decoded by hand."""

import copy
import json

import numpy as np
import pytest

import numbafp4 as nf
from tests.stacks.rounded_models import EXACT, assert_alike, assert_same, model_of, nfh, nft, rounded_by_hand
from tests.stacks.test_transformers import COVERING, LOADABLE, MXFP4_ONLY, UNLOADABLE, Trial
from tests.stacks.tiny_models import decode_by_hand, torch

pytestmark = pytest.mark.filterwarnings("ignore:vLLM and SGLang")

USUAL = {*COVERING, "GPT2LMHeadModel", "NemotronHForCausalLM", "Gemma4ForCausalLM"}
MODELS = [
    pytest.param(name, marks=() if name in USUAL else pytest.mark.exhaustive)
    for name in (*LOADABLE, *UNLOADABLE, "GPT2LMHeadModel")
]


@pytest.mark.parametrize(
    ("name", "changes", "activation"),
    [
        ("Qwen3MoeForCausalLM", {}, "swiglu"),
        ("Qwen3MoeForCausalLM", {"hidden_act": "gelu_pytorch_tanh"}, "geglu"),
        ("Qwen3MoeForCausalLM", {"hidden_act": "gelu"}, None),
        ("NemotronHForCausalLM", {}, "relu2"),
        ("GptOssForCausalLM", {}, "gpt-oss"),
    ],
)
def test_an_activation_is_fused_only_if_it_is_the_models_own(name, changes, activation):
    model = model_of(name, **changes)
    original, report = copy.deepcopy(model), nft.quantize_model(model, "mxfp4", **EXACT)
    assert {layer.activation for layer in model.modules() if isinstance(layer, nft.Experts)} == {activation}
    assert_alike(model, rounded_by_hand(original, report.quantized, "mxfp4"))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("name", MODELS)
def test_quantising_saving_and_loading(tmp_path, name, format):
    model = model_of(name)
    model.save_pretrained(tmp_path / "plain")
    original, report = copy.deepcopy(model), nft.quantize_model(model, format, **EXACT)
    assert_alike(model, expected := rounded_by_hand(original, report.quantized, format))
    assert report.bytes_after == model.get_memory_footprint() < report.bytes_before
    assert name not in MXFP4_ONLY or any(isinstance(module, nft.Experts) for module in model.modules())

    config = nfh.NumbaFp4Config(format, **EXACT)
    assert_same(type(model).from_pretrained(tmp_path / "plain", quantization_config=config), model)
    assert_same(nfh.from_pretrained(tmp_path / "plain", format=format, **EXACT), model)

    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert_same(nfh.from_pretrained(tmp_path / "saved", **EXACT), model)
    # Stock transformers decodes a standard layout to bfloat16, and holds our own in our layers.
    stock, lacking = type(model).from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not lacking["missing_keys"]
    method = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["quant_method"]
    if name in ("LlamaForCausalLM", "Qwen3MoeForCausalLM", "HrmTextForCausalLM"):
        assert method == ("numbafp4" if name in MXFP4_ONLY and format == "nvfp4" else "compressed-tensors")
    if any(key.endswith("weight_packed") for key in stock.state_dict()):
        stock.hf_quantizer.compressor.decompress_model(stock)
    for key, weight in expected.state_dict().items():
        module, _, last = key.rpartition(".")
        if not isinstance(stock.get_submodule(module), nft.Linear | nft.Experts):
            torch.testing.assert_close(
                stock.state_dict()[key].float(), weight.float(), rtol=2**-7, atol=0, msg=key
            )
        elif "bias" in last:
            torch.testing.assert_close(stock.state_dict()[key], weight)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("name", [each for each in MODELS if each.values != ("GPT2LMHeadModel",)])
def test_loading_what_the_command_wrote(tmp_path, name, format):
    trial = Trial(tmp_path, name)
    trial.quantize("--format", "mxfp4" if name == "GptOssForCausalLM" else format, "--allow-experts")
    model = nfh.from_pretrained(trial.out, dtype=torch.float32, **EXACT)
    decoded = decode_by_hand(trial.out, tmp_path / "decoded", torch.float32)
    assert_alike(model, type(trial.model).from_pretrained(decoded, dtype=torch.float32))
    held = sum(module.shape.numel() for module in model.modules() if isinstance(module, nft.Weights))
    written = nf.open_checkpoint(trial.out)
    stored = sum(np.prod(written[weight].shape) for weight in trial.report["quantized"])
    assert held == stored or name == "RwkvForCausalLM"  # which rescales some weights in place
