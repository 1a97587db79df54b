"""Skipping what this machine cannot run, with the reason."""

import functools
import gc
import os
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from numbafp4 import compat
from numbafp4.runtime import devices, plan_cache

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# JAX would otherwise take most of the GPU's memory for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Compiled functions leave millions of objects, which every full collection would walk.
gc.set_threshold(100_000, 20, 100)

if compat.SIMULATED:
    # The simulator polls its threads, and holds the GIL for a whole interval at every barrier.
    sys.setswitchinterval(1e-5)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run every tile and every input")


@functools.cache
def why_not(marker):
    if marker == "toolchain":
        if not compat.numba_cuda_version():
            return "numba-cuda is not installed"
        return None
    if not devices.gpu_count():
        return f"no GPU: {devices.why_no_gpu()}"
    with devices.open_queue(0) as queue:
        return (
            None
            if marker == "gpu" or queue.gpu.architecture == "sm_90a"
            else f"{queue.gpu.name} is not Hopper"
        )


def pytest_collection_modifyitems(config, items):
    """The simulator is chosen at import, so its tests run in a process of their own, and only they do."""

    def is_wanted(item):
        if item.get_closest_marker("exhaustive") and not config.getoption("--exhaustive"):
            return False
        return bool(item.get_closest_marker("simulator")) == compat.SIMULATED

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    for marker in ("toolchain", "gpu", "hopper"):
        if item.get_closest_marker(marker) and (reason := why_not(marker)):
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def no_earlier_plans():
    """A test that patches the library's insides must not be served another test's plan."""
    plan_cache.current.get().clear()


_CUDA = pytest.param("cuda", marks=pytest.mark.simulator if compat.SIMULATED else pytest.mark.gpu)


@pytest.fixture(params=["cpu", _CUDA], scope="session")
def device(request):
    """Every backend: the CPU, and a GPU or the simulator."""
    return request.param


@pytest.fixture(params=[_CUDA], scope="session")
def cuda(request):
    """A GPU or the simulator."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def fast_device(request):
    """The backends that can take large inputs."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["cpu", _CUDA, pytest.param("mma", marks=pytest.mark.gpu)])
def backend(request):
    """The `device` for a product. A GPU has a second turn, held to the `mma.sync` family."""
    if request.param != "mma":
        yield request.param
        return
    from numbafp4.kernels.gemm import dispatch

    with dispatch.forced(dispatch.Sm80Tile):
        yield "cuda"
