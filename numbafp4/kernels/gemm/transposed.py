"""Reading prepared weights the other way round, for `x @ weights`.

The stored channels are then what is summed, and the stored K is the output. So an atom is still one k_tile of
one n_block, and only the loader and the decoder change. A warp takes 16 of the atom's K from each of its four
warp fragments, which are the four multiplies. A register holds two neighbouring channels, with a scale each.
"""

from dataclasses import dataclass
from typing import ClassVar

from numbafp4.arithmetic.floats import FLOAT32
from numbafp4.arithmetic.primitives import Int, ceil_div, i32
from numbafp4.blocking import Blocking
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.ptx.words import permute_bytes, rotate_left, select_bits
from numbafp4.device.specialise import device, unrolled
from numbafp4.kernels.gemm.decoders import BytesToBf16, NibblesToBf16, ToBf16, separated, with_signs
from numbafp4.kernels.gemm.layout import (
    ATOM_N,
    CHANNEL_STEP,
    CHUNK_STEP,
    FP32_SCALE_SPAN,
    WHOLE,
    Layout,
    layout_of,
)
from numbafp4.kernels.quant.convert import copy
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray


@dataclass(frozen=True)
class Transposing(ToBf16):
    """Its methods take the atom's address, the lane and the warp."""

    is_transposed: ClassVar = True

    @device
    def operands(self, atom: Int, lane: Int, warp: Int) -> tuple:
        return tuple(
            register
            for step in unrolled(4)
            for register in self.step(atom + step * self.codes.fragment_bytes, lane, warp)
        )

    @device
    def step(self, fragment: Int, lane: Int, warp: Int) -> tuple:
        """A lane has the channels `2 * (lane % 4)` and the next, and the same eight further on."""
        placed, count = self.placed_step(fragment, lane, warp), self.codes.scale_words
        if not count:
            return tuple(self.scaler.apply(placed[i], 0, 0, 0) for i in unrolled(4))
        block = warp if count > 1 else warp >> 1
        first = fragment + i32(4 * count * (lane & 3) + 2 * (block & 2)) + self.codes.code_bytes
        words = tuple(load_words("shared", 1)(first + 16 * count * half)[0] for half in unrolled(2))
        scales = tuple(permute_bytes(words[half], 0, 0x4140 + 0x0202 * (block & 1)) for half in unrolled(2))
        return tuple(self.scaler.apply_each(placed[i], scales[i // 2]) for i in unrolled(4))

    @device
    def placed_step(self, fragment: Int, lane: Int, warp: Int) -> tuple:
        raise NotImplementedError


@dataclass(frozen=True)
class TransposedNibbles(Transposing, NibblesToBf16):
    @device
    def placed_step(self, fragment: Int, lane: Int, warp: Int) -> tuple:
        own = 64 * (lane & 3) + 4 * (lane & 12) + 8 * (lane >> 4) + 2 * (warp & 2)
        # The warp's step has every other nibble of two words. One word keeps its own in place, and the other
        # fills the gaps, so that the low nibbles are always the nearer channels'.
        is_odd = warp & 1
        kept = load_words("shared", 1)(fragment + i32(own | 256 * is_odd))[0]
        moved = load_words("shared", 1)(fragment + i32(own | 256 * (is_odd ^ 1)))[0]
        word = select_bits(i32(0x0F0F0F0F ^ -is_odd), kept, rotate_left(moved, 4 - 8 * is_odd))
        # A half of the word has both channels at one K. Each channel gets a half to itself, with its sign.
        even, odd = permute_bytes(word, 0, 0x0110), permute_bytes(word, 0, 0x2332)
        placed = separated(with_signs(even, even << 2), with_signs(odd, odd << 2))
        return tuple(self.as_element(placed[i]) for i in unrolled(4))


@dataclass(frozen=True)
class TransposedBytes(Transposing, BytesToBf16):
    @device
    def placed_step(self, fragment: Int, lane: Int, warp: Int) -> tuple:
        own = fragment + i32(CHUNK_STEP * warp + 16 * (lane & 3) + 4 * (lane >> 3))
        words = tuple(
            load_words("shared", 1)(own + i // 2 * 64 + i % 2 * CHANNEL_STEP)[0] for i in unrolled(4)
        )
        order = i32(0x5140 + 0x2222 * (lane >> 2 & 1))
        pairs = tuple(permute_bytes(words[2 * half], words[2 * half + 1], order) for half in unrolled(2))
        return tuple(self.placed_pair(pairs[i // 2], i % 2) for i in unrolled(4))


def transposed_layout(blocking: Blocking) -> Layout | None:
    """Describe the weights as a transposed product sees them, if tensor cores can follow their scales."""
    stored = layout_of(blocking)
    swapped = stored._replace(n_blocks=stored.k_atoms, k_atoms=stored.n_blocks)
    if not stored.span:
        return swapped
    # The channels that share an fp32 scale.
    height = blocking.band_rows if stored.codes.scale else blocking.rows_per_scale
    if stored.span == WHOLE and height >= blocking.rows:
        return swapped
    if stored.span in (FP32_SCALE_SPAN, WHOLE) and (height % FP32_SCALE_SPAN == 0 or height >= blocking.rows):
        return swapped._replace(span=FP32_SCALE_SPAN, spans=ceil_div(blocking.rows, FP32_SCALE_SPAN))
    return None


def transposed_scales(queue: Queue, prepared: DeviceArray, stored: Layout, swapped: Layout) -> DeviceArray:
    """Return the fp32 scales as the `swapped` layout would hold them."""
    floats = prepared.reinterpret((stored.experts * stored.expert_floats,), FLOAT32, stored.fp32_scales_start)
    shape = stored.experts, swapped.spans, stored.spans, swapped.n_blocks * ATOM_N // stored.spans
    steps = stored.expert_floats, FP32_SCALE_SPAN, stored.n_blocks * ATOM_N, 0
    scales = queue.temporary(shape, FLOAT32)
    source = DeviceArray(
        floats.pointer, shape, FLOAT32, floats.device, floats, tuple(4 * step for step in steps)
    )
    copy(queue, source, scales)
    return scales
