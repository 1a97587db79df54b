"""Decoding a stretch of one channel's weights into the panel that the product reads."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.packing import code_in_row
from numbafp4.arithmetic.primitives import Float, Int, bits_of, float_of, multiply
from numbafp4.cpu.lanes import HAS_LOOK_UP, LANES, code_loader, lane_numbers, load, look_up, store
from numbafp4.device.specialise import inline
from numbafp4.formats import BlockFormat, ElementFormat

# Blocks of these widths get loops of their own.
UNROLLED_WIDTHS = (16, 32)


def _vector_decoder(element: ElementFormat) -> Callable[[Int, Float], Float]:
    """`decode(codes, scale)`."""
    decode = decoder(element)

    @inline
    def by_magnitude(codes: Int, scale: Float) -> Float:
        """Flipping a code's four bits into the top sets the sign, and undoes the table's own flips."""
        table = float_of(bits_of(multiply(decode(lane_numbers()), scale)) ^ lane_numbers() << 28)
        return float_of(bits_of(look_up(table, codes)) ^ codes << 28)

    if element.bits > 4 or not HAS_LOOK_UP:
        return inline(lambda codes, scale: multiply(decode(codes), scale))
    if LANES == 16:  # one vector holds the value of every code
        return inline(lambda codes, scale: look_up(multiply(decode(lane_numbers()), scale), codes))
    return by_magnitude


@functools.cache
def row_decoder(format: BlockFormat, known_width: int) -> Callable[..., None]:
    """`decode(weights, channel, start, depth, panel, at)`, with zeros after it up to a whole vector.

    `weights` is `(data, scales, width, room)`, where `room` holds a float for each block of a stretch, and
    `scales` has a row for each channel. `known_width` is the block's, or 0.
    """
    bits, decode, decode_vector = (
        format.element.bits,
        decoder(format.element),
        _vector_decoder(format.element),
    )
    decode_scale, load_codes = decoder(format.scale) if format.scale else float_of, code_loader(bits)

    @inline
    def decode_row(weights: Any, channel: int, start: int, depth: int, panel: Any, at: int) -> None:
        data, scales, width, room = weights
        width = known_width or width
        first, row_start = start // width, channel * data.shape[1]
        blocks, done = (start + depth - 1) // width + 1 - first, 0
        for block in range(0, blocks, LANES):
            stored = load(scales, channel * scales.shape[1] + first + block, blocks - block)
            store(room, block, LANES, decode_scale(stored))
        if known_width:
            done = depth // known_width * known_width
            for block in range(depth // known_width):
                scale = room[np.uint64(block)]
                for vector in range(known_width // LANES):
                    column = block * known_width + vector * LANES
                    codes = load_codes(data, row_start + ((start + column) * bits >> 3))
                    store(panel, at + column, LANES, decode_vector(codes, scale))
        elif width % LANES == 0 or blocks == 1:
            done = depth // LANES * LANES
            for block in range(blocks):
                begin = (first + block) * width - start
                for column in range(max(begin, 0), min(begin + width, done), LANES):
                    codes = load_codes(data, row_start + ((start + column) * bits >> 3))
                    store(panel, at + column, LANES, decode_vector(codes, room[block]))
        for column in range(done, depth):
            value = decode(code_in_row(data[channel], 0, start + column, bits))
            panel[at + column] = multiply(value, room[(start + column) // width - first])
        for column in range(depth, (depth + LANES - 1) // LANES * LANES):
            panel[at + column] = 0

    return decode_row
