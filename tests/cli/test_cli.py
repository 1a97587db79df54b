"""The command line, as a user runs it."""

import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from numbafp4.runtime import devices
from tests.support import BFLOAT16, numbafp4, run_python


@pytest.fixture
def model(tmp_path, rng):
    """Its largest matrix has no twin, and one tensor holds two experts."""
    shapes = {
        "embedding": (900, 64),
        "a\x1b[2J[bold]": (40, 96),
        "b": (2, 40, 96),
        "c": (8, 8),
        "d": (8, 8),
        "e": (9,),
    }
    tensors = {name: rng.standard_normal(shape).astype(BFLOAT16) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_the_demo():
    status, output, _ = numbafp4("demo", "--tokens", 2)
    assert status == 0
    assert "32 experts of 5760 x 2880" in output
    assert ("CPU loops" in output) == (not devices.gpu_count())
    kernel, quantisation = map(float, re.findall(r"(\d\.\de-\d+) from", output))
    assert kernel < 2**-8 < 0.09 < quantisation < 0.13


def test_the_demo_on_a_file(model):
    status, output, _ = numbafp4("demo", model)
    assert status == 0
    assert "3 experts of 40 x 96" in output
    assert r"a\x1b[2J[bold]" in output


def test_the_demo_fails_when_the_product_is_wrong(model):
    code = f"""
import sys, numbafp4 as nf, numbafp4.cli
right = nf.prepare
nf.prepare = lambda q, device: right(q[::-1], device=device)
sys.argv = ["numbafp4", "demo", {str(model)!r}]
numbafp4.cli.main()
"""
    result = run_python(code, check=False)
    assert result.returncode == 1
    assert "disagrees with the reference" in result.stderr


def test_bad_files_get_one_line(tmp_path, model):
    (tmp_path / "cut").write_bytes(model.read_bytes()[:-5])
    save_file({"ids": np.ones((4, 4), np.int32)}, tmp_path / "integers")
    for name, message in {
        "absent": "No such file",
        "cut": "not a readable",
        "integers": "no matrices",
    }.items():
        status, _, error = numbafp4("demo", tmp_path / name)
        assert (status, error.count("\n")) == (1, 1)
        assert message in error


def test_info():
    status, output, _ = numbafp4("info")
    assert status == 0
    assert "toolchain" in output
    assert ("linear, grouped_gemm, moe the" if devices.gpu_count() else "cuda not available: ") in output
