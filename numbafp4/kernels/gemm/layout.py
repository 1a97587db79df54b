"""The layout of prepared weights, which every GPU kernel and tile reads.

A buffer is a header, then *atoms* of 64 channels x 64 of K, and then *fp32 scales* if the format has any.
Atoms are ordered by expert, then along K, then along N. An *n_block* is the 64 channels of an atom, so any
run of n_blocks at one K is a single copy. The fp32 scales are `[E, spans of K, channels]`, and multiply sums.
MXFP4 has none, and keeps the *bases* of `bases.py` there.

An atom is four *warp fragments* of 16 channels: their codes and then their one-byte scales, in the order
of the tensor cores' A operand. Lane `t` has channels `2 * (t // 4)` and the next, and four registers a step:

    register   0        1            2        3
    channel    first    second       first    second
    K          its place, t % 4      the same in the step's second half

**Bytes** are stored `[channel][4 chunks of 16 along K][t // 4][16 bytes]`, and narrower codes get their
signs at the top. These are the *core matrices* that wgmma reads from shared memory, so they can be either of
its operands.

**Nibbles** hold finite, symmetric codes of up to 4 bits. They are stored `[t][half of a step of 16][block of
32]`, a word for each:

    nibble     7      6      5      4      3      2      1      0
    K          odd    odd    odd    odd    even   even   even   even
    channel    second second first  first  second second first  first
    step       second first  second first  second first  second first

The two bytes of each half swap their signs. Then eleven instructions place all eight codes in bfloat16s, and
about as many look them up in a table of FP8 bytes.

**Scales** are `[t // 4][block][channel]`. Those of MX and NVFP4 are *folded*: stored as bits of the bfloat16
that turns a placed code into the weight. A NaN scale then has zero codes, and is decoded as infinity: their
product is NaN. Other scales are stored as they are, and cost a second multiply.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import INFINITY, magnitude_bits
from numbafp4.arithmetic.primitives import Float, Int, ceil_div, float_of, i32, minimum, select
from numbafp4.blocking import Blocking
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.formats import E2M1, E4M3, E8M0, BlockFormat, ElementFormat

ATOM_N, ATOM_K = 64, 64
WARP_N = 16
# A k_tile is four multiplies deep: this much of a row of `x`, and a word of scales for each that takes them.
K_TILE_BYTES, K_TILE_SCALE_BYTES = 128, 16
# Tensor cores can follow a float32 scale that changes this often along K.
FP32_SCALE_SPAN = 128
# From one core matrix to the next along K, and to that of the second channels.
CHUNK_STEP, CHANNEL_STEP = 128, 512
# Its first word is 1 if any scale is large or any code is not finite, so that kernels need not ask of each.
HEADER_BYTES = 128
# The span of an fp32 scale that serves all of K.
WHOLE = 1 << 30

# An E4M3 scale is stored normalised, as five bits of exponent and three of mantissa. They go under these
# bits, which makes it 2**119 times its value: as much as a bfloat16 holds.
E4M3_TOP_BITS = 0x7000
_E4M3_GAIN = 119
# Added to a stored E4M3 scale, this gives the top bits of its value as a float32.
_E4M3_REBIAS = (E4M3_TOP_BITS >> 7) - _E4M3_GAIN << 3
_E4M3_NAN = 0xF8

MAGNITUDES = 0x77777777  # of a word's 4-bit codes


@dataclass(frozen=True)
class Codes:
    """Says what an atom holds, and so how to decode it. With no `scale`, fp32 scales do all the scaling."""

    element: ElementFormat
    scale: ElementFormat | None
    block: int
    is_folded: bool = True

    @property
    def folded(self) -> ElementFormat | None:
        """The format of the scales, if they are folded."""
        return self.scale if self.is_folded else None

    @property
    def bits(self) -> int:
        """The room that a code takes."""
        element = self.element
        return 4 if element.bits <= 4 and element.is_symmetric and not element.has_nan else 8

    @property
    def code_bytes(self) -> int:
        """The size of a warp fragment's codes."""
        return WARP_N * ATOM_K * self.bits // 8

    @property
    def scale_words(self) -> int:
        """The words of scales that each thread reads from a warp fragment."""
        return ATOM_K // self.block // 2 if self.scale else 0

    @property
    def fragment_bytes(self) -> int:
        return self.code_bytes + 32 * self.scale_words

    @property
    def atom_bytes(self) -> int:
        return 4 * self.fragment_bytes

    @property
    def placement(self) -> int:
        """A code placed in a bfloat16 is worth its value times 2**-placement."""
        return 127 - self.element.bias - (self.bits == 4 and self.element.mantissa_bits == 3)

    @property
    def shortfall(self) -> float:
        """Decoded weights still need multiplying by this, which the fp32 scales include."""
        if self.scale and self.folded != E4M3:
            return 1.0
        return 2.0 ** (self.placement - (_E4M3_GAIN if self.scale else min(self.placement, 127)))

    @property
    def has_fp32_scales(self) -> bool:
        """Say whether it may have them."""
        return self.scale != E8M0

    @property
    def has_bases(self) -> bool:
        """Say whether the weights can be decoded to FP8."""
        return (self.element, self.scale, self.block) == (E2M1, E8M0, 32)

    @property
    def may_have_special_values(self) -> bool:
        """Say whether the header's flag can be set."""
        return self.folded == E8M0 or self.element.has_nan

    @functools.cached_property
    def per_shortfall(self) -> np.float32:
        return np.float32(1 / self.shortfall)

    @device
    def store_scale(self, scale: Int) -> Int:
        """Return the byte that stands for a scale's code in an atom.

        An E8M0 scale is stored plus the placement. A *large* one reaches 255 by that, and wraps round.
        """
        if not self.is_folded:
            return i32(scale)
        if self.scale == E8M0:
            return i32(scale + self.placement & 0xFF)
        bits = magnitude_bits(decoder(E4M3)(scale))
        return i32(select(bits > INFINITY, _E4M3_NAN, select(bits == 0, 0, (bits >> 20) - _E4M3_REBIAS)))

    @device
    def load_scale(self, stored: Int) -> Float:
        """Return a stored scale's magnitude over the shortfall, as a float32."""
        if self.folded != E4M3:
            return decoder(self.scale)(self.restore_scale(stored))
        bits = select(stored >= _E4M3_NAN, INFINITY, (stored + _E4M3_REBIAS) << 20)
        return float_of(bits) * self.per_shortfall

    @device
    def restore_scale(self, stored: Int) -> Int:
        """Return a stored scale's own code. A folded one has lost its sign."""
        if not self.is_folded:
            return i32(stored)
        if self.scale == E8M0:
            return i32(stored - self.placement & 0xFF)
        subnormal = (stored & 7 | 8) >> (16 - (stored >> 3) & 31)
        return minimum(select(stored < 16 << 3, subnormal, stored - (15 << 3)), 0x7F)

    @device
    def read_weight(self, words: Any, atom: Int, channel: Int, column: Int) -> Float:
        """Return one weight, before its fp32 scale, of the atom that starts at `words[atom]`."""
        value = decoder(self.element)(self.read_code(words, atom, channel, column))
        if self.scale is None:
            return value * self.per_shortfall
        return value * self.load_scale(self.read_scale(words, atom, channel, column))

    @device
    def read_scale(self, words: Any, atom: Int, channel: Int, column: Int) -> Int:
        """Return a weight's scale as it is stored."""
        fragment, row = atom + channel // WARP_N * (self.fragment_bytes // 4), channel % WARP_N
        byte = column // self.block * 2 + row % 2
        word = i32(words[fragment + self.code_bytes // 4 + row // 2 * self.scale_words + byte // 4])
        return i32(word >> 8 * (byte % 4) & 0xFF)

    @device
    def read_code(self, words: Any, atom: Int, channel: Int, column: Int) -> Int:
        fragment, row = atom + channel // WARP_N * (self.fragment_bytes // 4), channel % WARP_N
        if self.bits == 4:
            lane = row // 2 * 4 + column % 8 // 2
            word = i32(words[fragment + lane * 4 + column % 16 // 8 * 2 + column // 32])
            nibble = column % 2 * 4 + row % 2 * 2 + column % 32 // 16
            return self.restore_code(word >> 4 * nibble & 7 | word >> 4 * (nibble ^ 2) & 8)
        start = row % 2 * CHANNEL_STEP + column // 16 * CHUNK_STEP + row // 2 * 16 + column % 16
        return self.restore_code(i32(words[fragment + start // 4]) >> 8 * (column % 4))

    @device
    def store_code(self, code: Int) -> Int:
        """Move the sign to the top of the code's room. An integer's is extended."""
        element, room = self.element, self.bits
        sign = code & 1 << element.bits - 1
        if element.twos_complement:
            return i32(code - 2 * sign & 0xFF)
        return i32(code - sign | sign << room - element.bits)

    @device
    def restore_code(self, stored: Int) -> Int:
        sign = stored & 1 << self.bits - 1
        return i32(sign >> self.bits - self.element.bits | stored & self.element.top_code)


class Layout(NamedTuple):
    codes: Codes
    experts: int
    n_blocks: int
    k_atoms: int
    span: int  # of K under one fp32 scale: 0 if there are none
    spans: int
    is_level: bool = False  # the channels of an n_block have the same fp32 scales

    @property
    def expert_bytes(self) -> int:
        return self.k_atoms * self.n_blocks * self.codes.atom_bytes

    @property
    def fp32_scales_start(self) -> int:
        return HEADER_BYTES + self.experts * self.expert_bytes

    @property
    def expert_floats(self) -> int:
        """An expert's fp32 scales, or its bases."""
        return (self.spans + self.codes.has_bases) * self.n_blocks * ATOM_N

    @property
    def nbytes(self) -> int:
        return self.fp32_scales_start + 4 * self.experts * self.expert_floats


def _can_fold(format: BlockFormat) -> bool:
    """Folding E4M3 moves its sign and zero to the codes, and leaves a shortfall for the global scale."""
    element = format.element
    is_plain = element.is_symmetric and not element.has_nan and element.exponent_bits <= 5
    return format.scale == E8M0 or (format.scale == E4M3 and format.has_global_scale and is_plain)


def span_of(blocking: Blocking) -> int:
    return WHOLE if blocking.blocks_across <= 1 else blocking.block_columns


@functools.lru_cache(maxsize=1024)
def layout_of(blocking: Blocking) -> Layout:
    format, (experts, n, k), width = blocking.format, blocking.shape, span_of(blocking)
    n_blocks, k_atoms = ceil_div(n, ATOM_N), ceil_div(k, ATOM_K)
    if blocking.has_scales_in_atoms:
        block = 32 if width % 32 == 0 and format.block != 16 else 16
        codes = Codes(format.element, format.scale, block, _can_fold(format))
        spans = int(format.has_global_scale)
        return Layout(codes, experts, n_blocks, k_atoms, WHOLE * spans, spans, is_level=True)
    k_atoms += k_atoms % 2  # FP8 multiplies take them in pairs
    is_level = blocking.rows_per_scale % ATOM_N == 0 or blocking.scale_rows == 1
    spans = max(blocking.blocks_across, 1)
    return Layout(Codes(format.element, None, 0), experts, n_blocks, k_atoms, width, spans, is_level)


@inline
def pack_word(pair0: Int, pair1: Int, pair2: Int, pair3: Int) -> Int:
    """Return the word for four bytes of packed codes: both steps of the first channel, then of the second."""
    pairs, word = (pair0, pair1, pair2, pair3), i32(0)
    for i in unrolled(4):
        word = i32(word | (pairs[i] & 0xF | (pairs[i] & 0xF0) << 12) << 4 * i)
    return i32(word & MAGNITUDES | (word & 0x00880088) << 8 | word >> 8 & 0x00880088)
