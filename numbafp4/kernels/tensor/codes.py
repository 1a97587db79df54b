"""From a line's slabs in shared memory to the register operand of multiplies that take codes as they are."""

from collections.abc import Callable
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.specialise import compiled, inline
from numbafp4.kernels.gemm.layout import STEP_BYTES, channel_bytes
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.unroll import collect, fold, map_values

_load_one, _load_four = load_words("shared", 1), load_words("shared", 4)
_EACH_BYTE = 0x01010101


def code_loader(variant: Variant, slab_step: int) -> Callable[[Int, Int], tuple]:
    """`load(quarter, lane)`: four registers for each of four multiplies, and then any words of scales."""
    load_codes = (_nibble_loader if variant.codes.element.bits == 4 else _byte_loader)(variant, slab_step)
    if not variant.types.scale:
        return load_codes
    load_scales = collect(_scale_loader(variant, slab_step), 4)
    return inline(lambda quarter, lane: load_codes(quarter, lane) + load_scales((quarter, lane)))


def _byte_loader(variant: Variant, slab_step: int) -> Callable[[Int, Int], tuple]:
    load_all = collect(inline(lambda i, at: _load_four(at + i // 2 * slab_step + i % 2 * STEP_BYTES)), 4)
    load = inline(lambda quarter, lane: load_all(quarter + i32(16 * lane)))
    if variant.codes.element.bits == 8:
        return load
    lower_signs = map_values(inline(lambda w, _: i32(w & 0x1F * _EACH_BYTE | w >> 2 & 0x20 * _EACH_BYTE)), 16)
    return inline(lambda quarter, lane: lower_signs(load(quarter, lane), 0))


@inline
def _run_of_four(block: Int, lane: Int) -> tuple[Int, Int]:
    """Of each channel's 16 codes there, byte `j` has those at `4 * (lane % 2) + j` and eight further on."""
    at = block + i32(16 * (lane & -4) + 32 * (lane & 1))
    near, far = channel_bytes(_load_one(at)[0]), channel_bytes(_load_one(at + 16)[0])
    return _joined(near[0], far[0]), _joined(near[1], far[1])


@inline
def _joined(near: Int, far: Int) -> Int:
    return i32((near | near >> 8) & 0xFFFF | (far | far >> 8) << 16)


def _nibble_loader(variant: Variant, slab_step: int) -> Callable[[Int, Int], tuple]:
    @inline
    def packed(half_step: Int, context: Any) -> tuple[Int, Int]:
        """A block's codes are out of order, so `scaled_rows` puts those of `x` in the same one."""
        quarter, lane = context
        return _run_of_four(
            quarter + half_step // 2 * slab_step + half_step % 2 * 8 + i32(2 * (lane & 2)), lane
        )

    @inline
    def widened(half_step: Int, context: Any) -> tuple[Int, Int]:
        quarter, lane = context
        first, second = _run_of_four(quarter + half_step // 4 * slab_step + half_step % 4 * 4, lane)
        shift, mask = 2 * (lane & 2), 0x0F * _EACH_BYTE
        return i32((first >> shift & mask) << 2), i32((second >> shift & mask) << 2)

    load_all = collect(packed if variant.types.is_packed else widened, 8)
    return inline(lambda quarter, lane: load_all((quarter, lane)))


def _scale_loader(variant: Variant, slab_step: int) -> Callable[[Int, Any], tuple]:
    codes, restore, block = variant.codes, compiled(variant.codes.restore_scale), variant.types.block
    steps_per_slab, stored_block = 4 // variant.slabs_per_line, codes.block
    load, words, first_scale = load_words("shared", codes.scale_words), codes.scale_words, codes.code_bytes

    @inline
    def add_byte(byte: Int, joined: Int, context: Any) -> Int:
        stored, first_block, channel = context
        index = (first_block + byte) * block // stored_block
        return i32(
            joined | restore(i32(stored[index // 2] >> index % 2 * 16 + 8 * channel & 0xFF)) << 8 * byte
        )

    join = fold(add_byte, variant.types.depth // block)

    @inline
    def load_step(step: Int, context: Any) -> tuple:
        quarter, lane = context
        stored = load(quarter + step // steps_per_slab * slab_step + first_scale + i32((lane & -4) * words))
        return (join(i32(0), (stored, step % steps_per_slab, lane & 1)),)

    return load_step
