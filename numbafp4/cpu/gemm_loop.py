"""The compiled loop of the CPU's product: some rows of one expert by some channels.

It decodes a panel of weights that fits the cache, and sums micro-tiles of a few rows by four channels in
registers, with vectors along K. Every output is summed in the same order, whatever the other rows are.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
from numba import types

from numbafp4.arithmetic.floats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    from_bfloat16,
    from_float16,
    split_scale,
    to_bfloat16,
    to_float16,
)
from numbafp4.arithmetic.hadamard import Rotation
from numbafp4.arithmetic.primitives import add, ceil_div, float_of, multiply
from numbafp4.blocking import HADAMARD_SIZE
from numbafp4.cpu.borrowing import as_items, borrowed
from numbafp4.cpu.lanes import (
    FLOATS,
    LANES,
    REGISTERS,
    add_lane_sums,
    broadcast,
    load,
    multiply_add,
    prefetch,
    store,
)
from numbafp4.cpu.loops import compiled, with_signature
from numbafp4.cpu.panels import RowDecoder
from numbafp4.cpu.team import run_shares
from numbafp4.device.specialise import device, inline, registers, specialise, unrolled

# The loop takes `x` and its result as bytes, with a number for their dtype, so that one serves them all.
DTYPE_NUMBERS = {FLOAT32: 0, BFLOAT16: 1, FLOAT16: 2, FLOAT64: 3}

_TILE_CHANNELS = 4
TILE_ROWS = (REGISTERS - _TILE_CHANNELS) // _TILE_CHANNELS - (LANES == 16)
# A micro-tile's rows stay in L1 while a panel streams past them from L2.
_PANEL_DEPTH, PANEL_CHANNELS = 1024, 64
# Not a multiple of 4 KiB, which would put every row in the same cache sets.
_PANEL_PITCH = _PANEL_DEPTH + 16
_LINE_BYTES, _LEAD_BYTES = 64, 1024
_ROTATION = Rotation(False)


@dataclasses.dataclass(frozen=True)
class _MicroTile:
    rows: int

    @device
    def add(self, operands: tuple) -> None:
        """Add to the totals. Weights come a vector at a time, so that all just fills the registers."""
        x, row, start, depth, panel, at, totals, channel = operands
        rows = self.rows
        acc, tokens = registers(rows * _TILE_CHANNELS, FLOATS), registers(rows, FLOATS)
        for i in unrolled(rows * _TILE_CHANNELS):
            acc[i] = broadcast(np.float32(0))
        for column in range(0, depth, LANES):
            for i in unrolled(rows):
                tokens[i] = load(x, (row + i) * x.shape[1] + start + column, LANES)
            for j in unrolled(_TILE_CHANNELS):
                weights = load(panel, at + j * _PANEL_PITCH + column, LANES)
                for i in unrolled(rows):
                    acc[j * rows + i] = multiply_add(tokens[i], weights, acc[j * rows + i])
        for i in unrolled(rows):
            sums = tuple(acc[j * rows + i] for j in unrolled(_TILE_CHANNELS))
            add_lane_sums(totals, (row + i) * totals.shape[1] + channel, sums)


_ONE_ROW, _TWO_ROWS, _THREE_ROWS, _WHOLE_TILE = map(_MicroTile, (1, 2, 3, TILE_ROWS))


@compiled
@specialise
def _add_panel(x: Any, start: int, depth: int, panel: Any, totals: Any, first: int, count: int) -> None:
    x, totals = borrowed(x), borrowed(totals)
    rows, row = x.shape[0], 0
    while row < rows:
        height = TILE_ROWS if rows - row >= TILE_ROWS else min(rows - row, 3)
        for i in range(0, count, _TILE_CHANNELS):
            operands = (x, row, start, depth, panel, i * _PANEL_PITCH, totals, first + i)
            if height == TILE_ROWS:
                _WHOLE_TILE.add(operands)
            elif height == 3:
                _THREE_ROWS.add(operands)
            elif height == 2:
                _TWO_ROWS.add(operands)
            else:
                _ONE_ROW.add(operands)
        row += height


@inline
def aligned_floats(count: int) -> Any:
    """Loads that straddle cache lines would halve the speed."""
    memory = np.empty(count + 16, np.float32)
    skip = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[skip : skip + count]


@compiled
@specialise
def _staged(x: Any, k: int, dtype: int, rotates: bool, rounds: bool) -> Any:
    """Return the rows as float32, padded with zeros to whole vectors."""
    rows, pitch = len(x), ceil_div(k, LANES) * LANES
    staged, floats, halves = aligned_floats(rows * pitch), as_items(x, np.float32), as_items(x, np.uint16)
    for row in range(rows):
        for column in range(0, k, LANES):
            if dtype == 0:
                values = load(floats, row * k + column, k - column)
            else:
                bits = load(halves, row * k + column, k - column)
                values = from_bfloat16(bits) if dtype == 1 else from_float16(bits)
            store(staged, row * pitch + column, LANES, values)
    for start in range(0, staged.size if rotates else 0, HADAMARD_SIZE):
        _ROTATION.in_place(staged, start)
    for at in range(0, staged.size if rounds else 0, LANES):
        store(staged, at, LANES, from_bfloat16(to_bfloat16(load(staged, at, LANES))))
    return staged.reshape(rows, pitch)


@compiled
def _finish(totals: Any, rests: Any, bias: Any, out: Any, dtype: int, first: int) -> None:
    """Scale the totals, add any bias, and store them from column `first` of `out`."""
    halves, floats = as_items(out, np.uint16), as_items(out, np.float32)
    doubles, pitch = as_items(out, np.float64), out.shape[1] // (4 if dtype == 0 else 8 if dtype == 3 else 2)
    for row in range(len(totals)):
        for at in range(0, len(rests), LANES):
            count, place = len(rests) - at, row * pitch + first + at
            values = multiply(load(totals, row * totals.shape[1] + at, count), load(rests, at, count))
            if len(bias):
                values = add(values, load(bias, at, count))
            if dtype == 0:
                store(floats, place, count, values)
            elif dtype == 3:
                store(doubles, place, count, values)
            else:
                store(halves, place, count, to_bfloat16(values) if dtype == 1 else to_float16(values))


@dataclasses.dataclass(frozen=True)
class _OneRow:
    """Multiplies each weight as it is decoded, with no panel. Its sums are those of a micro-tile."""

    decoder: RowDecoder

    @device
    def multiply(self, x: Any, weights: tuple, outer: float, totals: Any, rests: Any) -> None:
        data, scales, width, first, rows_per_scale = weights
        shared, k, table = split_scale(outer), x.shape[1], np.empty(256, np.float32)
        self.decoder.fill_table(table, shared[0])
        for top in range(0, len(data), _TILE_CHANNELS):
            channels = tuple(min(top + j, len(data) - 1) for j in unrolled(_TILE_CHANNELS))
            lines = tuple(
                self.decoder.line_of(channels[j], first, rows_per_scale) for j in unrolled(_TILE_CHANNELS)
            )
            gains = tuple(
                split_scale(float_of(scales[lines[j], 0])) if self.decoder.is_whole else shared
                for j in unrolled(_TILE_CHANNELS)
            )
            for start in range(0, k, _PANEL_DEPTH):
                own = (data, channels, scales, lines, width, gains, table)
                self.add(x, own, start, min(start + _PANEL_DEPTH, k), totals, top)
            for j in unrolled(_TILE_CHANNELS):
                rests[channels[j]] = gains[j][1]

    @device
    def add(self, x: Any, weights: tuple, start: int, end: int, totals: Any, top: int) -> None:
        data, channels, scales, lines, any_width, gains, table = weights
        decoder = self.decoder
        width, acc = decoder.known_width or any_width, registers(_TILE_CHANNELS, FLOATS)
        run, blocks = decoder.run, decoder.run // (decoder.known_width or LANES)
        # The processor's own prefetcher loses track of short rows that are read side by side.
        ahead = (top + _TILE_CHANNELS) * data.shape[1] + _LEAD_BYTES
        tile_bits = _TILE_CHANNELS * decoder.format.element.bits
        for j in unrolled(_TILE_CHANNELS):
            acc[j] = broadcast(np.float32(0))
        for step in range(start // (width * blocks), ceil_div(end, width * blocks)):
            begin = step * run if decoder.known_width else max(step * width, start)
            count = run if decoder.known_width else min(step * width + width, end) - begin
            for column in range(begin, begin + count, run):
                for line in unrolled(0, run * tile_bits // 8, _LINE_BYTES):
                    prefetch(data, ahead + (column * tile_bits >> 3) + line)
                for j in unrolled(_TILE_CHANNELS):
                    factors = tuple(
                        decoder.scale_at(scales, lines[j], step * blocks + i, gains[j][0], table)
                        for i in unrolled(blocks)
                    )
                    values = decoder.decode_run(data, channels[j] * data.shape[1], column, factors)
                    for i in unrolled(run // LANES):
                        acc[j] = multiply_add(load(x, column + i * LANES, LANES), values[i], acc[j])
        add_lane_sums(totals, top, tuple(acc[j] for j in unrolled(_TILE_CHANNELS)))


@dataclasses.dataclass(frozen=True)
class _ManyRows:
    """Decodes a panel of weights, and then multiplies every row by it."""

    decoder: RowDecoder

    @device
    def multiply(
        self, x: Any, k: int, weights: tuple, outer: float, totals: Any, rests: Any, memory: Any
    ) -> None:
        """`memory` has a row for each channel of a panel, and one more for the decoder."""
        decoder, (data, scales, width, first, rows_per_scale) = self.decoder, weights
        height, panel, room = len(memory) - 1, as_items(memory, np.float32), borrowed(memory[-1])
        for top in range(0, len(data), height):
            count = min(height, len(data) - top)
            for start in range(0, k, _PANEL_DEPTH):
                depth = min(_PANEL_DEPTH, k - start)
                for i in range(ceil_div(count, _TILE_CHANNELS) * _TILE_CHANNELS):
                    channel = top + min(i, count - 1)
                    line = decoder.line_of(channel, first, rows_per_scale)
                    scale = float_of(scales[line, 0]) if decoder.is_whole else outer
                    power, rests[channel] = split_scale(scale)
                    row = (data, channel, scales, line, width, room)
                    decoder.decode_row(row, power, start, depth, (panel, i * _PANEL_PITCH))
                _add_panel(x, start, depth, panel, totals, top, count)


@device
def _multiply(
    rows: tuple[_OneRow, _ManyRows], share: int, x: Any, weights: tuple, out: Any, outer: float, sizes: tuple
) -> None:
    """Fill a share of the columns of `out` from `origin` on, under the scale `outer`."""
    one_row, many_rows = rows
    decoder, (all_data, all_scales, all_biases) = one_row.decoder, weights
    origin, share_size, x_dtype, out_dtype, k, width, rows_per_scale, rotates, rounds = sizes
    skip = share * share_size
    first, data, bias = (
        origin + skip,
        all_data[skip : skip + share_size],
        all_biases[skip : skip + share_size],
    )
    scale_bytes = all_scales[decoder.line_of(skip, origin, rows_per_scale) :]
    staged, channels = _staged(x, k, x_dtype, rotates != 0, rounds != 0), len(data)
    scales = scale_bytes if decoder.format.scale else scale_bytes.view(np.int32)
    totals = np.zeros((len(x), ceil_div(channels, _TILE_CHANNELS) * _TILE_CHANNELS), np.float32)
    rests, own = np.ones(channels, np.float32), (data, scales, width, first, rows_per_scale)
    if len(x) == 1 and k > 0 and k % decoder.run == 0 and width % LANES == 0:
        one_row.multiply(staged, own, outer, totals, rests)
    else:
        # With few rows a weight is used too little to be worth keeping, so the panel shrinks to fit L1.
        height = PANEL_CHANNELS if len(x) > TILE_ROWS else _TILE_CHANNELS
        panel = aligned_floats((height + 1) * _PANEL_PITCH).reshape(height + 1, _PANEL_PITCH)
        many_rows.multiply(staged, k, own, outer, totals, rests, panel)
    _finish(totals, rests, bias, out, out_dtype, first)


_BYTES, _BIAS = (types.Array(*kind, "C", readonly=True) for kind in ((types.uint8, 2), (types.float32, 1)))
_OUT = types.uint8[:, ::1]


@functools.cache
def share_loop(decoder: RowDecoder) -> Any:
    """Return `_multiply` for one kind of weights, with the types that `_multiply_shares` gives it."""
    weights, sizes = types.Tuple((_BYTES, _BYTES, _BIAS)), types.UniTuple(types.intp, 9)
    signature = types.void(types.intp, _BYTES, weights, _OUT, types.float32, sizes)
    return with_signature(_multiply, (_OneRow(decoder), _ManyRows(decoder)), signature)


@device
def _multiply_shares(x: Any, data: Any, scales: Any, bias: Any, out: Any, outer: float, sizes: tuple) -> None:
    weights = borrowed(data), borrowed(scales), borrowed(bias)
    shares, arguments = ceil_div(len(data), sizes[4]), (borrowed(x), weights, borrowed(out), outer, sizes[3:])
    if run_shares(sizes[0], sizes[1], shares, sizes[2], arguments) < shares:
        raise MemoryError("no memory for a product's working copies")


@functools.cache
def product_loop() -> Any:
    """Return the loop that fills a column for each row of `data`. Its arrays must be contiguous.

    Its `sizes` are a team's start and threads, a share loop's address, and then `_multiply`'s own.
    """
    sizes = types.UniTuple(types.intp, 12)
    return with_signature(
        _multiply_shares, None, types.void(_BYTES, _BYTES, _BYTES, _BIAS, _OUT, types.float32, sizes)
    )
