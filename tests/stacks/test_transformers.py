"""Stock transformers loads what `quantize` writes, or else the command says that it will not."""

import json
import sys

import pytest
from typer.testing import CliRunner

import numbafp4 as nf
from numbafp4.cli import app
from tests.stacks.tiny_models import (
    REAL_MODEL,
    decode_by_hand,
    output_of,
    safetensors,
    tiny_model,
    torch,
    transformers,
)
from tests.support import numbafp4

matching = pytest.importorskip("compressed_tensors.utils.match")

_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
SETTINGS = {
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": {"rope_parameters": _MROPE},
        "vision_config": {"intermediate_size": 3420},
    },
    "Qwen3_5ForCausalLM": _HYBRID,
    "Qwen3_5MoeForCausalLM": _HYBRID,
    "Qwen3NextForCausalLM": _HYBRID,
    "BambaForCausalLM": {"attn_layer_indices": [1]},
    "DeepseekV3ForCausalLM": {"head_dim": 16},
    "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "Gemma4ForCausalLM": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
}
CAUSAL = """Llama Gemma3 BioGpt Llama4 HrmText Apertus Arcee Bamba Bloom CodeGen Cohere Cohere2 DiffLlama
    Exaone4 Falcon FalconMamba Gemma Gemma2 Glm4 GPTBigCode GPTJ GPTNeoX Granite Lfm2 Mamba MiniCPM3 Mistral
    Mpt Nemotron Olmo2 OlmoHybrid OPT Persimmon Phi Phi3 Qwen2 Qwen3 Qwen3_5 RobertaPreLayerNorm Rwkv
    SmolLM3 StableLm Starcoder2 XGLM JetMoe"""
MIXTURES = """Qwen3Moe Phimoe GptOss DeepseekV3 DeepseekV4 Ernie4_5_Moe Glm4Moe Jamba MiniMaxM2 Mixtral
    NemotronH Olmoe Qwen2Moe Qwen3Next Qwen3_5Moe"""
GENERATING = """Llava Qwen2_5_VL T5 Bart Gemma3 Idefics3 InternVL Llama4 LlavaNext Mistral3 MT5 NllbMoe
    PaliGemma Qwen3VL SwitchTransformers Whisper"""
ENCODERS = "Roberta ModernBert Albert Bert DebertaV2 DistilBert Electra MPNet NomicBert"
VISION = "ViT Beit CLIP Segformer Siglip"
# Transformers reads these mixtures' experts only in MXFP4.
MXFP4_ONLY = [f"{name}ForCausalLM" for name in MIXTURES.split()]
# And it cannot load these with any such weights, for the reason given.
UNLOADABLE = {
    "GraniteMoeForCausalLM": "experts",
    "GraniteMoeSharedForCausalLM": "experts",
    "Gemma4ForCausalLM": "experts",
    "Qwen3VLMoeForConditionalGeneration": "experts",
    "Dinov2ForImageClassification": "raises ValueError",
}
LOADABLE = [
    *MXFP4_ONLY,
    *[f"{name}ForCausalLM" for name in CAUSAL.split()],
    *[f"{name}ForConditionalGeneration" for name in GENERATING.split()],
    *[f"{name}ForMaskedLM" for name in ENCODERS.split()],
    *[f"{name}ForImageClassification" for name in VISION.split()],
]
COVERING = [
    *[f"{name}ForCausalLM" for name in (*CAUSAL.split()[:5], *MIXTURES.split()[:3])],
    *[f"{name}ForConditionalGeneration" for name in GENERATING.split()[:3]],
    *["RobertaForMaskedLM", "ModernBertForMaskedLM", "ViTForImageClassification"],
]


