"""Assembling kernels, and choosing the architectures that a default run covers."""

import pytest

from numbafp4.device.ptx.architectures import ARCHITECTURES
from numbafp4.runtime import toolchain

exhaustive = pytest.mark.exhaustive


def assembled(kernel, architecture):
    """The PTX, the cubin and ptxas's report."""
    ptx = toolchain.compile_kernel(kernel, architecture)
    return ptx, *toolchain.assemble(ptx, architecture)


def in_turn(cases):
    """Each case on every architecture. Only one of those runs by default, and the choice goes round."""
    return [
        pytest.param(*case, architecture, marks=() if (i - turn) % len(ARCHITECTURES) == 0 else exhaustive)
        for turn, case in enumerate(cases)
        for i, architecture in enumerate(ARCHITECTURES)
    ]


def usually(*chosen):
    """Every architecture, of which only these run by default."""
    return [pytest.param(name, marks=() if name in chosen else exhaustive) for name in ARCHITECTURES]
