"""Assembling kernels, and choosing the architectures that a default run covers."""

import re

import pytest

from numbafp4.device.ptx.architectures import ARCHITECTURES
from numbafp4.formats import E2M1
from numbafp4.kernels.quant.generic import packing
from numbafp4.kernels.quant.vectorized import elements
from numbafp4.kernels.quant.vectorized.codec import run_encoder
from numbafp4.runtime import toolchain
from numbafp4.runtime.kernel import Kernel

exhaustive = pytest.mark.exhaustive


def tier(is_usual, turn):
    """`make test` takes a kernel's first usual case, and `make test-slow` the other usual ones."""
    return exhaustive if not is_usual else pytest.mark.slow if turn else ()


def assembled(kernel, architecture):
    """The PTX, the cubin and ptxas's report."""
    ptx = toolchain.compile_kernel(kernel, architecture)
    assert "ld.local" not in ptx, "a loop over registers was left rolled"
    return ptx, *toolchain.assemble(ptx, architecture)


def overwritten_operands(sass):
    """The instructions that, on some path, write a register which a running wgmma has yet to read.

    ptxas does not check this, and the result is wrong only while the tensor cores are busy.
    """
    lines = re.findall(r"^(\.L_\w+):|/\*\w{4,5}\*/\s+(.*?) ?;", sass, re.MULTILINE)
    labels = {label: at for at, (label, _) in enumerate(lines) if label}
    paths, seen, faults = [(0, (frozenset(),))], set(), set()
    while paths:
        at, groups = state = paths.pop()
        if state in seen or at == len(lines):
            continue
        seen.add(state)
        text = lines[at][1]
        if "GMMA" in text:
            first = re.search(r"GMMA\S* R\d+, R(\d+)", text)
            read = groups[-1].union(range(int(first[1]), int(first[1]) + 4) if first else ())
            groups = (*groups[:-1], read, frozenset())[-4:] if "gsb0" in text else (*groups[:-1], read)
        elif wait := re.search(r"DEPBAR.LE gsb0, 0x(\d)", text):
            groups = groups[-1 - int(wait[1]) :]
        elif write := re.match(r"(?:@\S+ )?(\S+) (?:P\w, )?R(\d+)[, ]", text):
            size = (
                4
                if re.search(r"\.128|M88.4", write[1])
                else 2
                if re.search(r"\.64|WIDE|CS2R", write[1])
                else 1
            )
            if "BRX" not in text and any(int(write[2]) + i in group for group in groups for i in range(size)):
                faults.add(text)
        paths += [(labels[label], groups) for label in re.findall(r"\.L_\w+", text)]
        if not re.match(r"BRA `|BRX|EXIT", text):
            paths.append((at + 1, groups))
    return faults


def small_kernel():
    return Kernel(packing.unpack_codes, packing.Pack(E2M1))


def encode_kernel(dtype, element, rounding, architecture):
    encoder = run_encoder(element, 8, rounding, architecture, meets_nan=True)
    return Kernel(elements.convert_runs, elements.Encode(dtype, encoder))


def in_turn(cases):
    """Each case on every architecture. Only one of those runs by default, and the choice goes round."""
    return [
        pytest.param(*case, architecture, marks=tier((i - turn) % len(ARCHITECTURES) == 0, turn))
        for turn, case in enumerate(cases)
        for i, architecture in enumerate(ARCHITECTURES)
    ]


def usually(*chosen):
    """Every architecture, of which only these run by default."""
    return [pytest.param(name, marks=tier(name in chosen, name != chosen[0])) for name in ARCHITECTURES]