class Trial:
    """A tiny model, saved and then quantised."""

    def __init__(self, folder, name, **settings):
        self.folder, self.out = folder, folder / "out"
        self.model = tiny_model(name, **SETTINGS.get(name, {}) | settings)
        self.model.save_pretrained(folder / "in", max_shard_size="100KB")

    def quantize(self, *options):
        arguments = ["quantize", str(self.folder / "in"), str(self.out), "--json", *options]
        self.report = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
        written = nf.open_checkpoint(self.out)
        assert {name for name in written if isinstance(written[name], nf.QuantizedArray)} == {
            *self.report["quantized"]
        }
        return self.report

    def load(self, **options):
        loaded, report = type(self.model).from_pretrained(self.out, output_loading_info=True, **options)
        assert not report["missing_keys"]
        return loaded

    def assert_intact(self, **options):
        expected = type(self.model).from_pretrained(decode_by_hand(self.out, self.folder / "decoded"))
        # FP4 is about a tenth out, and a weight in the wrong place more than its own size.
        for name, original in self.model.state_dict().items():
            error = (expected.state_dict()[name].float() - original.float()).norm()
            assert error <= 0.2 * original.float().norm(), name
        torch.testing.assert_close(output_of(self.load(**options)), output_of(expected), rtol=0, atol=0)


@pytest.mark.parametrize("variant", ["whole", "partial", pytest.param("mxfp8", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in COVERING else pytest.mark.exhaustive) for name in LOADABLE],
)
def test_an_architecture(tmp_path, name, variant):
    trial = Trial(tmp_path, name)
    if variant == "partial":
        last = trial.quantize("--format", "mxfp4")["quantized"][-1]
        assert last not in trial.quantize("--format", "mxfp4", "--ignore", last, "--overwrite")["quantized"]
    elif name not in MXFP4_ONLY:
        trial.quantize("--format", "nvfp4" if variant == "whole" else variant)
    else:
        with pytest.raises(ValueError, match=r"transformers.*experts.*--format mxfp4"):
            trial.quantize("--format", "nvfp4" if variant == "whole" else variant)
        assert any(".experts." in weight for weight in trial.quantize("--format", "mxfp4")["quantized"])
    assert trial.report["warnings"] == []
    trial.assert_intact()


@pytest.mark.parametrize("name", UNLOADABLE)
def test_a_limit_of_transformers_is_named(tmp_path, name):
    trial = Trial(tmp_path, name)
    (warning,) = trial.quantize("--format", "mxfp4")["warnings"]
    assert f"transformers {transformers.__version__} cannot load" in warning
    assert UNLOADABLE[name] in warning
    with pytest.raises((AssertionError, ValueError)):
        trial.load()
    if UNLOADABLE[name] == "experts":
        assert any(".experts.3.up_proj" in weight for weight in trial.report["quantized"])
        assert trial.quantize("--ignore", "experts", "--overwrite")["warnings"] == []
        trial.assert_intact()


@pytest.mark.parametrize(
    ("name", "settings", "ignore"),
    [
        *[("LlavaForConditionalGeneration", {}, ignore) for ignore in ("vision_tower", "down_proj")],
        ("LlavaForConditionalGeneration", {}, "model.language_model.layers.0"),
        *[("Qwen3MoeForCausalLM", {}, ignore) for ignore in ("down_proj", "up_proj", "experts", "experts.1")],
        ("Qwen3MoeForCausalLM", {"moe_intermediate_size": 48, "num_experts": 12}, "o_proj"),
        *[("Llama4ForCausalLM", {}, ignore) for ignore in ("experts", "experts.1", "gate_up_proj")],
        *[("GptOssForCausalLM", {}, ignore) for ignore in ("experts", "down_proj", "layers.0")],
    ],
)
def test_ignoring(tmp_path, name, settings, ignore):
    trial = Trial(tmp_path, name, **settings)
    report = trial.quantize("--format", "mxfp4", "--ignore", ignore)
    assert report["warnings"] == []
    assert "ignored" in report["kept"].values()
    assert not any(f".{ignore}." in f".{weight}" for weight in report["quantized"])
    trial.assert_intact()


