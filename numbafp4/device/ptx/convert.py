"""Hardware conversions between float32 and the narrow formats, four values at a time.

A word holds the four codes lowest first, `spacing(element)` bits apart.
"""

import functools
from collections.abc import Callable

import numpy as np

from numbafp4.arithmetic.elements import decoder, encoder
from numbafp4.arithmetic.floats import magnitude_bits
from numbafp4.arithmetic.primitives import Int, bits_of, i32
from numbafp4.device.ptx.architectures import BLACKWELL, DATACENTRE_BLACKWELL, DESKTOP_BLACKWELL, FROM_ADA
from numbafp4.device.ptx.assembly import B32, F32, Spelling, instruction
from numbafp4.formats import E0M3, E2M1, E2M3, E3M2, E3M4, E4M3, E5M2, ElementFormat

_CONVERTS_ON = {E4M3: FROM_ADA, E5M2: FROM_ADA, E3M2: BLACKWELL, E2M3: BLACKWELL, E2M1: BLACKWELL}
# PTX cannot spell these. Nobody has shown that hardware decodes them, so only encoding uses them.
STAND_INS = {E3M4: E5M2, E0M3: E2M1}
_ENCODES_ON = _CONVERTS_ON | dict.fromkeys(STAND_INS, DESKTOP_BLACKWELL)


def can_encode(element: ElementFormat, architecture: str | None) -> bool:
    return architecture in _ENCODES_ON.get(element, ())


def can_decode(element: ElementFormat, architecture: str | None) -> bool:
    return architecture in _CONVERTS_ON.get(element, ())


def has_stochastic_convert(element: ElementFormat, architecture: str | None) -> bool:
    return element in _CONVERTS_ON and architecture in DATACENTRE_BLACKWELL


@functools.cache
def spacing(element: ElementFormat) -> int:
    return 4 if element.bits == 4 else 8


def _word_of(codes: list[Int], element: ElementFormat) -> Int:
    return i32(sum(int(code) << i * spacing(element) for i, code in enumerate(codes)))


@functools.cache
def encode_nearest(element: ElementFormat) -> Callable[[tuple], Int]:
    """Make `encode(values)`, saturating."""
    spelled = STAND_INS.get(element, element)
    # `.relu` marks a convert for the patcher, which clears it.
    spellings = (Spelling("F2FP", "destination", spelled.name, element.name),) * (spelled != element)
    convert = f"cvt.rn.satfinite{'.relu' * len(spellings)}.{spelled.name}x2.f32"
    join = "mov.b32 $0, {p0, p1};" if spacing(element) == 8 else "mov.b16 h, {p0, p1}; cvt.u32.u16 $0, h;"
    registers = f".reg .b{2 * spacing(element)} p<2>; .reg .b16 h;"
    text = f"{{ {registers} {convert} p0, $2, $1; {convert} p1, $4, $3; {join} }}"

    @instruction(text, takes=(F32 * 4,), gives=B32, on=_ENCODES_ON[element], pure=True, spellings=spellings)
    def cvt_rn(values: tuple) -> Int:
        return _word_of(list(encoder(element)(np.array(values, np.float32), 0)), element)

    return cvt_rn


@functools.cache
def encode_stochastic(element: ElementFormat) -> Callable[[tuple, Int], Int]:
    """Make `encode(values, random)`, saturating.

    PTX does not say which bits round which value. The model follows a published probe of sm_100a for
    e2m1 and FP8, and assumes that FP6 is like FP8.
    """
    convert = f"cvt.rs.satfinite.{element.name}x4.f32 {{}}, {{{{$4, $3, $2, $1}}}}, $5;"
    text = convert.format("$0")
    if spacing(element) == 4:
        text = f"{{ .reg .b16 h; {convert.format('h')} cvt.u32.u16 $0, h; }}"

    @instruction(text, takes=(F32 * 4, B32), gives=B32, on=DATACENTRE_BLACKWELL, pure=True)
    def cvt_rs(values: tuple, random: Int) -> Int:
        a, b, c, d = (int(random) & 0xFFFFFFFF).to_bytes(4, "little")
        shared = (c << 8 | a, d << 8 | b) if element.bits == 4 else (b << 8 | a, d << 8 | c)
        draws = [draw for bits in shared for draw in (bits, int(f"{bits:016b}"[::-1], 2))]
        return _word_of([_rounded(element, x, draw) for x, draw in zip(values, draws, strict=True)], element)

    return cvt_rs


def _rounded(element: ElementFormat, x: np.float32, draw: int) -> Int:
    """Round away from zero when the fraction of a step and `draw / 65536` add up to 1."""
    code = encoder(element, "toward_zero")(x, 0)
    if magnitude_bits(x) >= bits_of(element.max):
        return code
    low, high = (abs(float(decoder(element)(neighbour))) for neighbour in (code, code + 1))
    return code + ((abs(float(x)) - low) / (high - low) >= 1 - draw / 65536)


@functools.cache
def decode_exactly(element: ElementFormat) -> Callable[[Int], tuple]:
    """Make `decode(word)`, by way of float16. The top two bits of a 6-bit code's byte must be zero."""
    split = "mov.b32 {p0, p1}, $4;" if spacing(element) == 8 else "mov.b32 {p0, p1, p2, p3}, $4;"
    lines = [f".reg .b{2 * spacing(element)} p<4>; .reg .b32 pair; .reg .b16 h<2>;", split]
    for i in range(2):
        lines.append(f"cvt.rn.f16x2.{element.name}x2 pair, p{i}; mov.b32 {{h0, h1}}, pair;")
        lines.append(f"cvt.f32.f16 ${2 * i}, h0; cvt.f32.f16 ${2 * i + 1}, h1;")

    @instruction(f"{{ {' '.join(lines)} }}", takes=(B32,), gives=F32 * 4, on=_CONVERTS_ON[element], pure=True)
    def cvt_f16(word: Int) -> tuple:
        codes = (int(word) >> spacing(element) * np.arange(4)) & (1 << spacing(element)) - 1
        if codes.max() >> element.bits:
            raise ValueError(f"the padding bits of {element.name} codes must be zero")
        return tuple(decoder(element)(codes))

    return cvt_f16
