"""Loading, placing and saving models: other producers' layouts, bad input, and a real model."""

import copy
import json

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from tests.stacks.rounded_models import EXACT, assert_alike, assert_same, model_of, nfh, nft
from tests.stacks.tiny_models import REAL_MODEL, output_of, safetensors, torch, transformers
from tests.support import DATA, numbafp4

pytestmark = pytest.mark.filterwarnings("ignore:vLLM and SGLang")

_E4M3 = torch.float8_e4m3fn


def modelopt(q):
    scales = torch.tensor(q.scales).view(_E4M3)
    return {"": torch.tensor(q.data), "_scale": scales, "_scale_2": torch.tensor(q.global_scale)}


def fp8(suffix):
    return lambda q: {"": torch.tensor(q.data).view(_E4M3), suffix: torch.tensor(q.scales)}


# How to quantise, how to store it, and what the config says.
PRODUCERS = {
    "modelopt": (("nvfp4", None), modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "fp8-tensor": (("fp8", None), fp8("_scale"), {"quant_method": "fp8"}),
    "fp8-tiles": (
        ("fp8", (16, 32)),
        fp8("_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [16, 32]},
    ),
    "fp8-cut-tiles": (
        ("fp8", (24, 32)),
        fp8("_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [24, 32]},
    ),
}


def rewrite(folder, change, **settings):
    safetensors.save_file(
        change(safetensors.load_file(folder / "model.safetensors")), folder / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def produced(tmp_path, name, producer, wanted=lambda key: "proj" in key or ".w" in key[:-7]):
    """Write a quantised folder, and return the stock model with the same weights."""
    (format, block), store, settings = PRODUCERS[producer]
    for folder in ("packed", "decoded"):
        model_of(name).save_pretrained(tmp_path / folder)

    def each(tensors, keep):
        for key, tensor in tensors.items():
            if key.endswith(".weight") and tensor.ndim == 2 and wanted(key):
                yield from keep(key, reference.quantize(tensor.numpy(), format, block=block)).items()
            else:
                yield key, tensor

    def packed(key, q):
        return {key + end: part for end, part in store(q).items()} | {
            f"{key[:-7]}.input_scale": torch.ones(())
        }

    rewrite(tmp_path / "packed", lambda tensors: dict(each(tensors, packed)), quantization_config=settings)
    rewrite(
        tmp_path / "decoded",
        lambda tensors: dict(each(tensors, lambda key, q: {key: torch.tensor(reference.dequantize(q))})),
    )
    return getattr(transformers, name).from_pretrained(tmp_path / "decoded")


@pytest.mark.filterwarnings("error:.*fit no layer")
@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("name", ["MixtralForCausalLM", "HrmTextForCausalLM"])
def test_weights_that_the_loader_joins_or_splits_keep_their_scales(tmp_path, name, producer):
    expected = produced(tmp_path, name, producer)
    model = nfh.from_pretrained(tmp_path / "packed", **EXACT)
    assert_alike(model, expected)
    model.save_pretrained(tmp_path / "saved")
    assert_same(nfh.from_pretrained(tmp_path / "saved", **EXACT), model)


def test_a_quantised_embedding_is_decoded(tmp_path):
    expected = produced(tmp_path, "LlamaForCausalLM", "modelopt", wanted=lambda key: True)
    with pytest.warns(UserWarning, match="embed_tokens.weight, fit no layer"):
        assert_alike(nfh.from_pretrained(tmp_path / "packed", **EXACT), expected)


def test_a_format_quantises_what_the_checkpoint_left(tmp_path):
    produced(tmp_path, "MixtralForCausalLM", "modelopt", wanted=lambda key: "experts" in key)
    layer = nfh.from_pretrained(tmp_path / "packed", format="mxfp8").model.layers[0]
    formats = [
        weights.quantized.format.name
        for weights in (layer.self_attn.q_proj.weights, layer.mlp.experts.down_proj)
    ]
    assert (formats, layer.mlp.experts.activation) == (["mxfp8", "nvfp4"], "swiglu")


def test_gpt_oss_keeps_its_own_layout(tmp_path):
    model = nfh.from_pretrained(DATA / "checkpoints/gpt-oss", dtype=torch.float32, **EXACT)
    experts, stored = model.model.layers[0].mlp, np.load(DATA / "checkpoints/gpt-oss-moe.npz")
    assert experts.experts.activation == "gpt-oss"
    with torch.no_grad():
        y = experts(torch.tensor(stored["x"]).reshape(1, -1, stored["x"].shape[-1]))[0]
    np.testing.assert_allclose(
        y.reshape(stored["y"].shape), stored["y"], atol=1e-4 * np.abs(stored["y"]).max()
    )
    model.save_pretrained(tmp_path)
    written, original = (
        nf.open_checkpoint(folder, raw=True) for folder in (tmp_path, DATA / "checkpoints/gpt-oss")
    )
    assert written.keys() == original.keys()
    for name in (name for name in original if name.endswith(("_blocks", "_scales"))):
        np.testing.assert_array_equal(written[name], original[name])


def test_layers_swapped_by_hand_save_and_load(tmp_path):
    model = model_of("LlamaForCausalLM")
    mlp = model.model.layers[0].mlp
    mlp.up_proj = nft.Linear.from_linear(mlp.up_proj, "mxfp6_e2m3", hadamard=True, **EXACT)
    model.save_pretrained(tmp_path)
    assert nf.open_checkpoint(tmp_path)["model.layers.0.mlp.up_proj.weight"].format.name == "mxfp6_e2m3"
    assert_same(nfh.from_pretrained(tmp_path, **EXACT), model)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_device_map_offloads_to_disk(tmp_path, fast_device, is_stored):
    model = model_of("Qwen3MoeForCausalLM")
    model.save_pretrained(tmp_path / "plain")
    nft.quantize_model(model, "nvfp4", **EXACT)
    model.save_pretrained(tmp_path / "packed")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], fast_device
    )
    loaded = nfh.from_pretrained(
        tmp_path / ("packed" if is_stored else "plain"),
        format=None if is_stored else "nvfp4",
        device_map=places | {"model.layers.1": "disk", "lm_head": "disk"},
        offload_folder=tmp_path / "offload",
        **EXACT,
    )
    assert_alike(loaded, model)
    assert loaded.model.layers[1].mlp.experts.down_proj.device.type == "meta"
    with pytest.warns(UserWarning, match="offloaded"):
        loaded.save_pretrained(tmp_path / "saved")
    assert_same(nfh.from_pretrained(tmp_path / "saved", **EXACT), model)


@pytest.mark.parametrize(
    "name", ["Qwen3MoeForCausalLM", "NemotronHForCausalLM", "T5ForConditionalGeneration"]
)
def test_a_model_in_bfloat16_compiles_and_copies(fast_device, name):
    model = model_of(name, torch.bfloat16).to(fast_device)
    nft.quantize_model(model, "mxfp4")
    expected = output_of(model)
    assert torch.equal(output_of(copy.deepcopy(model)), expected)
    model.forward = torch.compile(model.forward, fullgraph=name[0] == "Q", backend="eager")
    assert torch.equal(output_of(model), expected)


def test_the_report():
    model = model_of("Qwen2MoeForCausalLM", tie_word_embeddings=True)
    report = nft.quantize_model(model, "nvfp4", ignore="layers.1")
    assert "model.layers.0.mlp.experts" in report.quantized
    assert (
        report.skipped.items()
        >= {
            "model.embed_tokens": "an embedding",
            "model.layers.0.mlp.gate": "a router",
            "model.layers.0.mlp.shared_expert_gate": "a router",
            "model.layers.1.mlp.experts": "ignored",
            "lm_head": "tied to another weight",
        }.items()
    )
    assert "skipped lm_head: tied to another weight" in str(report)
    assert nft.quantize_model(model, "mxfp8").skipped["model.layers.0.mlp.experts"] == "quantised already"


def test_bad_input_changes_no_layer():
    model = torch.nn.Sequential(torch.nn.Linear(32, 4), torch.nn.Linear(4, 4))
    torch.nn.init.constant_(model[1].weight, torch.nan)
    for arguments, options, message in [
        ((model, "nvfp4"), {}, r"1\.weight holds NaN"),
        ((model, "nvfp4"), {"ignore": ["2"]}, "no module matches the pattern '2'"),
        ((model, "fp5"), {}, "fp5"),
        ((model, "nvfp4"), {"ignore": ["1"], "compute_dtype": "int8"}, "compute_dtype"),
        ((model[0], "nvfp4"), {}, "lone layer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            nft.quantize_model(*arguments, **options)
    assert [type(layer) for layer in model] == [torch.nn.Linear] * 2


def without(ending):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if not key.endswith(ending)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("0.self_attn.q_proj.weight_scale"), "a tensor is missing"),
        (without("model.norm.weight"), "lacks 1 weights, such as model.norm.weight"),
        (without(("w2.weight", "w2.weight_scale", "w2.weight_scale_2")), "down_proj is missing"),
        (without(tuple(f"3.w2.weight{end}" for end in ("", "_scale", "_scale_2"))), "down_proj is missing"),
        (lambda tensors: tensors | {"model.extra.weight": torch.ones(2)}, "no place .* model.extra.weight"),
    ],
)
def test_a_missing_or_unread_weight_is_an_error(tmp_path, change, message):
    produced(tmp_path, "MixtralForCausalLM", "modelopt")
    rewrite(tmp_path / "packed", change)
    with pytest.raises(ValueError, match=message):
        nfh.from_pretrained(tmp_path / "packed")


def test_the_wrong_way_to_load_is_named(tmp_path):
    kind, config = type(produced(tmp_path, "LlamaForCausalLM", "modelopt")), nfh.NumbaFp4Config("nvfp4")
    with pytest.raises(ValueError, match="no quantised layers: give a format"):
        nfh.from_pretrained(tmp_path / "decoded")
    with pytest.raises(ValueError, match=r"quantised already: load it with numbafp4\.transformers"):
        kind.from_pretrained(tmp_path / "packed", quantization_config=config)
    rewrite(tmp_path / "decoded", without("lm_head.weight"))
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        kind.from_pretrained(tmp_path / "decoded", quantization_config=config)


def test_the_command_answers_with_a_real_model():
    status, answer, facts = numbafp4(
        "generate", REAL_MODEL, "What is the capital of France?", "--format", "nvfp4"
    )
    assert status == 0, facts
    assert "Paris" in answer
    assert "tokens a second" in facts
