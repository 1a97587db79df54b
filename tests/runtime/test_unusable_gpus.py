"""Host arrays still get their product where a GPU exists but cannot do the work."""

from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

import numbafp4 as nf
from numbafp4.cli import app
from numbafp4.runtime import devices
from numbafp4.runtime.queue import GPU, out_of_memory

pytestmark = pytest.mark.toolchain


@pytest.fixture
def machine(monkeypatch):
    """Pretend that the driver reports one GPU, whose memory is full."""
    from numbafp4.runtime import driver, hardware

    def pretend(architecture, driver_version):
        context = mock.Mock(**{"enter.return_value": False, "allocate.side_effect": out_of_memory(0, 1)})
        gpu = GPU(0, "a card", architecture, 80)
        monkeypatch.setattr(hardware, "open_gpu", lambda _: (gpu, context))
        monkeypatch.setattr(devices, "_survey", lambda: (1, ""))
        monkeypatch.setattr(driver, "version", lambda: driver_version)
        monkeypatch.setattr(driver, "current_device", lambda: 0)
        return context

    yield pretend
    devices._queue_type.cache_clear()


def assert_a_large_product_is_right():
    assert (nf.linear(np.ones((64, 1024)), nf.quantize(np.ones((1024, 1024)), "mxfp4")) == 1024).all()


@pytest.mark.parametrize(
    ("architecture", "driver_version", "reason"),
    [("sm_35", "13.0", "cannot compile for sm_35"), ("sm_80", "11.8", "the driver runs CUDA 11.8")],
)
def test_a_gpu_or_a_driver_that_is_too_old(machine, architecture, driver_version, reason):
    context = machine(architecture, driver_version)
    assert_a_large_product_is_right()
    assert not context.allocate.called
    assert reason in " ".join(CliRunner().invoke(app, ["info"]).stdout.split())


def test_a_gpu_that_is_full(machine):
    context = machine("sm_80", "99.0")
    assert_a_large_product_is_right()
    assert context.allocate.called
    with pytest.raises(MemoryError, match="needs another 1 MB"):
        nf.encode(np.ones(4), "e4m3", device="cuda")
