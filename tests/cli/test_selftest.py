import pytest
from typer.testing import CliRunner

import numbafp4 as nf
from numbafp4.cli import app
from tests.support import numbafp4


def selftest(*options):
    result = CliRunner().invoke(app, ["selftest", *options])
    return result.exit_code, " ".join(result.output.split())


@pytest.mark.slow
def test_every_path_passes(fast_device, monkeypatch):
    if fast_device == "cpu":  # the reference takes most of the time
        for name, size in {"ROWS": 48, "CHANNELS": 128, "DEPTH": 256}.items():
            monkeypatch.setattr(f"numbafp4.cli.trials.{name}", size)
    code, report = selftest("--device", fast_device)
    assert code == 0, report
    assert report.endswith("passed, 0 failed")
    assert "linear nvfp4_e0m3 x nvfp4 ok" in report


@pytest.mark.simulator
def test_it_runs_in_the_simulator():
    code, report = selftest("--only", "linear mxfp4 x mxfp4_e0m3")
    assert (code, "simulator" in report) == (0, True), report


@pytest.mark.parametrize(
    ("name", "only", "spoil"),
    [
        ("encode", "encode e2m1", lambda codes: codes ^ 1),
        ("decode", "decode e4m3", abs),
        ("quantize", "quantize nvfp4_e0m3", lambda q: nf.QuantizedArray(q.format, q.data, q.scales, 1.0)),
        ("linear", "linear fp8 x fp8, in", lambda y: 1.01 * y),
        ("moe", "moe swiglu", lambda y: y[::-1]),
    ],
)
def test_wrong_results_are_reported(monkeypatch, name, only, spoil):
    function = getattr(nf, name)
    monkeypatch.setattr(nf, name, lambda *arguments, **options: spoil(function(*arguments, **options)))
    code, report = selftest("--device", "cpu", "--only", only)
    assert (code, "WRONG" in report) == (1, True)
    assert " ok " not in report.split("dequantize")[0]


def test_an_error_is_reported_as_text_and_the_rest_still_run(monkeypatch):
    def fail(*_):
        raise RuntimeError("no \x1b[31m")

    monkeypatch.setattr(nf, "decode", fail)
    code, report = selftest("--device", "cpu", "--only", "code e3m2")
    assert code == 1
    assert "FAILED: RuntimeError: no \\x1b[31m" in report
    assert report.endswith("2 passed, 1 failed")


def test_an_unknown_path():
    assert numbafp4("selftest", "--only", "nothing") == (1, "", "error: no path has 'nothing' in its name\n")
