"""The disk cache, for CPU loops and GPU kernels."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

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
from numbafp4.runtime import toolchain
from tests.kernels.assembly import small_kernel
with mock.patch.object(toolchain, "compile_kernel", wraps=toolchain.compile_kernel) as compile_kernel:
    cubins = {toolchain.build(small_kernel(), target) for target in ("sm_80", "sm_90a", "sm_80")}
print(len(cubins), compile_kernel.call_count)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBAFP4_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.slow
def test_a_second_process_compiles_no_cpu_loop(folder):
    assert [run_python(PRODUCT).stdout.split() for _ in range(2)] == [["64.0", "True"], ["64.0", "False"]]


@pytest.mark.toolchain
def test_a_second_process_compiles_no_kernel(folder):
    assert [run_python(BUILD).stdout.split() for _ in range(2)] == [["2", "2"], ["2", "0"]]


@pytest.mark.slow
def test_two_processes_fill_it_at_once(folder):
    with ThreadPoolExecutor(2) as pool:
        assert [result.stdout.split()[0] for result in pool.map(run_python, [PRODUCT] * 2)] == ["64.0"] * 2
    assert run_python(PRODUCT).stdout.split() == ["64.0", "False"]


@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"], ids=["killed", "full disk"])
def test_a_write_that_stops_half_way_leaves_the_old_entry(folder, action):
    cache.save("key", b"old")
    code = f"""
import resource, signal
from numbafp4.runtime import cache
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cache.save("key", bytes(5000))
"""
    assert (run_python(code, check=False).returncode < 0) == (action == "SIG_DFL")
    assert cache.load("key") == b"old"
    cache.save("key", b"new")
    assert cache.load("key") == b"new"


@pytest.mark.toolchain
def test_another_toolchain_or_source_never_reuses_an_entry(folder, monkeypatch):
    from numbafp4.runtime import toolchain
    from tests.kernels.assembly import small_kernel

    tools, builds = toolchain.find_toolchain(), itertools.count()
    (other := folder / "ptxas").touch()
    monkeypatch.setattr(toolchain, "compile_kernel", lambda *_: "")
    monkeypatch.setattr(toolchain, "finished", lambda *_: b"%d" % next(builds))
    monkeypatch.setattr(toolchain, "find_toolchain", lambda: toolchain.Toolchain(tools.nvvm, other))
    cubins = [toolchain.build(small_kernel(), "sm_80") for _ in range(2)]
    other.write_text("a newer one")
    cubins.append(toolchain.build(small_kernel(), "sm_80"))
    monkeypatch.setattr(cache, "_SOURCE", "edited")
    assert [*cubins, toolchain.build(small_kernel(), "sm_80")] == [b"0", b"0", b"1", b"2"]


def test_a_damaged_entry_is_not_used(folder):
    cache.save("key", b"content")
    assert cache.load("key") == b"content"
    (entry,) = (path for path in folder.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes().replace(b"content", b"contest"))
    assert cache.load("key") is None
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
