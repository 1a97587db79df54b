"""`quantize`, as a user runs it."""

import json
import os
import re
import stat

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.cli import app
from tests.support import BFLOAT16, DATA, assert_same, assert_same_quantized, run_python

SAMPLES = DATA / "checkpoints"
FUSED = [
    ["attn.q_proj", "attn.k_proj", "attn.v_proj"],
    ["mlp.experts.0.gate_proj", "mlp.experts.0.up_proj"],
    ["mlp.experts.1.up_proj"],
    ["attn.o_proj"],
]
KEPT = ["embed_tokens", "lm_head", "mlp.gate", "mlp.router", "q_norm"]


def run(*arguments, allow_experts=True):
    arguments += ("--allow-experts",) * (arguments[0] == "quantize" and allow_experts)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def model(tmp_path, rng):
    (folder := tmp_path / "my modèl").mkdir()
    names = [*[name for group in FUSED for name in group], *KEPT]
    tensors = {
        f"{name}.weight": ((i + 1) * rng.standard_normal((5, 64))).astype(BFLOAT16)
        for i, name in enumerate(names)
    }
    tensors |= {"odd.weight": np.ones((2, 40), np.float32), "attn.o_proj.bias": np.ones(5, np.float16)}
    save_file(tensors, folder / "model.safetensors")
    for name, text in {
        "config.json": '{"model_type": "llama"}',
        "tokenizer.json": "{}",
        "pytorch_model.bin": "",
    }.items():
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("format", "recipe"), [("nvfp4", "compressed-tensors"), ("mxfp4", "even"), ("mxfp8", "rceil")]
)
def test_quantize(model, format, recipe):
    report = json.loads(run("quantize", model, out := model.parent / "out", "--format", format, "--json"))
    before, after = nf.open_checkpoint(model), nf.open_checkpoint(out)
    assert before.keys() == after.keys()
    for group in FUSED:
        weights = {name: before[name] for name in (f"{module}.weight" for module in group)}
        amax = (
            max(np.abs(w.astype(np.float32)).max() for w in weights.values()) if format == "nvfp4" else None
        )
        for name, weight in weights.items():
            assert_same_quantized(after[name], reference.quantize(weight, format, recipe=recipe, amax=amax))
    assert set(report["kept"]) == {*[f"{name}.weight" for name in (*KEPT, "odd")], "attn.o_proj.bias"}
    for name in report["kept"]:
        assert_same(after[name], before[name])
    config = json.loads((out / "config.json").read_text())
    assert {*KEPT, "odd"} <= set(config["quantization_config"]["ignore"])
    assert sorted(path.name for path in out.iterdir()) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]


def test_quantize_keeps_named_chat_templates(model):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    run("quantize", model, out := model.parent / "out")
    assert (out / "additional_chat_templates/tool_use.jinja").read_text() == "{{ tools }}"


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def shard(model, names):
    """Splits the weights between two files, and gives the index."""
    tensors, index = list(load_file(model / "model.safetensors").items()), {}
    (model / "model.safetensors").unlink()
    for name, half in zip(names, (dict(tensors[:4]), dict(tensors[4:])), strict=True):
        save_file(half, model / name)
        index |= dict.fromkeys(half, name)
    return json.dumps({"weight_map": index})


def test_every_file_is_carried_over_or_named(model):
    carried = {"1_Pooling/config.json": "{}", "2_Dense/model.safetensors": "dense", "a/b/notes.txt": "hi"}
    named = {
        "mtp.safetensors": "more",
        "vocab.json": "version https://git-lfs.github.com/spec/v1",
        "original/consolidated.pth": "",
        ".gitattributes": "",
    }
    index = shard(model, ["a.safetensors", "b.safetensors"])
    write_files(model, carried | named | {"model.safetensors.index.json": index})
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.json").symlink_to("nowhere")
    (model / "loop").symlink_to(model)
    os.mkfifo(model / "pipe")
    run("quantize", model, model / "earlier")
    report = json.loads(run("quantize", model, out := model.parent / "out", "--json"))
    assert report["left_out"].keys() == {
        *named,
        "tokenizer.json",
        "loop",
        "pipe",
        "pytorch_model.bin",
        "earlier",
    }
    files = {str(path.relative_to(out)): text for path, text in contents(out).items() if text is not False}
    assert files.keys() == {*carried, "config.json", "model.safetensors"}
    assert {name: files[name].decode() for name in carried} == carried
    assert "mtp.safetensors" in run("quantize", model, out, "--overwrite")


@pytest.mark.parametrize(
    ("names", "has_index"),
    [(["a.safetensors", "b.safetensors"], has_index) for has_index in (True, False)]
    + [([f"model-0000{i}-of-00002.safetensors" for i in (1, 2)], False)],
)
def test_one_shard_stands_for_the_whole_model(model, names, has_index):
    whole, index = set(nf.open_checkpoint(model)), shard(model, names)
    write_files(model, {"model.safetensors.index.json": index} if has_index else {})
    run("quantize", model / names[1], out := model.parent / "out")
    assert set(nf.open_checkpoint(out)) == whole


