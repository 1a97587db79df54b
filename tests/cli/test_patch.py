"""`numbafp4 patch`, as a user runs it."""

import json

import pytest

from tests.patch.cubins import code_of, cubin_of, encode, qmma
from tests.support import numbafp4

pytestmark = pytest.mark.toolchain


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "my kernel é.cubin"
    path.write_bytes(cubin_of(qmma("e5m2", "e5m2"), second=encode("e4m3")))
    return path


def test_list(file):
    file.write_bytes(file.read_bytes().replace(b"second", b"\x1b[2J\xff!"))
    status, output, _ = numbafp4("patch", "list", file)
    assert status == 0
    assert "QMMA a=e5m2 b=e5m2" in output
    assert "\x1b" not in output
    listed = json.loads(numbafp4("patch", "list", file, "--json")[1])
    assert listed["architecture"] == "sm_120a"
    assert sorted(entry["opcode"] for entry in listed["instructions"]) == ["F2FP", "QMMA"]


def test_apply(file, tmp_path):
    original, out = file.read_bytes(), tmp_path / "out.cubin"
    status, output, _ = numbafp4(
        "patch", "apply", file, "-o", out, "--b", "E5M2:e2m1", "--destination", "e4m3:e5m2"
    )
    expected = cubin_of(qmma("e5m2", "e2m1"), second=encode("e5m2"))
    assert status == 0
    assert "QMMA a=e5m2 b=e5m2 -> QMMA a=e5m2 b=e2m1" in output
    assert all(
        code_of(out.read_bytes(), name) == code_of(expected, name) for name in ("numbafp4_kernel", "second")
    )
    assert file.read_bytes() == original
    assert set(tmp_path.iterdir()) == {file, out}


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("link", ["--a", "e5m2:e3m4"], "is the input"),
        ("old", ["--a", "e4m3:e3m4"], "no instruction matches"),
        ("old", ["--a", "e3m4"], "OLD:NEW"),
        ("old", [], "at least one of"),
        ("missing/out", ["--a", "e5m2:e3m4"], "folder that exists"),
    ],
)
def test_a_failure_changes_no_file(file, tmp_path, output, options, message):
    (tmp_path / "link").symlink_to(file)
    (tmp_path / "old").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, error = numbafp4("patch", "apply", file, "-o", tmp_path / output, *options)
    assert status == 1
    assert message in error
    assert error.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
