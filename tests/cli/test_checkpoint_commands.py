"""`inspect` and `compare`, as a user runs them."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.cli import app
from tests.support import BFLOAT16, DATA, numbafp4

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
    assert "down_proj mxfp4 8 x 64 x 96 26.1 kB" in " ".join(run("inspect", SAMPLES / "gpt-oss").split())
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
            error = reference.dequantize(reference.quantize(x, format)) - x
            assert row["sqnr"] == pytest.approx(10 * np.log10((x**2).sum() / (error**2).sum()))
    assert (
        json.loads(run("compare", model, "--only", "odd", "--json"))["tensors"][0]["formats"][0]["sqnr"]
        is None
    )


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
