"""Decoders turn a k_tile of weights in shared memory into the A operands of its four multiplies.

`layout.py` says how the codes lie. Each method takes the address of the warp's fragment in the k_tile's first
atom, the thread's lane among its readers, and the bytes from one atom to the next along K.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import INFINITY, magnitude_bits
from numbafp4.arithmetic.primitives import Int, bits_of, i32, select
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.ptx.mma import BF16, Multiply
from numbafp4.device.ptx.packed import multiply_by_half, multiply_each_half
from numbafp4.device.ptx.warp import from_partner_lane
from numbafp4.device.ptx.words import permute_bytes, select_bits
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.formats import E4M3, ElementFormat
from numbafp4.kernels.gemm.layout import (
    ATOM_K,
    CHANNEL_STEP,
    CHUNK_STEP,
    E4M3_TOP_BITS,
    MAGNITUDES,
    Codes,
)

_BOTH, _EACH_BYTE = 0x00010001, 0x01010101
_LOW_NIBBLES = 0x0F * _EACH_BYTE
_SIGNS, _EXPONENTS = 0x8000 * _BOTH, 0x7F80 * _BOTH
NO_SCALE_WORDS = (np.int32(0),) * 4


@dataclass(frozen=True)
class Decoder:
    codes: Codes
    types: Multiply  # the weights are `a`

    uses_bases: ClassVar[bool] = False
    is_transposed: ClassVar[bool] = False

    @property
    def k_atoms(self) -> int:
        """The atoms in a k_tile."""
        return 4 * self.types.depth // ATOM_K

    @property
    def k_tile_bytes(self) -> int:
        """The size of one n_block's weights."""
        return self.k_atoms * self.codes.atom_bytes

    @property
    def may_end_early(self) -> bool:
        """Say whether the atoms may not fill the last k_tile. Those with no scales are padded."""
        return self.k_atoms > 1 and self.codes.scale is not None

    @property
    def for_special_values(self) -> "Decoder | None":
        """The slower decoder, if any, for weights whose header says that they have special values."""
        return None

    @device
    def operands(self, fragment: Int, lane: Int, atom_step: Int) -> tuple:
        """Return four registers for each of the four multiplies."""
        raise NotImplementedError

    @device
    def scale_words(self, fragment: Int, lane: Int, atom_step: Int) -> tuple:
        """Return a word for each multiply, which is ignored unless the instruction applies scales."""
        if not self.types.scale:
            return NO_SCALE_WORDS
        first = fragment + self.codes.code_bytes + i32((lane & -4) * self.codes.scale_words)
        steps = 4 // self.k_atoms
        return tuple(
            self.scale_word(first + i // steps * atom_step, i % steps, lane & 1) for i in unrolled(4)
        )

    @device
    def scale_word(self, address: Int, step: int, channel: Int) -> Int:
        stored, word = load_words("shared", self.codes.scale_words)(address), i32(0)
        for byte in unrolled(self.types.depth // self.types.block):
            block = (step + byte) * self.types.block // self.codes.block
            scale = i32(stored[block // 2] >> block % 2 * 16 + 8 * channel & 0xFF)
            word = i32(word | self.codes.restore_scale(scale) << 8 * byte)
        return word


@inline
def _word(first: Int, channel: int, chunk: int) -> Int:
    return load_words("shared", 1)(first + channel * CHANNEL_STEP + chunk * CHUNK_STEP)[0]


@dataclass(frozen=True)
class RawBytes(Decoder):
    """Gives 8-bit and 6-bit codes to multiplies that take them as they are."""

    @device
    def operands(self, fragment: Int, lane: Int, atom_step: Int) -> tuple:
        own = fragment + i32(4 * lane)
        words = tuple(_word(own + i // 8 * atom_step, i % 2, i // 2 % 4) for i in unrolled(16))
        if self.codes.element.bits == 8:
            return words
        return tuple(
            i32(words[i] & 0x1F * _EACH_BYTE | words[i] >> 2 & 0x20 * _EACH_BYTE) for i in unrolled(16)
        )


@dataclass(frozen=True)
class RawNibbles(Decoder):
    """Gives 4-bit codes to multiplies that take them two to a byte, or else in the middle of a byte."""

    @device
    def operands(self, fragment: Int, lane: Int, atom_step: Int) -> tuple:
        halves = tuple(self.half_step(fragment, lane, atom_step, i) for i in unrolled(8))
        return tuple(halves[i // 2][i % 2] for i in unrolled(16))

    @device
    def half_step(self, fragment: Int, lane: Int, atom_step: Int, i: int) -> tuple[Int, Int]:
        """Return both channels' registers for the `i`th sixteen bytes of K."""
        if self.types.is_packed:
            runs = _run_of_four(fragment + i // 2 * atom_step + i % 2 * 4, lane)
            return _one_step(runs[0], lane), _one_step(runs[1], lane)
        runs = _run_of_four(fragment + i // 4 * atom_step + i // 2 % 2 * 4, lane)
        return tuple(i32((runs[channel] >> i % 2 * 4 & _LOW_NIBBLES) << 2) for channel in unrolled(2))


@inline
def _run_of_four(block: Int, lane: Int) -> tuple[Int, Int]:
    """Return a word for each channel, whose byte `j` has the block's code `4 * (lane % 4) + j`, and 16 on."""
    at = block + i32(16 * (lane & -4) + 32 * (lane & 1) + 4 * (lane & 2))
    near, far = load_words("shared", 1)(at)[0], load_words("shared", 1)(at + 16)[0]
    even, odd = permute_bytes(near, far, 0x6420), permute_bytes(near, far, 0x7531)
    return select_bits(MAGNITUDES, even, odd), select_bits(MAGNITUDES, odd, even)


@inline
def _one_step(run: Int, lane: Int) -> Int:
    """Trade nibbles for eight codes under one scale. They are out of order, and `scaled_rows` matches it."""
    other = from_partner_lane(run, 2)
    low, high = select(lane & 2, other >> 4, run), select(lane & 2, run, other << 4)
    return i32(low & _LOW_NIBBLES | high & ~_LOW_NIBBLES)


@dataclass(frozen=True)
class ToBf16(Decoder):
    """Places each code's bits in a bfloat16, and scales two at a time with one packed multiply."""

    types: Multiply = BF16
    has_special_values: bool = False

    @property
    def for_special_values(self) -> Decoder | None:
        is_needed = self.codes.may_have_special_values
        return dataclasses.replace(self, has_special_values=True) if is_needed else None

    @property
    def scaler(self) -> Any:
        if self.codes.scale is None:
            return ConstantScaler(self.codes.placement)
        if not self.codes.is_folded:
            return DecodingScaler(self.codes.scale, self.codes.placement)
        if self.codes.scale == E4M3:
            return E4m3Scaler()
        return LargeE8m0Scaler(self.codes.placement) if self.has_special_values else E8m0Scaler()

    def block_of(self, register: int) -> int:
        return register // 4 // max(self.codes.block // 16, 1) if self.codes.scale else 0

    @device
    def operands(self, fragment: Int, lane: Int, atom_step: Int) -> tuple:
        placed, count = self.placed(fragment, lane), self.codes.scale_words
        first_scale = fragment + i32((lane & -4) * count) + self.codes.code_bytes
        scales = load_words("shared", count)(first_scale) if count else NO_SCALE_WORDS
        return tuple(
            self.scaler.apply(placed[i], scales[self.block_of(i) // 2], self.block_of(i) % 2, i % 2)
            for i in unrolled(16)
        )

    @device
    def placed(self, fragment: Int, lane: Int) -> tuple:
        """Return the sixteen registers, each worth its two values times `2**-codes.placement`."""
        raise NotImplementedError


@dataclass(frozen=True)
class NibblesToBf16(ToBf16):
    @device
    def placed(self, fragment: Int, lane: Int) -> tuple:
        words = load_words("shared", 4)(fragment + i32(16 * lane))
        unpacked = tuple(placed_codes(words[i]) for i in unrolled(4))
        pairs = tuple(
            unpacked[2 * half + step // 2][step % 2 * 2 + channel]
            for step in unrolled(4)
            for half in unrolled(2)
            for channel in unrolled(2)
        )
        return tuple(self.as_element(pairs[i]) for i in unrolled(16))

    @device
    def as_element(self, pair: Int) -> Int:
        """Move the exponent's lowest bit to bfloat16's. It is there already in E2M1."""
        if self.codes.element.mantissa_bits == 1:
            return pair
        if self.codes.element.mantissa_bits == 0:
            return i32(pair + (pair & 0x01C0 * _BOTH))
        # One bit lower, even an integer of three bits lies in the subnormals and the first binade.
        return i32(pair - ((pair & 0x01C0 * _BOTH) >> 1))


@inline
def placed_codes(word: Int) -> tuple:
    """Return both channels' registers for both steps.

    A code with its sign at bit 15 and its other bits at 8 to 6 is a bfloat16 worth its value times 2**-126.
    With its magnitudes moved up by two, a byte has its signs that far from them. Shifts go left where
    they can, since those run as multiplies, beside the rest.
    """
    return separated(with_signs(word, word << 2), with_signs(word << 8, i32(word) >> 6))


@inline
def with_signs(signs: Int, magnitudes: Int) -> Int:
    return select_bits(0x8800 * _BOTH, signs, magnitudes)


@inline
def separated(first: Int, second: Int) -> tuple:
    """Each half of these has a code in place, and another four bits lower. Return the lower ones first."""
    shifted = i32(first << 4), i32(second << 4), first, second
    return tuple(i32(shifted[i] & 0x81C0 * _BOTH) for i in unrolled(4))


@dataclass(frozen=True)
class BytesToBf16(ToBf16):
    """A word has four bytes along K, where bfloat16 takes two: so two threads read each."""

    @device
    def placed(self, fragment: Int, lane: Int) -> tuple:
        own = fragment + i32(4 * (lane & -4) + 2 * (lane & 2))
        return tuple(
            self.placed_pair(_word(own + 8 * half, channel, step), lane)
            for step in unrolled(4)
            for half in unrolled(2)
            for channel in unrolled(2)
        )

    @device
    def placed_pair(self, word: Int, lane: Int) -> Int:
        element = self.codes.element
        extended = permute_bytes(word, 0, 0x9180 + 0x2222 * (lane & 1))  # two bytes, each with its sign
        shift = 7 - element.mantissa_bits
        if element.twos_complement:
            carries = extended >> 15 & _BOTH
            return i32(((extended ^ carries * 0xFF) & 0xFF * _BOTH) + carries << shift | extended & _SIGNS)
        magnitudes, headroom = (0x7F << shift) * _BOTH, (0x8000 - (element.max_code + 1 << shift)) * _BOTH
        pair = i32((extended << shift) & (_SIGNS | magnitudes))
        if not (self.has_special_values and element.has_nan):
            return pair
        if self.has_usual_specials:
            # A code above the largest carries into the sign bit, and gets a full exponent.
            return i32(pair | ((((pair & magnitudes) + headroom) & _SIGNS) >> 15) * 0x7F80)
        return permute_bytes(
            self.or_special(extended, pair), self.or_special(extended >> 16, pair >> 16), 0x5410
        )

    @property
    def has_usual_specials(self) -> bool:
        """Say whether they lie in one binade, where a zero mantissa is infinity and any other is NaN."""
        element = self.codes.element
        binade, first = divmod(element.max_code + 1, 1 << element.mantissa_bits)
        is_last = binade == element.top_code >> element.mantissa_bits
        return element.is_symmetric and is_last and element.has_infinity == (first == 0)

    @device
    def or_special(self, byte: Int, placed: Int) -> Int:
        value = decoder(self.codes.element)(self.codes.restore_code(byte))
        return select(magnitude_bits(value) >= INFINITY, bits_of(value) >> 16, placed)


# A scaler's `word` holds both channels' stored scales for two blocks, and `half` says which block is meant.
# `apply_each` scales each value of a pair by its own half of a word that holds only those two.


@inline
def _times(pair: Int, factors: Int, half: int) -> Int:
    return multiply_by_half(1)(pair, factors) if half else multiply_by_half(0)(pair, factors)


@dataclass(frozen=True)
class ConstantScaler:
    placement: int

    @device
    def apply(self, pair: Int, word: Int, half: int, channel: int) -> Int:
        return _times(pair, (127 + min(self.placement, 127) << 7) * _BOTH, 0)


@dataclass(frozen=True)
class DecodingScaler:
    """Takes scales of any format. The codes get their own values first, and then the scales."""

    scale: ElementFormat
    placement: int

    @device
    def apply(self, pair: Int, word: Int, half: int, channel: int) -> Int:
        pair = _times(pair, 127 + min(self.placement, 127) << 7, 0)
        if self.placement > 127:
            pair = _times(pair, self.placement << 7, 0)
        return _times(pair, bits_of(decoder(self.scale)(word >> 16 * half + 8 * channel)), 1)

    @device
    def apply_each(self, pair: Int, word: Int) -> Int:
        return permute_bytes(self.apply(pair, word, 0, 0), self.apply(pair, word, 1, 0), 0x7610)


@dataclass(frozen=True)
class E4m3Scaler:
    @device
    def apply(self, pair: Int, word: Int, half: int, channel: int) -> Int:
        moved = word >> 4 if channel else word << 4
        return _times(pair, i32(moved & 0x0FF0 * _BOTH | E4M3_TOP_BITS * _BOTH), half)

    @device
    def apply_each(self, pair: Int, word: Int) -> Int:
        return multiply_each_half(pair, i32(word << 4 | E4M3_TOP_BITS * _BOTH))


@dataclass(frozen=True)
class E8m0Scaler:
    @device
    def apply(self, pair: Int, word: Int, half: int, channel: int) -> Int:
        return _times(pair, i32((word >> 1 if channel else word << 7) & _EXPONENTS), half)

    @device
    def apply_each(self, pair: Int, word: Int) -> Int:
        return multiply_each_half(pair, i32(word << 7))


@dataclass(frozen=True)
class LargeE8m0Scaler:
    """A large scale with the placement takes two bfloat16, and a third if the placement alone does."""

    placement: int

    @device
    def apply(self, pair: Int, word: Int, half: int, channel: int) -> Int:
        stored, excess = word >> 16 * half + 8 * channel & 0xFF, max(self.placement - 127, 0)
        scale = stored - self.placement & 0xFF
        is_large, rest = (
            scale + self.placement >= 0xFF,
            select(scale == 0xFF, 0xFF, scale + self.placement - 127 - excess),
        )
        pair = _times(pair, i32(select(is_large, 254, stored) << 7), 0)
        pair = _times(pair, i32(select(is_large, rest, 127) << 7), 0)
        return _times(pair, i32(select(is_large, 127 + excess, 127) << 7), 0) if excess else pair

    @device
    def apply_each(self, pair: Int, word: Int) -> Int:
        return permute_bytes(self.apply(pair, word, 0, 0), self.apply(pair, word, 1, 0), 0x7610)
