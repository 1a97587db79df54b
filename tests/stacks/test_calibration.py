"""Calibrated quantising of whole models, in Python and from the command line."""

import copy
import json
import math
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import numbafp4 as nf
from numbafp4.cli import app
from tests.stacks.rounded_models import EXACT, assert_alike, model_of, nfh, nft
from tests.stacks.tiny_models import REAL_MODEL, output_of, torch, transformers
from tests.support import assert_same_quantized

pytestmark = pytest.mark.filterwarnings("ignore:vLLM and SGLang")

TOKENS = torch.arange(3, 23)[None]


def test_each_layer_sees_what_the_quantised_ones_before_it_give():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(32, 48), torch.nn.Dropout(), torch.nn.ReLU(), torch.nn.Linear(48, 8)
    )
    plain, x = copy.deepcopy(model), torch.randn(40, 32)
    nft.quantize_model(model, "nvfp4", method="gptq", calibration=[x], shrinkage=0.05, **EXACT)
    for index, inputs in ((0, x), (3, model[0](x).relu().detach())):
        expected = nf.gptq(
            plain[index].weight.detach().numpy(), (inputs.T @ inputs).numpy(), "nvfp4", shrinkage=0.05
        )
        assert_same_quantized(model[index].weights.quantized, expected)
    assert model[1].training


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
def test_calibration_lowers_the_error(name):
    plain, errors = model_of(name), []
    for options in ({}, {"method": "gptq", "calibration": [TOKENS, {"input_ids": TOKENS[:, :3]}]}):
        report = nft.quantize_model(model := copy.deepcopy(plain), "mxfp4", **options, **EXACT)
        errors.append((output_of(model) - output_of(plain)).norm())
    assert errors[1] < 0.6 * errors[0]
    assert not report.uncalibrated


def test_padding_does_not_count_and_fused_layers_share_a_global_scale():
    models, mask = [model_of("LlamaForCausalLM") for _ in range(2)], (TOKENS < 13).long()
    for model, pad in zip(models, (0, 99), strict=True):
        batch = {"input_ids": TOKENS.where(mask > 0, pad), "attention_mask": mask}
        nft.quantize_model(model, "nvfp4", method="search", calibration=[batch])
    torch.testing.assert_close(*[model.state_dict() for model in models], rtol=0, atol=0)
    attention = models[0].model.layers[0].self_attn
    assert attention.q_proj.weights.global_scale == attention.v_proj.weights.global_scale


def test_layers_that_no_batch_reaches_are_reported():
    model = model_of("LlavaForConditionalGeneration")
    report = nft.quantize_model(model, "mxfp4", method="search", calibration=[TOKENS])
    assert set(report.uncalibrated) == {
        name for name in report.quantized if "vision" in name or "modal" in name
    }


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "awq"}, ValueError, "method must be"),
        ({"method": "gptq"}, ValueError, "needs calibration"),
        ({"calibration": [TOKENS]}, ValueError, "but method is 'nearest'"),
        ({"method": "search", "calibration": ["some text"]}, ValueError, "not text"),
        ({"method": "gptq", "calibration": [TOKENS, TOKENS + 1000]}, IndexError, "out of range"),
        (
            {"method": "gptq", "calibration": [{"inputs_embeds": torch.full((1, 2, 64), math.nan)}]},
            ValueError,
            "NaN",
        ),
    ],
)
def test_bad_input_changes_nothing(options, error, message):
    model = model_of("LlamaForCausalLM")
    before = output_of(model)
    with pytest.raises(error, match=message):
        nft.quantize_model(model, "nvfp4", **options)
    assert output_of(model).equal(before)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_model_in_an_own_format_saves_and_compiles(tmp_path):
    model, format = model_of("LlamaForCausalLM"), nf.BlockFormat("nvfp4", "e1m1", 16, "ue5m3")
    nft.quantize_model(model, format, **EXACT)
    model.save_pretrained(tmp_path)
    assert_alike(nfh.from_pretrained(tmp_path, **EXACT), model)
    x = torch.randn(3, 32)
    for each in (format, "mxfp4_e3m0"):
        cast = torch.compile(
            lambda x, f=each: nf.dequantize(nf.quantize(x, f)), fullgraph=True, backend="eager"
        )
        assert cast(x).equal(nf.fake_quantize(x, each))
    layer = torch.nn.Linear(32, 4, bias=False)
    nft.convert_for_training(layer, nft.Recipe(nft.Operand(format), nft.Operand(format)))
    torch.testing.assert_close(
        layer(x), nf.fake_quantize(x, format) @ nf.fake_quantize(layer.weight, format).T
    )


