"""Decoding a stretch of one channel's weights into the panel that the product reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import to_bfloat16
from numbafp4.arithmetic.packing import code_in_row
from numbafp4.arithmetic.primitives import Float, bits_of, ceil_div, float_of, multiply, select
from numbafp4.blocking import Blocking
from numbafp4.cpu.lanes import (
    HAS_HALVES,
    HAS_LOOK_UP,
    LANES,
    broadcast,
    byte_decoder,
    code_loader,
    lane_numbers,
    load,
    look_up,
    nibble_decoder,
    store,
)
from numbafp4.device.specialise import device, unrolled
from numbafp4.formats import E4M3, E5M2, BlockFormat

# Blocks of these widths get loops of their own.
_UNROLLED_WIDTHS = (16, 32)


@dataclass(frozen=True)
class RowDecoder:
    format: BlockFormat
    known_width: int  # the block's, or 0 if only the call knows it
    is_whole: bool  # one float32 scale serves a whole row, and the caller applies it

    @property
    def looks_up(self) -> bool:
        """Say whether one vector can hold a table of the codes, or of their magnitudes."""
        element = self.format.element
        return HAS_LOOK_UP and (1 << element.bits <= LANES or (element.bits == 4 and element.is_symmetric))

    @property
    def widens_bytes(self) -> bool:
        return HAS_HALVES and self.format.element in (E4M3, E5M2)

    @property
    def run(self) -> int:
        """The weights that `decode_run` takes at once."""
        has_shuffles = HAS_LOOK_UP and LANES == 8 and self.format.element.bits == 4
        return 32 if has_shuffles and self.known_width else self.known_width or LANES

    @property
    def decode_nibbles(self) -> Any:
        return nibble_decoder(tuple(to_bfloat16(decoder(self.format.element)(np.arange(16))).tolist()))

    @device
    def decode_run(self, data: Any, row_start: int, column: int, scales: tuple) -> tuple:
        """Return its vectors of weights, given the scale of each of its blocks."""
        vectors, share = self.run // LANES, (self.known_width or LANES) // LANES
        if vectors == 4 and HAS_LOOK_UP and self.format.element.bits == 4:
            values = self.decode_nibbles(data, row_start + (column >> 1))
            return tuple(multiply(values[i], scales[i // share]) for i in unrolled(4))
        if self.widens_bytes:  # A whole run fills the 16-bit lanes, where one vector would leave half idle.
            values = byte_decoder(self.format.element, vectors)(data, row_start + column)
            return tuple(multiply(values[i], scales[0]) for i in unrolled(vectors))
        return tuple(self.decode(data, row_start, column + i * LANES, scales[0]) for i in unrolled(vectors))

    @device
    def decode(self, data: Any, row_start: int, column: int, scale: Float) -> Float:
        """Return a vector of weights under one scale."""
        if self.widens_bytes:
            return multiply(byte_decoder(self.format.element, 1)(data, row_start + column)[0], scale)
        bits, decode = self.format.element.bits, decoder(self.format.element)
        codes = code_loader(bits)(data, row_start + (column * bits >> 3))
        if not self.looks_up:
            return multiply(decode(codes), scale)
        values = multiply(decode(lane_numbers()), scale)
        if 1 << bits <= LANES:  # one vector holds the value of every code
            return look_up(values, codes)
        # Flipping a code's four bits into the top sets the sign, and undoes the table's own flips.
        table = float_of(bits_of(values) ^ lane_numbers() << 28)
        return float_of(bits_of(look_up(table, codes)) ^ codes << 28)

    @device
    def line_of(self, channel: int, first: int, rows_per_scale: int) -> int:
        """Return a channel's row of scales, where both are counted from the channel `first`."""
        return channel if self.format.scale else (first + channel) // rows_per_scale - first // rows_per_scale

    @device
    def fill_table(self, table: Any, gain: Float) -> None:
        """Write `gain` times the value of every one-byte scale."""
        if self.format.scale:
            for code in range(0, 256, LANES):
                store(table, code, LANES, multiply(decoder(self.format.scale)(lane_numbers() + code), gain))

    @device
    def scale_at(self, scales: Any, line: int, block: int, gain: Float, table: Any) -> Float:
        if self.is_whole:
            return gain
        stored = scales[np.uint64(line), np.uint64(block)]
        return table[stored] if self.format.scale else multiply(float_of(stored), gain)

    @device
    def decode_row(self, weights: Any, gain: Float, start: int, depth: int, row: Any) -> None:
        """Write `gain` times a stretch of weights to `row`, with zeros after it up to a whole vector.

        `weights` is `(data, its row, scales, their row, width, room)`, where `room` holds a float for each
        block of a stretch.
        """
        element, known_width = self.format.element, self.known_width
        decode_scale = decoder(self.format.scale) if self.format.scale else float_of
        (data, channel, scales, line, width, room), (panel, at) = weights, row
        width = known_width or width
        first, row_start = start // width, channel * data.shape[1]
        blocks, done = (start + depth - 1) // width + 1 - first, 0
        for block in range(0, blocks, LANES):
            stored = load(scales, line * scales.shape[1] + first + block, blocks - block)
            # As E8M0, the zeros past the last block are subnormal, which Intel's cores multiply very slowly.
            found = select(lane_numbers() < blocks - block, decode_scale(stored), np.float32(0))
            factors = broadcast(gain) if self.is_whole else multiply(found, gain)
            store(room, block, LANES, factors)
        if known_width:
            run, per_run = self.run, self.run // known_width
            done = depth // run * run
            for step in range(depth // run):
                own = tuple(room[np.uint64(step * per_run + i)] for i in unrolled(per_run))
                values = self.decode_run(data, row_start, start + step * run, own)
                for i in unrolled(run // LANES):
                    store(panel, at + step * run + i * LANES, LANES, values[i])
        elif width % LANES == 0 or blocks == 1:
            done = depth // LANES * LANES
            for block in range(blocks):
                begin, scale = (first + block) * width - start, room[block]
                for column in range(max(begin, 0), min(begin + width, done), LANES):
                    store(panel, at + column, LANES, self.decode(data, row_start, start + column, scale))
        for column in range(done, depth):
            value = decoder(element)(code_in_row(data[channel], 0, start + column, element.bits))
            panel[at + column] = multiply(value, room[(start + column) // width - first])
        for column in range(depth, ceil_div(depth, LANES) * LANES):
            panel[at + column] = 0


def row_decoder(blocking: Blocking) -> RowDecoder:
    width, is_whole = blocking.block_columns, blocking.format.scale is None and blocking.blocks_across == 1
    return RowDecoder(blocking.format, width if width in _UNROLLED_WIDTHS and not is_whole else 0, is_whole)