def test_overwriting_keeps_other_files_and_permissions(model):
    run("quantize", model, out := model.parent / "out")
    write_files(model, {"docs/card.md": "new"})
    write_files(out, {"docs/card.md": "old"})
    write_files(out, mine := {"notes.txt": "a", "docs/mine.md": "b", ".git/HEAD": "c"})
    (out / "link").symlink_to("nowhere")
    modes = {".": 0o700, "model.safetensors": 0o600, "notes.txt": 0o640}
    for name, mode in modes.items():
        (out / name).chmod(mode)
    run("quantize", model, out, "--overwrite", "--format", "mxfp8")
    assert nf.open_checkpoint(out)["attn.q_proj.weight"].format.name == "mxfp8"
    assert {name: (out / name).read_text() for name in mine} == mine
    assert (out / "docs/card.md").read_text() == "new"
    assert (out / "link").readlink().name == "nowhere"
    assert {name: stat.S_IMODE((out / name).stat().st_mode) for name in modes} == modes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": '{"port": 8080}', "src/notes.txt": "mine"}, "only a model's folder"),
        ({"config.json": '{"port": 8080}'}, "only a model's folder"),
        ({"model-00001-of-00002.safetensors": ""}, "holds model-00001-of-00002.safetensors"),
        ({"chat_template.jinja": ""}, "holds chat_template.jinja"),
        ({"tokenizer.json/notes.txt": "mine"}, "in the way"),
    ],
)
def test_overwriting_refuses_to_lose_or_mix_in_files(model, tmp_path, files, message):
    write_files(out := tmp_path / "out", {"config.json": '{"model_type": "llama"}'} | files)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=message):
        run("quantize", model, out, "--overwrite")
    assert contents(tmp_path) == before


def test_ignore_and_overwrite(model):
    run("quantize", model, out := model.parent / "out")
    with pytest.raises(FileExistsError, match="--overwrite"):
        run("quantize", model, out)
    report = json.loads(
        run(
            "quantize",
            model,
            out,
            "--overwrite",
            "--ignore",
            "experts.*.up_proj",
            "--ignore",
            "attn",
            "--json",
        )
    )
    assert report["quantized"] == ["mlp.experts.0.gate_proj.weight"]
    assert isinstance(nf.open_checkpoint(out)["attn.q_proj.weight"], np.ndarray)


def test_refusals_change_nothing(model, tmp_path):
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat").touch()
    before, out = sorted(tmp_path.rglob("*")), tmp_path / "out"
    for arguments, message in [
        *[
            ([model, target, "--overwrite"], "holds the input")
            for target in (model, tmp_path, tmp_path / "link")
        ],
        ([model, tmp_path / "photos", "--overwrite"], "only a model's folder"),
        ([model, out, "--format", "fp8"], "one of nvfp4, mxfp4, mxfp8"),
        ([model, out, "--ignore", "dwon_proj"], "no module matches"),
        ([SAMPLES / "gpt-oss", out], "quantised already"),
        ([SAMPLES / "tiny.gguf", out], "is GGUF"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            run("quantize", *arguments)
    with pytest.raises(ValueError, match="misreads a mixture's experts"):
        run("quantize", model, out, allow_experts=False)
    save_file({"up_proj.weight": np.full((2, 32), np.nan)}, model / "model.safetensors")
    with pytest.raises(ValueError, match="holds NaN"):
        run("quantize", model, out)
    (model / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match="Conv1D"):
        run("quantize", model, out)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "mishap",
    [
        "Writer.write = lambda *_: signal.raise_signal(signal.SIGTERM)",
        "signal.signal(2, signal.default_int_handler); Writer.write = lambda *_: signal.raise_signal(2)",
        "signal.signal(1, signal.SIG_DFL); Writer.write = lambda *_: signal.raise_signal(signal.SIGHUP)",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))",
    ],
)
def test_an_interrupted_run_or_a_full_disk_leaves_the_old_result(model, tmp_path, mishap):
    run("quantize", model, out := tmp_path / "out", "--format", "mxfp8")
    before = contents(tmp_path)
    code = f"""
import resource, signal, sys, numbafp4.cli
from numbafp4.checkpoints.writer import Writer
{mishap}
sys.argv = ["numbafp4", "quantize", {str(model)!r}, {str(out)!r}, "--overwrite", "--allow-experts"]
numbafp4.cli.main()
"""
    result = run_python(code, check=False)
    assert result.returncode > 0
    assert "Traceback" not in result.stderr
    assert contents(tmp_path) == before


def quantized(model, tensors, *options, model_type="unheard_of"):
    """The report, and the stored tensors."""
    save_file(tensors, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps({"model_type": model_type}))
    report = json.loads(run("quantize", model, model.parent / "out", "--json", *options))
    return report, nf.open_checkpoint(model.parent / "out", raw=True)


