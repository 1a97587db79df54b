"""`inspect` and `compare`, as a user runs them."""

import importlib.metadata
import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import numbafp4 as nf
from numbafp4.cli import app
from tests.support import BFLOAT16, DATA, numbafp4, rounded

SAMPLES = DATA / "checkpoints"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def model(tmp_path, rng):
    tensors = {
        "lm_head.weight": rng.standard_normal((5, 64)).astype(BFLOAT16),
        "odd.weight": np.ones((2, 40), np.float32),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def test_inspect():
    listed = json.loads(run("inspect", SAMPLES / "tiny.gguf", "--json"))
    assert listed["tensors"][0] == {
        "name": "blk.0.ffn_up.weight",
        "format": "mxfp4",
        "shape": [24, 128],
        "nbytes": 24 * 4 * 17,
    }
    assert "down_proj mxfp4 8 x 64 x 96 1 26.1 kB" in " ".join(run("inspect", SAMPLES / "gpt-oss").split())
    assert "unreadable: a tensor is missing" in run(
        "inspect", SAMPLES / "gpt-oss/model-00001-of-00002.safetensors"
    )


def test_compare(model):
    x = nf.open_checkpoint(model)["lm_head.weight"].astype(np.float64)
    for formats in (["mxfp4", "mxfp8"], ["mxfp4,mxfp8"], ["mxfp4", "--formats", "MXFP8"]):
        (tensor,) = json.loads(run("compare", model, "--formats", *formats, "--only", "head", "--json"))[
            "tensors"
        ]
        for row, format in zip(tensor["formats"], ["mxfp4", "mxfp8"], strict=True):
            error = rounded(x, format) - x
            assert row["sqnr"] == pytest.approx(10 * np.log10((x**2).sum() / (error**2).sum()))
    assert (
        json.loads(run("compare", model, "--only", "odd", "--json"))["tensors"][0]["formats"][0]["sqnr"]
        is None
    )


def words(*arguments):
    return [" ".join(line.split()) for line in run(*arguments).splitlines()]


@pytest.fixture
def layers(tmp_path, rng):
    tensors = {f"layers.{i}.w1": rng.standard_normal((4 if i == 2 else 2, 32), np.float32) for i in range(12)}
    tensors |= {f"layers.{i}.experts.{j}.bias": np.ones(1, np.int8) for i in range(0, 12, 2) for j in (0, 1)}
    save_file(
        tensors | {"layers.0.w10": np.ones(1), "layers.0.w2": np.ones(1)}, tmp_path / "model.safetensors"
    )
    return tmp_path


def test_inspect_folds_layers_that_are_alike(layers):
    assert words("inspect", layers)[1:] == [
        "layers.{0,2,...,10}.experts.{0-1}.bias int8 1 12 12 B",
        "layers.{0-1,3-11}.w1 float32 2 x 32 11 2.8 kB",
        "layers.0.w2 float64 1 1 8 B",
        "layers.0.w10 float64 1 1 8 B",
        "layers.2.w1 float32 4 x 32 1 512 B",
        "",
        "26 tensors, 3.4 kB: 3.3 kB of float32, 16 B of float64, 12 B of int8",
    ]
    assert len(json.loads(run("inspect", layers, "--json"))["tensors"]) == 26


@pytest.mark.parametrize("command", ["inspect", "compare"])
def test_all_gives_every_row_in_the_order_of_numbers(layers, command):
    names = [line.split()[0] for line in words(command, layers, "--all") if line.startswith("layers")]
    assert [name for name in names if name.endswith("w1")] == [f"layers.{i}.w1" for i in range(12)]


def test_compare_folds_to_the_lowest_and_sums_up(layers):
    ratios = {}
    for name, x in nf.open_checkpoint(layers).items():
        if name.endswith("w1"):
            error = rounded(x, "mxfp4") - x
            ratios[name] = 10 * np.log10((x**2).sum() / (error**2).sum())
    lowest, median = min(ratios, key=ratios.get), np.median(list(ratios.values()))
    assert words("compare", layers, "--formats", "mxfp4")[1:] == [
        f"layers.{{0-11}}.w1 12 {ratios[lowest]:.2f}",
        "",
        "12 compared",
        "format lowest in lowest median",
        f"mxfp4 {lowest} {ratios[lowest]:.2f} {median:.2f}",
    ]


@pytest.mark.parametrize(("command", "summary"), [("inspect", "3 unreadable"), ("compare", "3 could not be")])
def test_unreadable_layers_fold_apart_from_the_others(tmp_path, command, summary):
    tensors = {f"layers.{i}.weight_packed": np.ones((2, 16), np.uint8) for i in range(3)}
    save_file(tensors | {"layers.3.weight": np.ones((2, 32))}, tmp_path / "model.safetensors")
    lines = words(command, tmp_path)
    assert [line.split()[0] for line in lines[1:3]] == ["layers.{0-2}.weight", "layers.3.weight"]
    assert "a tensor is missing" in lines[1]
    assert lines[4].endswith(summary)


def test_version():
    assert run("--version") == f"numbafp4 {importlib.metadata.version('numbafp4')}\n"


@pytest.mark.parametrize("command", ["inspect", "compare"])
def test_names_stay_text(tmp_path, command):
    nf.save_checkpoint(tmp_path / "x", {"\x1b[2J[bold]\n": np.ones((2, 2)), "nan": np.full((2, 2), np.nan)})
    assert "\\x1b[2J[bold]\\n" in run(command, tmp_path / "x")


def test_errors_take_one_line(tmp_path):
    status, output, error = numbafp4("inspect", tmp_path)
    assert (status, output, error.count("\n")) == (1, "", 1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gpt-oss", "8 experts of 192 x 64"), ("fp8-blocks", "in fp8"), ("tiny.gguf", "in mxfp4")],
)
def test_the_demo_takes_quantised_checkpoints(name, expected):
    assert expected in " ".join(run("demo", SAMPLES / name, "--tokens", 4, "--device", "cpu").split())
