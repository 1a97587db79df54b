"""The layout of prepared weights, which every GPU kernel and tile reads.

A buffer is a header, then slabs of 64 channels x 64 of K, and then float32 *factors* if the format has any.
Slabs are ordered by expert, then along K, then along N. A *strip* is the 64 channels of a slab, so any run
of strips at one K is a single copy. Factors are `[E, spans of K, channels]`, and multiply sums.

A slab is four *quarters*, each a warp's 16 channels: their codes and then their one-byte scales, in the order
of the tensor cores' A operand. Lane `t` has channels `2 * (t // 4)` and the next, and four registers a step:

    register   0        1            2        3
    channel    first    second       first    second
    K          its place, t % 4      the same in the step's second half

**Bytes** (6-bit codes are widened) are stored as FP8 multiplies take them: `[2 steps of 32][t][4 words]`.

**4-bit codes** are stored `[t][4 steps of 16]`, a word for each. A code whose sign is at bit 15 and whose
other bits are at 8 to 6 is a bfloat16 worth its E2M1 value times 2**-126. Each half of a word is arranged so
that nine shifts and masks put all four registers there (`s` sign, `e` exponent, `m` mantissa; the sign of
register 2 belongs to the other half):

    bit        15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
    register    0  3  3  2  2  2  1  0  0  0  3  3  2  1  1  1
    field       s  e  s  e  e  m  s  e  e  m  e  m  s  e  e  m

**Scales** are `[t // 4][block][channel]`, each stored as bits of the bfloat16 that turns a placed code into
the weight. A NaN scale is stored as infinity over zero codes, whose product is NaN.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import INFINITY, magnitude_bits
from numbafp4.arithmetic.primitives import Float, Int, float_of, i32, minimum, select
from numbafp4.blocking import Blocking
from numbafp4.device.specialise import inline
from numbafp4.formats import E4M3, E8M0, ElementFormat

ATOM_N, ATOM_K = 64, 64
WARP_N = 16
# A k_tile is four multiplies deep: this much of a row of `x`, and a word of scales for each that takes them.
K_TILE_BYTES, K_TILE_SCALE_BYTES = 128, 16
# Tensor cores can follow a float32 scale that changes this often along K.
FP32_SCALE_SPAN = 128
STEP_BYTES = 512  # of a quarter's bytes for 32 of K
# Its first word is 1 if any scale is large or any code is not finite, so that kernels need not ask of each.
HEADER_BYTES = 128
# The span of a factor that serves all of K.
WHOLE = 1 << 30

STORED_NAN = 0xFF
# An E4M3 scale is stored normalised, as five bits of exponent and three of mantissa. They go under these
# bits, which makes it 2**119 times its value: as much as a bfloat16 holds.
E4M3_TOP_BITS = 0x7000
_E4M3_GAIN = 119

_FIELDS, _TOP_EXPONENT = 0x81C081C0, 0x01000100
_decode_e8m0, _decode_e4m3 = decoder(E8M0), decoder(E4M3)


class Codes(NamedTuple):
    """What a slab holds, and so how it is decoded. With no `scale`, factors do all the scaling."""

    element: ElementFormat
    scale: ElementFormat | None
    block: int

    @property
    def code_bytes(self) -> int:
        """Of a quarter."""
        return WARP_N * ATOM_K // (2 if self.element.bits == 4 else 1)

    @property
    def scale_words(self) -> int:
        """Of each thread."""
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
        return 128 if self.element.mantissa_bits + 1 == self.element.bits else 127 - self.element.bias

    @property
    def shortfall(self) -> float:
        """What decoded weights still need multiplying by. The factors include it."""
        gain = (
            self.placement if self.scale == E8M0 else _E4M3_GAIN if self.scale else min(self.placement, 127)
        )
        return 2.0 ** (self.placement - gain)

    @property
    def has_fp32_scales(self) -> bool:
        return self.scale != E8M0

    @property
    def may_have_special_values(self) -> bool:
        """Whether the header's flag can be set."""
        return self.scale == E8M0 or self.element.has_nan


class Layout(NamedTuple):
    codes: Codes
    experts: int
    n_blocks: int
    k_atoms: int
    span: int  # of K under one factor: 0 if there are none
    spans: int
    is_level: bool = False  # the channels of a strip have the same factors

    @property
    def expert_bytes(self) -> int:
        return self.k_atoms * self.n_blocks * self.codes.atom_bytes

    @property
    def fp32_scales_start(self) -> int:
        return HEADER_BYTES + self.experts * self.expert_bytes

    @property
    def nbytes(self) -> int:
        return self.fp32_scales_start + 4 * self.experts * self.spans * self.n_blocks * ATOM_N


def span_of(blocking: Blocking) -> int:
    return WHOLE if blocking.blocks_across <= 1 else blocking.block_columns