@pytest.mark.parametrize(
    "names",
    [
        "in_proj_qkv in_proj_z",
        "in_proj_b in_proj_a",
        "to_q to_k to_v",
        "fc1 fc3",
        "w1 w3",
        "q_proj k_proj",
        "q_proj k_proj v_proj b_proj f_a_proj g_proj",
        "q_proj k_proj v_proj b_proj forget_gate.f_a_proj",
        "q_a_proj kv_a_proj_with_mqa g_proj",
        "wq_a wkv_a_with_mqa",
        "q_a_proj kv_proj",
        "wq_a wkv",
        "kv_proj gate_proj",
        "wkv wgate",
        "wk weights_proj",
    ],
)
def test_fused_projections_share_a_global_scale(model, names):
    *others, last = names.split()
    largest = {f"a.{name}": 1 for name in others} | {f"a.{last}": 2, "a.o_proj": 4, f"b.{last}": 8}
    _, stored = quantized(model, {f"{name}.weight": np.full((2, 32), x, "f4") for name, x in largest.items()})
    divisors = [stored[f"{name}.weight_global_scale"].item() for name in largest]
    assert divisors == [1344] * len(names.split()) + [672, 336]


@pytest.mark.parametrize(
    ("model_type", "names", "is_transposed"),
    [
        ("llama4_text", ("moe.experts.gate_up_proj", "moe.experts.down_proj"), True),
        ("unheard_of", ("moe.experts.gate_up_proj", "moe.experts.down_proj"), False),
        (
            "granitemoe",
            ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
            False,
        ),
    ],
)
def test_stacked_experts_are_stored_one_by_one(model, rng, model_type, names, is_transposed):
    gate, up, down = (rng.standard_normal(shape, np.float32) for shape in [(3, 32, 64)] * 2 + [(3, 64, 32)])
    stacks = [stack.mT.copy() if is_transposed else stack for stack in (np.concatenate([gate, up], 1), down)]
    quantized(model, dict(zip(names, stacks, strict=True)), model_type=model_type)
    after = nf.open_checkpoint(model.parent / "out")
    assert len(after) == 9
    for e in range(3):
        shared = np.abs([gate[e], up[e]]).max()
        for name, weight, amax in [("gate", gate, shared), ("up", up, shared), ("down", down, None)]:
            expected = reference.quantize(weight[e], "nvfp4", recipe="compressed-tensors", amax=amax)
            assert_same_quantized(after[f"{names[0].split('.')[0]}.experts.{e}.{name}_proj.weight"], expected)


def test_gpt_oss_gets_its_own_layout(model, rng):
    shapes = {
        "experts.gate_up_proj": (3, 64, 192),
        "experts.down_proj": (3, 96, 64),
        "q_proj.weight": (8, 64),
    }
    tensors = {name: rng.standard_normal(shape).astype(BFLOAT16) for name, shape in shapes.items()}
    report, stored = quantized(model, tensors, model_type="gpt_oss")
    assert (report["format"], list(report["kept"])) == ("mxfp4", ["q_proj.weight"])
    assert stored["experts.down_proj_blocks"].shape == (3, 64, 3, 16)
    for name in list(shapes)[:2]:
        expected = reference.quantize(tensors[name].mT, "mxfp4", recipe="even")
        assert_same_quantized(nf.open_checkpoint(model.parent / "out")[name], expected)
    with pytest.raises(ValueError, match="only in mxfp4"):
        run("quantize", model, model.parent / "other", "--format", "nvfp4")


def test_targets_match_the_quantised_modules_and_no_others(model, rng):
    towers = ("", "model.", "vision.model.", "a+b.")
    modules = [f"{t}layers.{i}.experts.{e}.fc" for t in towers for i in (0, 1, 10) for e in (1, 2, 11)]
    widths = {module: rng.choice([32, 40]) for module in modules} | {"model.layers.10.eh_proj": 32}
    report, _ = quantized(
        model, {f"{name}.weight": np.ones((1, width), "f4") for name, width in widths.items()}
    )
    settings = json.loads((model.parent / "out/config.json").read_text())["quantization_config"]
    targets = [target.removeprefix("re:") for target in settings["config_groups"]["group_0"]["targets"]]
    for module, width in widths.items():
        expected = width == 32 and module in modules
        assert any(re.match(target, module) for target in targets) == expected
        assert (module in settings["ignore"]) == (f"{module}.weight" in report["kept"]) == (not expected)


def test_warnings_and_notes_reach_the_terminal(model):
    arguments = ["quantize", model, model.parent / "out", "--format", "mxfp4", "--ignore", "k_proj"]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.stderr.startswith("warning: could not check that transformers loads this model")
    assert "vLLM and SGLang need attn.k_proj quantised too" in " ".join(result.stdout.split())


@pytest.mark.parametrize(("name", "is_copied"), [("mtp.fc.weight", True), ("odd.weight", False)])
def test_weights_beside_the_model_are_copied_unless_they_repeat_it(model, name, is_copied):
    save_file({name: np.ones((2, 32), "f4")}, model / "mtp.safetensors")
    report = json.loads(run("quantize", model, out := model.parent / "out", "--json"))
    assert (out / "mtp.safetensors").exists() == ("mtp.safetensors" not in report["left_out"]) == is_copied
