"""From a line's slabs in shared memory to the multiplies' register operand, in packed bfloat16 arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32, select
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.ptx.packed import multiply_by_half
from numbafp4.device.ptx.words import permute_bytes
from numbafp4.device.specialise import inline
from numbafp4.formats import E4M3
from numbafp4.kernels.gemm.layout import E4M3_TOP_BITS, STEP_BYTES, Codes, unpack_fragment
from numbafp4.kernels.tensor.codes import code_loader
from numbafp4.kernels.tensor.lines import seating
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.unroll import collect, map_groups, map_values

_load_four = load_words("shared", 4)
_times_low, _times_high = multiply_by_half(0), multiply_by_half(1)
_BOTH = 0x00010001
_SIGNS, _EXPONENTS = 0x8000 * _BOTH, 0x7F80 * _BOTH


@functools.cache
def line_decoder(variant: Variant, strips: int, careful: bool) -> Callable[[Int, Int], tuple]:
    """`decode(start, thread)`: sixteen registers, of the strip that starts there in a line of `strips`.

    Unless `careful`, it takes one multiply a register, and is right only where the header's flag is clear.
    """
    codes, seat_of, part_bytes = variant.codes, seating(variant), strips * variant.part_bytes
    words, first_scale, fragment_bytes = codes.scale_words, codes.code_bytes, codes.fragment_bytes

    @inline
    def quarter_and_lane(thread: Int) -> tuple[Int, Int]:
        part, reader = seat_of(thread)
        return i32(part * part_bytes + (reader >> 5) * fragment_bytes), i32(reader & 31)

    if not variant.decodes:
        load = code_loader(variant, part_bytes)
        return inline(lambda start, thread: load(start + quarter_and_lane(thread)[0], i32(thread & 31)))

    place = _nibble_placer(codes) if codes.element.bits == 4 else _byte_placer(codes, careful)
    scale = map_groups(_step_scaler(codes, careful), 4, 4)
    load_scales = load_words("shared", words) if words else inline(lambda address: (i32(0),))

    @inline
    def decode(start: Int, thread: Int) -> tuple:
        quarter, lane = quarter_and_lane(thread)
        placed = place(start, quarter, lane)
        return scale(placed, load_scales(start + i32(quarter + (lane & -4) * words) + first_scale))

    return decode


def _nibble_placer(codes: Codes) -> Callable[[Int, Int, Int], tuple]:
    unpack = map_groups(inline(lambda i, word, _: unpack_fragment(word[0])), 1, 4)
    place = inline(lambda start, quarter, lane: unpack(_load_four(start + i32(quarter + 16 * lane)), 0))
    if codes.element.mantissa_bits < 3:
        return place
    # One bit lower, an integer lies in the subnormals and the first binade, which share a step.
    lower = map_values(inline(lambda pair, _: i32(pair - ((pair & 0x01C0 * _BOTH) >> 1))), 16)
    return inline(lambda start, quarter, lane: lower(place(start, quarter, lane), 0))


def _byte_placer(codes: Codes, careful: bool) -> Callable[[Int, Int, Int], tuple]:
    """Bytes lie four to a thread along K, where bfloat16 takes two: so a thread reads two others' words."""
    shift, marks_specials = 7 - codes.element.mantissa_bits, careful and codes.element.has_nan
    magnitudes, headroom = (0x7F << shift) * _BOTH, (0x8000 - (codes.element.max_code + 1 << shift)) * _BOTH

    @inline
    def placed(word: Int, selector: Int) -> Int:
        pair = i32((permute_bytes(word, selector) << shift) & (_SIGNS | magnitudes))
        if marks_specials:  # a code above the largest carries into the sign bit, and gets a full exponent
            return i32(pair | ((((pair & magnitudes) + headroom) & _SIGNS) >> 15) * 0x7F80)
        return pair

    place_all = map_values(placed, 16)

    @inline
    def two_steps(i: Int, near: Int) -> tuple:
        low, high = _load_four(near + i * STEP_BYTES), _load_four(near + i * STEP_BYTES + 32)
        return low[:2] + high[:2] + low[2:] + high[2:]

    load_all = collect(two_steps, 2)

    @inline
    def place(start: Int, quarter: Int, lane: Int) -> tuple:
        words = load_all(start + i32(quarter + 16 * (lane & -4 | (lane & 3) >> 1)))
        return place_all(words, 0x9180 + 0x2222 * (lane & 1))  # extends each of two bytes with its sign

    return place


def _step_scaler(codes: Codes, careful: bool) -> Callable[[Int, tuple, Any], tuple]:
    """`scale(step, fragment, scale_words)`. A word holds both channels' scales for two blocks."""
    steps_per_block, placement = max(codes.block // 16, 1), codes.placement
    has_scales = codes.scale is not None
    is_e4m3, may_be_large = codes.scale == E4M3, careful and has_scales and codes.scale != E4M3
    constant, excess = (127 + min(placement, 127) << 7) * _BOTH, max(placement - 127, 0)

    @inline
    def times(fragment: Any, first: Int, second: Int, half: Int) -> tuple:
        a, b, c, d = fragment
        if half:
            return (
                _times_high(a, first),
                _times_high(b, second),
                _times_high(c, first),
                _times_high(d, second),
            )
        return _times_low(a, first), _times_low(b, second), _times_low(c, first), _times_low(d, second)

    @inline
    def three_factors(stored: Int) -> tuple[Int, Int, Int]:
        """A large scale with the placement takes two bfloat16, and a third if the placement alone does."""
        large = stored < placement
        first, second = select(large, 254, stored), select(large, stored + 128 - excess, 127)
        return i32(first << 7), i32(second << 7), i32(select(large, 127 + excess, 127) << 7)

    @inline
    def scale(step: Int, fragment: Any, words: Any) -> tuple:
        if not has_scales:
            return times(fragment, constant, constant, 0)
        word, half = words[step // steps_per_block // 2], step // steps_per_block % 2
        if may_be_large:
            a, b = three_factors(word >> 16 * half & 0xFF), three_factors(word >> 16 * half + 8 & 0xFF)
            scaled = times(times(fragment, a[0], b[0], 0), a[1], b[1], 0)
            return times(scaled, a[2], b[2], 0) if excess else scaled
        if is_e4m3:
            mask, top = 0x0FF0 * _BOTH, E4M3_TOP_BITS * _BOTH
            return times(fragment, i32((word << 4) & mask | top), i32((word >> 4) & mask | top), half)
        return times(fragment, i32((word << 7) & _EXPONENTS), i32((word >> 1) & _EXPONENTS), half)

    return scale
