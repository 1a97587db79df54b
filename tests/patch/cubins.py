"""Cubins for the patcher's tests. Numba builds a kernel once, and ptxas gives it any instructions."""

import functools
import io
import re
from dataclasses import dataclass
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from numbafp4.compat import import_cuda
from numbafp4.device.ptx.assembly import B32, instruction
from numbafp4.device.ptx.memory import load_words, store_words
from numbafp4.device.ptx.warp import thread_index
from numbafp4.runtime import toolchain
from numbafp4.runtime.kernel import Address, Kernel, LaunchConfig

_NAMES = [f"{letter}{i}" for letter in "dab" for i in range(4)]
_SUMS = "{d0, d1, d2, d3}"
_OPERANDS = f"{_SUMS}, {{a0, a1, a2, a3}}, {{b0, b1}}, {_SUMS}"
_SCALES = "b2, {0, 0}, b3, {0, 0}"
_MMA = "mma.sync.aligned"


def qmma(a, b):
    return f"{_MMA}.m16n8k32.row.col.kind::f8f6f4.f32.{a}.{b}.f32 {_OPERANDS};"


def scaled_qmma(a, b):
    kind = "kind::mxf8f6f4.block_scale.scale_vec::1X"
    return f"{_MMA}.m16n8k32.row.col.{kind}.f32.{a}.{b}.f32.ue8m0 {_OPERANDS}, {_SCALES};"


def omma(vector="4X", scales="ue4m3"):
    kind = f"kind::mxf4nvf4.block_scale.scale_vec::{vector}"
    return f"{_MMA}.m16n8k64.row.col.{kind}.f32.e2m1.e2m1.f32.{scales} {_OPERANDS}, {_SCALES};"


def encode(name, result="d0", modifier=""):
    bits, rest = (8, ", h, h, h") if name == "e2m1" else (16, ", h")
    convert = f"cvt.rn.satfinite{modifier}.{name}x2.f32 h, a1, a0;"
    return f"{{ .reg .b{bits} h; {convert} mov.b32 {result}, {{h{rest}}}; }}"


def decode(name):
    return f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, a2; cvt.rn.f16x2.{name}x2 d1, h0; }}"


_INPUTS = " ".join(f"mov.b32 {name}, ${i};" for i, name in enumerate(_NAMES))
_OUTPUTS = " ".join(f"mov.b32 ${i}, d{i};" for i in range(4))


@instruction(
    f"{{ .reg .b32 {', '.join(_NAMES)}; {_INPUTS} INSTRUCTIONS {_OUTPUTS} }}",
    updates=B32 * 4,
    takes=(B32 * 4, B32 * 4),
)
def _placeholder(d, a, b):
    raise NotImplementedError


class Words(NamedTuple):
    words: Address


@dataclass(frozen=True)
class _OneWarp:
    launch_config = LaunchConfig(32)


def _template(spec, params: Words):
    """Its instructions update `d0` to `d3` from `a0` to `b3`, all words that it loads."""
    load, at = load_words("global", 4), params.words + 48 * thread_index()
    store_words("global", 4)(at, _placeholder(load(at), load(at + 16), load(at + 32)))


@functools.cache
def template():
    return Kernel(import_cuda().jit(_template), _OneWarp())


@functools.cache
def _ptx(architecture):
    specific = "sm_120a" if architecture == "sm_120" else architecture
    return toolchain.compile_kernel(template(), specific).replace(specific, architecture)


@functools.cache
def cubin_of(text, architecture="sm_120a", **more):
    """`more` are further kernels, by name."""
    ptx = _ptx(architecture)
    entry = ptx[ptx.index(".visible .entry") :]
    others = [entry.replace(toolchain.ENTRY, name).replace("INSTRUCTIONS", own) for name, own in more.items()]
    return toolchain.assemble("\n".join([ptx.replace("INSTRUCTIONS", text), *others]), architecture)[0]


def code_of(cubin, kernel=toolchain.ENTRY):
    return ELFFile(io.BytesIO(cubin)).get_section_by_name(f".text.{kernel}").data()


def lines_of(sass):
    """nvdisasm's instructions, by offset."""
    return {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4})\*/ +(\S.*);", sass)}
