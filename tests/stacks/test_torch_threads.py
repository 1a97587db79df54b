"""Products on the CPU that run on PyTorch's own threads."""

import sys

import numba
import numpy as np
import pytest

import numbafp4_reference as reference
from numbafp4.compat import address_of
from numbafp4.cpu.team import run_shares
from numbafp4.runtime import openmp
from tests.support import exact_operand, run_python, small_integers

torch, nft = pytest.importorskip("torch"), pytest.importorskip("numbafp4.torch")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are the threads borrowed")


@pytest.fixture
def team(monkeypatch):
    """Three threads, whatever this machine has."""
    monkeypatch.setattr("numbafp4.cpu.gemm.thread_count", lambda: 3)
    monkeypatch.setattr(openmp, "team", None)
    openmp.borrow(torch._C.__file__, lambda: 3)
    assert openmp.team
    return openmp.team


@pytest.mark.parametrize(
    ("format", "block"), [("mxfp4", None), ("nvfp4", (16, 16)), ("fp8", "row"), ("fp8", (24, 32))]
)
@pytest.mark.parametrize(("rows", "n"), [(1, 1001), (9, 1001), (2, 3100), (40, 7)])
def test_products_are_exact(team, rng, format, block, rows, n):
    q, x, bias = (
        exact_operand(rng, (n, 128), format, block),
        *(small_integers(rng, shape, np.float32) for shape in ((rows, 128), n)),
    )
    y = nft.Linear(q, torch.tensor(bias))(torch.tensor(x))
    np.testing.assert_array_equal(y, reference.linear(x, reference.dequantize(q), bias))


@numba.njit("void(intp, int64[::1])")
def count_or_fail(share, counts):
    if share == 5:
        raise MemoryError
    counts[share] += 1


def test_each_share_runs_once_and_a_failure_is_counted(team):
    counts = np.zeros(8, np.int64)
    run = numba.njit(lambda start, loop, counts: run_shares(start, 3, 7, loop, (counts,)))
    assert run(team.start, address_of(count_or_fail), counts) == 6
    assert counts.tolist() == [1, 1, 1, 1, 1, 0, 1, 0]


FORKING = """
import os, signal, torch, numbafp4.torch as nft
from numbafp4.runtime import openmp
torch.set_num_threads(2)
layer, x = nft.Linear.from_linear(torch.nn.Linear(512, 512), "mxfp4"), torch.ones(1, 512)
expected, child = layer(x), os.fork()
signal.alarm(60)
assert openmp.team and layer(x).equal(expected) and torch.ones(1 << 20).sum() == 1 << 20
os._exit(os.waitpid(child, 0)[1] != 0 if child else 0)
"""


def test_both_sides_of_a_fork_go_on_working():
    assert run_python(FORKING, check=False).returncode == 0