@functools.lru_cache(maxsize=1024)
def layout_of(blocking: Blocking) -> Layout:
    """One-byte scales go into the slabs, repeated if need be, unless their blocks cut a step of 16."""
    format, (experts, n, k), width = blocking.format, blocking.shape, span_of(blocking)
    strips, slabs = -(-n // ATOM_N), -(-k // ATOM_K)
    if format.scale and width % 16 == 0:
        codes = Codes(format.element, format.scale, 32 if width % 32 == 0 and format.block == 32 else 16)
        spans = int(format.has_global_scale)
        return Layout(codes, experts, strips, slabs, WHOLE * spans, spans, is_level=True)
    slabs += slabs % 2  # FP8 multiplies take them in pairs
    is_level = blocking.rows_per_scale % ATOM_N == 0 or blocking.scale_rows == 1
    spans = max(blocking.blocks_across, 1)
    return Layout(Codes(format.element, None, 0), experts, strips, slabs, width, spans, is_level)


@functools.cache
def scale_coder(codes: Codes) -> tuple[Callable[[Int], Int], Callable[[Int], Float]]:
    """`store(scale)` and `load(stored)`, which gives its magnitude over the shortfall, as a float32.

    An E8M0 scale is stored plus the placement. A *large* one overflows that, and wraps round to below it.
    """
    placement, to_float32 = codes.placement, (127 - _E4M3_GAIN - 127 + (E4M3_TOP_BITS >> 7)) << 3
    per_shortfall = np.float32(1 / codes.shortfall)

    @inline
    def store_e8m0(scale: Int) -> Int:
        return i32(select(scale == 0xFF, STORED_NAN, (scale + placement) % 255))

    @inline
    def load_e8m0(stored: Int) -> Float:
        return _decode_e8m0(select(stored == STORED_NAN, 0xFF, (stored + 255 - placement) % 255))

    @inline
    def store_e4m3(scale: Int) -> Int:
        bits = magnitude_bits(_decode_e4m3(scale))
        return i32(select(bits > INFINITY, STORED_NAN & ~7, select(bits == 0, 0, (bits >> 20) - to_float32)))

    @inline
    def load_e4m3(stored: Int) -> Float:
        return (
            float_of(select(stored >= STORED_NAN & ~7, INFINITY, (stored + to_float32) << 20)) * per_shortfall
        )

    return (store_e8m0, load_e8m0) if codes.scale == E8M0 else (store_e4m3, load_e4m3)


@functools.cache
def scale_restorer(codes: Codes) -> Callable[[Int], Int]:
    """`restore(stored)`: the scale's own code, without its sign."""
    placement = codes.placement

    @inline
    def restore_e8m0(stored: Int) -> Int:
        return i32(select(stored == STORED_NAN, 0xFF, stored - placement + 255 * (stored < placement)))

    @inline
    def restore_e4m3(stored: Int) -> Int:
        subnormal = (stored & 7 | 8) >> (16 - (stored >> 3) & 31)
        return minimum(select(stored < 16 << 3, subnormal, stored - (15 << 3)), 0x7F)

    return restore_e8m0 if codes.scale == E8M0 else restore_e4m3


@inline
def _spread(pair: Int) -> Int:
    """A byte's two codes, each as register 0 holds it."""
    codes = (pair & 0xF) | (pair & 0xF0) << 12
    return (codes & 0x00080008) << 12 | (codes & 0x00070007) << 6


@inline
def pack_fragment(pair0: Int, pair1: Int, pair2: Int, pair3: Int) -> Int:
    """The word for four bytes of packed 4-bit codes, one to a register."""
    last = _spread(pair3)
    scattered = (last & ~_TOP_EXPONENT) >> 2 | (last & _TOP_EXPONENT) << 6
    return i32(_spread(pair0) | _spread(pair1) >> 6 | _rotated_right(_spread(pair2), 28) | scattered)


@inline
def unpack_fragment(word: Int) -> tuple[Int, Int, Int, Int]:
    """Four registers of two placed codes."""
    last = (word << 2) & (_FIELDS ^ _TOP_EXPONENT) | (word >> 6) & _TOP_EXPONENT
    return i32(word & _FIELDS), i32((word << 6) & _FIELDS), i32(_rotated_right(word, 4) & _FIELDS), i32(last)


@inline
def channel_bytes(word: Int) -> tuple[Int, Int]:
    """For each channel, bytes 0 and 2 hold a code of the step's first half under its match in the second."""
    first = (word >> 6) & 0x00770077 | _rotated_right(word, 12) & 0x00880088
    return i32(first), i32(word & 0x00370037 | (word >> 6) & 0x00880088 | (word >> 8) & 0x00400040)


@inline
def _rotated_right(word: Int, distance: int) -> Int:
    return i32((word & 0xFFFFFFFF) >> distance | word << 32 - distance)


@functools.cache
def weight_reader(codes: Codes) -> Callable[..., Float]:
    """`read(words, slab, channel, column)`: one weight of the slab at that word, before its factor."""
    bits, block, scale_words = codes.element.bits, codes.block, codes.scale_words
    first_scale, quarter_words = codes.code_bytes // 4, codes.fragment_bytes // 4
    decode, load_scale = decoder(codes.element), scale_coder(codes)[1]
    per_shortfall = np.float32(1 / codes.shortfall)

    @inline
    def code_at(words: Int, quarter: int, channel: int, column: int) -> Int:
        if bits == 4:
            word = i32(words[quarter + (channel // 2 * 4 + column % 8 // 2) * 4 + column // 16])
            placed = unpack_fragment(word)[column % 16 // 8 * 2 + channel % 2] >> 16 * (column % 2)
            return i32((placed >> 12) & 8 | (placed >> 6) & 7)
        lane = column // 32 * 32 + channel // 2 * 4 + column % 16 // 4
        byte = i32(words[quarter + lane * 4 + column % 32 // 16 * 2 + channel % 2]) >> 8 * (column % 4)
        return i32((byte & 0x80) >> 8 - bits | byte & 0x7F)

    @inline
    def read(words: Int, slab: int, channel: int, column: int) -> Float:
        quarter, within = slab + channel // WARP_N * quarter_words, channel % WARP_N
        value = decode(code_at(words, quarter, within, column))
        if not scale_words:
            return value * per_shortfall
        byte = column // block * 2 + channel % 2
        stored = i32(words[quarter + first_scale + within // 2 * scale_words + byte // 4]) >> 8 * (byte % 4)
        return value * load_scale(stored & 0xFF)

    return read