@pytest.mark.parametrize(
    ("name", "format"),
    [("LlamaForCausalLM", "nvfp4"), ("MixtralForCausalLM", "mxfp4"), ("GptOssForCausalLM", "mxfp4")],
)
def test_transformers_reads_exported_arrays(tmp_path, name, format):
    model, weights = model_of(name), {}
    model.save_pretrained(tmp_path / "plain")
    for key, weight in model.named_parameters():
        if key.endswith(("1.mlp.down_proj.weight", "1.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj")):
            values = weight.data.mT if "GptOss" in name else weight.data
            weights[key] = nf.quantize(3 * values, format, recipe="search")
            values.copy_(weights[key].dequantize())
    nf.export_checkpoint(tmp_path / "plain", tmp_path / "out", weights)
    assert_alike(nfh.from_pretrained(tmp_path / "out", **EXACT), model)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    torch.testing.assert_close(output_of(stock.float()), output_of(model), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("name", "shape", "options", "message"),
    [
        ("lm_head.weight", (128, 64), {}, "cannot be stored quantised: the head"),
        ("nothing.weight", (64, 64), {}, "no such weight"),
        ("model.layers.1.mlp.up_proj.weight", (64, 96), {}, "has shape"),
        ("model.layers.1.mlp.up_proj.weight", (96, 64), {"hadamard": True}, "no rotation"),
    ],
)
def test_arrays_that_cannot_be_exported(tmp_path, name, shape, options, message):
    model_of("LlamaForCausalLM").save_pretrained(tmp_path / "plain")
    weights = {"model.layers.0.mlp.up_proj.weight": nf.quantize(np.ones((96, 64)), "nvfp4")}
    weights[name] = nf.quantize(np.ones(shape), "nvfp4", **options)
    with pytest.raises(ValueError, match=message):
        nf.export_checkpoint(tmp_path / "plain", tmp_path / "out", weights)
    assert not (tmp_path / "out").exists()


def command(*arguments):
    return json.loads(
        CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout
    )


@pytest.mark.parametrize(("name", "format"), [("LlamaForCausalLM", "nvfp4"), ("MixtralForCausalLM", "mxfp4")])
def test_the_commands(tmp_path, name, format):
    plain, text = tmp_path / "plain", tmp_path / "text.txt"
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    model = model_of(name, vocab_size=len(tokenizer))
    model.save_pretrained(plain)
    tokenizer.save_pretrained(plain)
    text.write_text("Four bits are enough, if they are the right four bits. " * 2, "utf-8-sig")
    scores = []
    for options in (["--recipe", "rceil"], ["--method", "gptq", "--calibration", text]):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        assert not command("quantize", plain, tmp_path / "out", "--format", format, *options)["warnings"]
        scores.append(command("evaluate", plain, tmp_path / "out", "--text", text, "--device", "cpu"))
    assert scores[1]["kl_divergence"] < 0.3 * scores[0]["kl_divergence"]

    tokens = tokenizer(text.read_text("utf-8-sig"), return_tensors="pt").input_ids
    p, q = (each(tokens, labels=tokens) for each in (model, nfh.from_pretrained(tmp_path / "out")))
    logits = [output.logits[0, :-1].log_softmax(-1) for output in (q, p)]
    divergence = torch.nn.functional.kl_div(*logits, reduction="batchmean", log_target=True)
    expected = {"original_perplexity": p.loss.exp(), "perplexity": q.loss.exp(), "kl_divergence": divergence}
    assert {key: scores[1][key] for key in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, 1e-3
    )

    text.write_text("Four bits", "utf-16")
    with pytest.raises(ValueError, match="is not UTF-8"):
        command("evaluate", plain, plain, "--text", text)
