"""The grouped product on the CPU, straight from packed weights.

A task is some rows of one expert by some channels. It decodes a panel of weights that fits the cache,
and sums micro-tiles of a few rows by four channels in registers, with vectors along K. Every output is
summed in the same order, whatever the other rows and the number of threads.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32, from_bfloat16, split_scale, to_bfloat16
from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.cpu.blocks import rotate
from numbafp4.cpu.dequantize import dequantize
from numbafp4.cpu.lanes import FLOATS, LANES, REGISTERS, broadcast, lane_sum, load, multiply_add, store
from numbafp4.cpu.loops import compiled, specialised
from numbafp4.cpu.panels import UNROLLED_WIDTHS, RowDecoder
from numbafp4.cpu.pieces import read_only
from numbafp4.device.specialise import device, registers, specialise, unrolled
from numbafp4.operands import Packed, Weights
from numbafp4.runtime.threads import for_each, thread_count

_TILE_CHANNELS = 4
_TILE_ROWS = (REGISTERS - _TILE_CHANNELS) // _TILE_CHANNELS - (LANES == 16)
# A micro-tile's rows stay in L1 while a panel streams past them from L2.
_PANEL_DEPTH, _PANEL_CHANNELS = 1024, 64
# Not a multiple of 4 KiB, which would put every row in the same cache sets.
_PANEL_PITCH = _PANEL_DEPTH + 16
_TASK_ROWS, _TASK_CHANNELS, _TASK_X_BYTES = 256, 1024, 8 << 20


class _Task(NamedTuple):
    expert: int
    rows: slice
    channels: slice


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
        for i in unrolled(rows * _TILE_CHANNELS):
            totals[row + i % rows, channel + i // rows] += lane_sum(acc[i])


_ONE_ROW, _TWO_ROWS, _THREE_ROWS, _WHOLE_TILE = map(_MicroTile, (1, 2, 3, _TILE_ROWS))


@compiled
@specialise
def _add_panel(x: Any, start: int, depth: int, panel: Any, totals: Any, first: int, count: int) -> None:
    rows, row = x.shape[0], 0
    while row < rows:
        height = _TILE_ROWS if rows - row >= _TILE_ROWS else min(rows - row, 3)
        for i in range(0, count, _TILE_CHANNELS):
            operands = (x, row, start, depth, panel, i * _PANEL_PITCH, totals, first + i)
            if height == _TILE_ROWS:
                _WHOLE_TILE.add(operands)
            elif height == 3:
                _THREE_ROWS.add(operands)
            elif height == 2:
                _TWO_ROWS.add(operands)
            else:
                _ONE_ROW.add(operands)
        row += height


@specialised
def _multiply(decoder: RowDecoder, x: Any, k: int, weights: Any, outer: Any, panel: Any, totals: Any) -> None:
    """Sum `x @ weights.T` into zeroed totals, under each channel's `outer` scale.

    Rows of `x` are padded to whole vectors, and those of `totals` to whole micro-tiles.
    """
    channels, width = len(outer), len(panel) // _PANEL_PITCH
    for first in range(0, channels, width):
        count = min(width, channels - first)
        for start in range(0, k, _PANEL_DEPTH):
            depth = min(_PANEL_DEPTH, k - start)
            for i in range(count):
                power = split_scale(outer[first + i])[0]
                decoder.decode_row(weights, first + i, power, start, depth, (panel, i * _PANEL_PITCH))
            _add_panel(x, start, depth, panel, totals, first, count)
    for row in range(len(totals)):
        for channel in range(channels):
            totals[row, channel] *= split_scale(outer[channel])[1]


@compiled
def _round_to_bfloat16(x: Any) -> None:
    for at in range(0, x.size, LANES):
        store(x, at, LANES, from_bfloat16(to_bfloat16(load(x, at, LANES))))


def _aligned_zeros(rows: int, columns: int) -> np.ndarray:
    """Loads that straddle cache lines would halve the speed."""
    memory = np.zeros(rows * columns + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: rows * columns].reshape(rows, columns)


def _tasks(offsets: np.ndarray, n: int, k: int) -> Iterator[_Task]:
    most_rows = max(_TILE_ROWS, min(_TASK_ROWS, _TASK_X_BYTES // (4 * k + 1)))
    busy = np.flatnonzero(np.diff(offsets)).tolist()
    # Enough tasks to balance the threads, even when one expert has all the rows.
    per_task = n * max(len(busy), int(offsets[-1]) // most_rows) // (4 * thread_count())
    width = min(_TASK_CHANNELS, ceil_div(max(per_task, 1), _PANEL_CHANNELS) * _PANEL_CHANNELS)
    for expert in busy:
        first, end = int(offsets[expert]), int(offsets[expert + 1])
        m_blocks = ceil_div(end - first, most_rows)
        height = ceil_div(end - first, m_blocks * _TILE_ROWS) * _TILE_ROWS
        for row in range(first, end, height):
            rows = slice(row, min(row + height, end))
            for channel in range(0, n, width):
                yield _Task(expert, rows, slice(channel, min(channel + width, n)))


def _scales_of(packed: Packed, task: _Task) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of block scales for each of a task's channels, and the scale that serves all its K."""
    blocking, scales = packed.blocking, packed.scales[task.expert]
    outer = np.ones(task.channels.stop - task.channels.start, np.float32)
    if packed.global_scale is not None:
        outer[:] = packed.global_scale[task.expert]
    if blocking.format.scale is not None:
        return read_only(scales[task.channels]), outer
    scales = scales[np.arange(task.channels.start, task.channels.stop) // blocking.rows_per_scale]
    if blocking.blocks_across == 1:
        outer[:], scales = scales[:, 0], np.ones_like(scales)
    return read_only(scales, FLOAT32).view(np.int32), outer


def _decoded(x: Packed) -> np.ndarray:
    """Return the values as they were quantised: rotated values stay rotated."""
    values = np.empty(x.blocking.shape, np.float32)
    dequantize(x[1:], dataclasses.replace(x.blocking, hadamard=False), values)
    return values


def multiply_grouped(
    x: np.ndarray | Packed, weights: Weights, offsets: np.ndarray, out: np.ndarray, compute_dtype: np.dtype
) -> None:
    """`x` is `[..., K]` and `out` is `[rows, N]`. Any strides will do."""
    blocking, packed, bias = weights
    assert isinstance(packed, Packed)
    (experts, n, k), width, is_float = blocking.shape, blocking.block_columns, isinstance(x, np.ndarray)
    values = (x if isinstance(x, np.ndarray) else _decoded(x)).reshape(len(out), k)
    decoder = RowDecoder(blocking.format, width if width in UNROLLED_WIDTHS else 0)

    @np.errstate(all="ignore")
    def run(task: _Task) -> None:
        rows, channels = task.rows.stop - task.rows.start, task.channels.stop - task.channels.start
        staged = _aligned_zeros(rows, ceil_div(k, LANES) * LANES)
        staged[:, :k] = values[task.rows]
        if is_float and blocking.hadamard:
            rotate(staged.reshape(-1))
        if is_float and compute_dtype == BFLOAT16:
            _round_to_bfloat16(staged)
        # With few rows a weight is used too little to be worth keeping, so the panel shrinks to fit L1.
        panel = _aligned_zeros(_PANEL_CHANNELS if rows > _TILE_ROWS else _TILE_CHANNELS, _PANEL_PITCH)
        totals = np.zeros((rows, ceil_div(channels, _TILE_CHANNELS) * _TILE_CHANNELS), np.float32)
        data, (scales, outer) = read_only(packed.data[task.expert, task.channels]), _scales_of(packed, task)
        operand = (data, scales, width, np.empty(_PANEL_PITCH, np.float32))
        _multiply(decoder, staged, k, operand, outer, panel.reshape(-1), totals)
        totals = totals[:, :channels]
        if bias is not None:
            totals += np.broadcast_to(bias, (experts, n))[task.expert, task.channels].astype(np.float32)
        out[task.rows, task.channels] = totals

    for_each(run, _tasks(offsets, n, k))
