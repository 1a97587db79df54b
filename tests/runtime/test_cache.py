"""The disk cache, for CPU loops and GPU kernels."""

import os

import pytest

from numbafp4.runtime import cache
from tests.support import run_python

PRODUCT = """
import numba.core.event, numpy as np, numbafp4 as nf
with numba.core.event.install_recorder("numba:compile") as compilations:
    y = nf.linear(np.ones(64), nf.quantize(np.ones((1, 64)), "mxfp4"))
print(y[0], bool(compilations.buffer))
"""
BUILD = """
from unittest import mock
from numbafp4.kernels.portable.packing import unpack_kernel
from numbafp4.runtime import toolchain
with mock.patch.object(toolchain, "compile_kernel", wraps=toolchain.compile_kernel) as compile_kernel:
    cubins = {toolchain.build(unpack_kernel(4), target) for target in ("sm_80", "sm_90a", "sm_80")}
print(len(cubins), compile_kernel.call_count)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBAFP4_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_second_process_compiles_no_cpu_loop(folder):
    assert [run_python(PRODUCT).stdout.split() for _ in range(2)] == [["64.0", "True"], ["64.0", "False"]]


@pytest.mark.toolchain
def test_a_second_process_compiles_no_kernel(folder):
    assert [run_python(BUILD).stdout.split() for _ in range(2)] == [["2", "2"], ["2", "0"]]


def test_a_damaged_entry_is_not_used(folder):
    cache.save("key", b"content")
    assert cache.load("key") == b"content"
    (entry,) = (path for path in folder.rglob("*") if path.is_file())
    os.truncate(entry, entry.stat().st_size - 1)
    assert cache.load("key") is None


def test_a_cache_that_cannot_be_written_is_no_error(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("NUMBAFP4_CACHE_DIR", str(folder / "file"))
    cache.save("key", b"content")
    assert cache.load("key") is None


def test_an_edit_to_any_source_file_changes_the_fingerprint(tmp_path):
    for version, text in enumerate(["a = 1", "a = 2", "a = 1"]):
        (tmp_path / str(version) / "inner").mkdir(parents=True)
        (tmp_path / str(version) / "inner" / "helper.py").write_text(text)
    first, edited, restored = (cache.fingerprint(tmp_path / str(version)) for version in range(3))
    assert first == restored != edited
