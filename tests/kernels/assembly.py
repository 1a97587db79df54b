"""Assembling kernels, and choosing the architectures that a default run covers."""

import pytest

from numbafp4.device.ptx.architectures import ARCHITECTURES
from numbafp4.formats import E2M1
from numbafp4.kernels.quant.generic import packing
from numbafp4.kernels.quant.vectorized import elements
from numbafp4.kernels.quant.vectorized.codec import run_encoder
from numbafp4.runtime import toolchain
from numbafp4.runtime.kernel import Kernel

exhaustive = pytest.mark.exhaustive


def assembled(kernel, architecture):
    """The PTX, the cubin and ptxas's report."""
    ptx = toolchain.compile_kernel(kernel, architecture)
    return ptx, *toolchain.assemble(ptx, architecture)


def small_kernel():
    return Kernel(packing.unpack_codes, packing.Pack(E2M1))


def encode_kernel(dtype, element, rounding, architecture):
    encoder = run_encoder(element, 8, rounding, architecture, meets_nan=True)
    return Kernel(elements.convert_runs, elements.Encode(dtype, encoder))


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