@pytest.mark.parametrize("ignore", ["vision_tower", "language_model", "layers.1.mlp"])
def test_the_targets_are_exactly_what_was_quantised(tmp_path, ignore):
    trial = Trial(tmp_path, "LlavaForConditionalGeneration")
    trial.quantize("--ignore", ignore)
    settings = json.loads((trial.out / "config.json").read_text())["quantization_config"]
    targets, tensors = settings["config_groups"]["group_0"]["targets"], nf.open_checkpoint(trial.out)
    for name, tensor in tensors.items():
        if name.endswith(".weight"):
            is_target = any(matching.match_name(name.removesuffix(".weight"), target) for target in targets)
            assert is_target == isinstance(tensor, nf.QuantizedArray), name
    # Left packed, the model is built from the targets, under transformers' own names.
    trial.assert_intact(quantization_config=transformers.CompressedTensorsConfig(dequantize=False))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes(tmp_path, dtype):
    trial = Trial(tmp_path / "a", "LlamaForCausalLM", dtype=dtype)
    assert trial.quantize()["warnings"] == []
    trial.assert_intact()
    # Transformers can load this one only packed.
    trial = Trial(tmp_path / "b", "HrmTextForCausalLM", dtype=dtype)
    assert 'dtype="bfloat16"' in trial.quantize()["warnings"][0]
    with pytest.raises(RuntimeError, match="same dtype"):
        output_of(trial.load())
    assert output_of(trial.load(dtype="bfloat16")).isfinite().all()


def test_the_folder_serves_other_heads_and_generation(tmp_path):
    trial = Trial(tmp_path, "T5ForConditionalGeneration", decoder_start_token_id=0)
    trial.quantize()
    decoded, tokens = decode_by_hand(trial.out, tmp_path / "decoded"), torch.arange(3, 9)[None]
    expected = type(trial.model).from_pretrained(decoded).generate(tokens, max_new_tokens=4)
    assert torch.equal(trial.load().generate(tokens, max_new_tokens=4), expected)
    actual, expected = (transformers.T5EncoderModel.from_pretrained(path) for path in (trial.out, decoded))
    assert torch.equal(actual(tokens)[0], expected(tokens)[0])


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_experts_that_transformers_misreads_come_with_a_warning(tmp_path, format):
    trial = Trial(tmp_path, "Qwen3MoeForCausalLM")
    (warning,) = trial.quantize("--format", format, "--allow-experts")["warnings"]
    assert "transformers 5.27 misreads" in warning
    with pytest.raises((AssertionError, RuntimeError)):
        trial.assert_intact()


@pytest.mark.parametrize(
    ("name", "options", "absent"),
    [
        ("LlavaForConditionalGeneration", ["--ignore", "vision_tower"], "torch"),
        ("Llama4ForCausalLM", [], "torch"),
        ("GptOssForCausalLM", [], "torch"),
        ("Qwen3MoeForCausalLM", ["--format", "mxfp4"], "transformers"),
        ("RobertaForMaskedLM", [], "transformers"),
        ("Gemma3ForCausalLM", [], "accelerate"),
    ],
)
def test_without_a_library_it_says_that_it_could_not_check(tmp_path, monkeypatch, name, options, absent):
    trial = Trial(tmp_path, name)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, absent, None)
        (warning,) = trial.quantize(*options)["warnings"]
    assert warning == f"could not check that transformers loads this model: {absent} is not installed"
    trial.assert_intact()


def test_tensors_that_the_model_lacks_or_has_no_place_for(tmp_path):
    trial = Trial(tmp_path, "LlamaForCausalLM")
    tensors = trial.model.state_dict() | {"model.layers.2.mlp.up_proj.weight": torch.ones(96, 64)}
    del tensors["model.norm.weight"]
    safetensors.save_file(tensors, tmp_path / "in/model.safetensors")
    report = trial.quantize()
    assert report["kept"]["model.layers.2.mlp.up_proj.weight"] == "not in transformers' model"
    assert report["warnings"] == []


def test_conv1d_layers_are_refused(tmp_path):
    with pytest.raises(ValueError, match="Conv1D"):
        Trial(tmp_path, "GPT2LMHeadModel").quantize()


def test_the_check_prints_nothing(tmp_path):
    Trial(tmp_path, "LlamaForCausalLM")
    assert numbafp4("quantize", tmp_path / "in", tmp_path / "out")[::2] == (0, "")


def test_a_real_model_by_its_id(tmp_path):
    assert numbafp4("quantize", REAL_MODEL, tmp_path / "out")[0] == 0
    status, output, _ = numbafp4("demo", tmp_path / "out", "--tokens", 8)
    assert (status, "29.9 MB in nvfp4" in output) == (0, True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokens = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=2)
    assert "Paris" in tokenizer.decode(tokens[0])
