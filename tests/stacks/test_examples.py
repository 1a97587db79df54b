"""The examples and the notebooks run, and each checks its own results."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docs import WITH_MODELS

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize(
    ("script", "needs", "success"),
    [
        ("dask_quantize.py", "distributed", "has the bytes of one call"),
        ("expert_parallel.py", "torch", "has the output of one process"),
    ],
)
def test_examples(script, needs, success):
    pytest.importorskip(needs)
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    command = [sys.executable, ROOT / "examples" / script]
    result = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout.count(success)) == (0, 2), result.stderr


@pytest.mark.parametrize(
    "command", [["train_small_gpt.py", "--steps", "20"], ["lora.py", "--steps", "3", "--context", "32"]]
)
def test_examples_lower_their_losses(command, tmp_path):
    pytest.importorskip("peft")
    command = [sys.executable, ROOT / "examples" / command[0], *command[1:]]
    alone = os.environ | {"OMP_NUM_THREADS": "1"}  # spinning threads crawl while other tests hold the cores
    result = subprocess.run(command, cwd=tmp_path, env=alone, capture_output=True, text=True, timeout=600)
    curves = [line.partition("loss")[2].split() for line in result.stdout.splitlines() if "loss" in line]
    assert (result.returncode, bool(curves)) == (0, True), result.stderr
    assert all(float(curve[-1]) < float(curve[0]) for curve in curves)


@pytest.mark.filterwarnings("ignore:vLLM and SGLang")
@pytest.mark.parametrize("page", WITH_MODELS)
def test_the_pages_on_models(page, monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(WITH_MODELS[page]), {"__name__": __name__})


def has_plot(notebook):
    return any(
        "image/png" in output.get("data", ())
        for cell in notebook["cells"]
        for output in cell.get("outputs", ())
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks(path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    assert has_plot(json.loads(path.read_text()))
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": path.parent}}).execute()
    assert has_plot(notebook)
