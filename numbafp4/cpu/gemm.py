"""The grouped product on the CPU, straight from packed weights.

A task is some rows of one expert by some channels. It decodes a panel of weights that fits the cache,
and sums patches of a few rows by four channels in registers, with vectors along K. Every output is
summed in the same order, whatever the other rows and the number of threads.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32, from_bfloat16, to_bfloat16
from numbafp4.cpu.blocks import rotate
from numbafp4.cpu.dequantize import dequantize
from numbafp4.cpu.lanes import LANES, REGISTERS, broadcast, lane_sum, load, multiply_add, store
from numbafp4.cpu.loops import compiled
from numbafp4.cpu.panels import UNROLLED_WIDTHS, row_decoder
from numbafp4.cpu.pieces import read_only
from numbafp4.device.specialise import inline
from numbafp4.formats import BlockFormat
from numbafp4.operands import Packed, Weights
from numbafp4.runtime.threads import for_each, thread_count
from numbafp4.unroll import collect, for_each_group, map_groups

_PATCH_CHANNELS = 4
_PATCH_ROWS = (REGISTERS - _PATCH_CHANNELS) // _PATCH_CHANNELS - (LANES == 16)
# A patch's rows stay in L1 while a panel streams past them from L2.
_PANEL_DEPTH, _PANEL_CHANNELS = 1024, 64
# Not a multiple of 4 KiB, which would put every row in the same cache sets.
_PANEL_PITCH = _PANEL_DEPTH + 16
_TASK_ROWS, _TASK_CHANNELS, _TASK_X_BYTES = 256, 1024, 8 << 20


class _Task(NamedTuple):
    expert: int
    rows: slice
    channels: slice


def _patch_summer(rows: int) -> Callable[[Any], None]:
    """`add(operands)` adds a patch of `rows` by four channels to the totals."""

    @inline
    def channel_step(channel: int, sums: tuple, context: Any) -> tuple:
        """One vector of weights at a time, so that a patch and its operands just fill the registers."""
        values, panel, at = context
        return row_steps(sums, (values, load(panel, at + channel * _PANEL_PITCH, LANES)))

    @inline
    def add_total(index: int, total: tuple, place: Any) -> None:
        totals, row, channel = place
        totals[row + index % rows, channel + index // rows] += lane_sum(total[0])

    row_steps = map_groups(
        inline(lambda i, total, both: (multiply_add(both[0][i], both[1], total[0]),)), 1, rows
    )
    load_rows = collect(inline(lambda i, place: (load(place[0], place[1] + i * place[2], LANES),)), rows)
    step, add_totals = (
        map_groups(channel_step, rows, _PATCH_CHANNELS),
        for_each_group(add_total, 1, rows * _PATCH_CHANNELS),
    )
    zeros = collect(inline(lambda i, zero: (zero,)), rows * _PATCH_CHANNELS)

    @inline
    def add_patch(operands: Any) -> None:
        x, row, start, depth, panel, panel_at, totals, channel = operands
        sums, pitch = zeros(broadcast(np.float32(0))), x.shape[1]
        for column in range(0, depth, LANES):
            sums = step(sums, (load_rows((x, row * pitch + start + column, pitch)), panel, panel_at + column))
        add_totals(sums, (totals, row, channel))

    return add_patch


_add_1_row, _add_2_rows, _add_3_rows, _add_whole_patch = map(_patch_summer, (1, 2, 3, _PATCH_ROWS))


@compiled
def _add_panel(x: Any, start: int, depth: int, panel: Any, totals: Any, first: int, count: int) -> None:
    rows, row = x.shape[0], 0
    while row < rows:
        height = _PATCH_ROWS if rows - row >= _PATCH_ROWS else min(rows - row, 3)
        for i in range(0, count, _PATCH_CHANNELS):
            operands = (x, row, start, depth, panel, i * _PANEL_PITCH, totals, first + i)
            if height == _PATCH_ROWS:
                _add_whole_patch(operands)
            elif height == 3:
                _add_3_rows(operands)
            elif height == 2:
                _add_2_rows(operands)
            else:
                _add_1_row(operands)
        row += height


@functools.cache
def _product_loop(format: BlockFormat, known_width: int) -> Any:
    decode_row = row_decoder(format, known_width)

    def multiply(x: Any, k: int, weights: Any, panel: Any, totals: Any) -> None:
        """`totals += x @ weights.T`. Rows of `x` and `totals` are padded to whole vectors and patches."""
        channels, width = len(weights[0]), len(panel) // _PANEL_PITCH
        for first in range(0, channels, width):
            count = min(width, channels - first)
            for start in range(0, k, _PANEL_DEPTH):
                depth = min(_PANEL_DEPTH, k - start)
                for i in range(count):
                    decode_row(weights, first + i, start, depth, panel, i * _PANEL_PITCH)
                _add_panel(x, start, depth, panel, totals, first, count)

    return compiled(multiply, format, known_width)


@compiled
def _round_to_bfloat16(x: Any) -> None:
    for at in range(0, x.size, LANES):
        store(x, at, LANES, from_bfloat16(to_bfloat16(load(x, at, LANES))))


def _aligned_zeros(rows: int, columns: int) -> np.ndarray:
    """Loads that straddle cache lines would halve the speed."""
    memory = np.zeros(rows * columns + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: rows * columns].reshape(rows, columns)


def _tasks(offsets: np.ndarray, n: int, k: int) -> Iterator[_Task]:
    most_rows = max(_PATCH_ROWS, min(_TASK_ROWS, _TASK_X_BYTES // (4 * k + 1)))
    busy = np.flatnonzero(np.diff(offsets)).tolist()
    # Enough tasks to balance the threads, even when one expert has all the rows.
    per_task = n * max(len(busy), int(offsets[-1]) // most_rows) // (4 * thread_count())
    width = min(_TASK_CHANNELS, -(-max(per_task, 1) // _PANEL_CHANNELS) * _PANEL_CHANNELS)
    for expert in busy:
        first, end = int(offsets[expert]), int(offsets[expert + 1])
        bands = -(-(end - first) // most_rows)
        height = -(-(end - first) // (bands * _PATCH_ROWS)) * _PATCH_ROWS
        for row in range(first, end, height):
            for channel in range(0, n, width):
                yield _Task(
                    expert, slice(row, min(row + height, end)), slice(channel, min(channel + width, n))
                )


def _scales_of(packed: Packed, task: _Task) -> tuple[np.ndarray, Any]:
    """A row of scales for each of a task's channels, and what is left to multiply their sums by."""
    blocking, scales = packed.blocking, packed.scales[task.expert]
    if blocking.format.scale is not None:
        global_scale = 1 if packed.global_scale is None else packed.global_scale[task.expert]
        return read_only(scales[task.channels]), global_scale
    scales = scales[np.arange(task.channels.start, task.channels.stop) // blocking.rows_per_scale]
    inner, outer = (np.ones_like(scales), scales[:, 0]) if blocking.blocks_across == 1 else (scales, 1)
    return read_only(inner, FLOAT32).view(np.int32), outer


def _decoded(x: Packed) -> np.ndarray:
    """As they were quantised: rotated values stay rotated."""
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
    multiply = _product_loop(blocking.format, width if width in UNROLLED_WIDTHS else 0)

    @np.errstate(all="ignore")
    def run(task: _Task) -> None:
        rows, channels = task.rows.stop - task.rows.start, task.channels.stop - task.channels.start
        staged = _aligned_zeros(rows, -(-k // LANES) * LANES)
        staged[:, :k] = values[task.rows]
        if is_float and blocking.hadamard:
            rotate(staged.reshape(-1))
        if is_float and compute_dtype == BFLOAT16:
            _round_to_bfloat16(staged)
        # With few rows a weight is used too little to be worth keeping, so the panel shrinks to fit L1.
        panel = _aligned_zeros(_PANEL_CHANNELS if rows > _PATCH_ROWS else _PATCH_CHANNELS, _PANEL_PITCH)
        totals = np.zeros((rows, -(-channels // _PATCH_CHANNELS) * _PATCH_CHANNELS), np.float32)
        data, (scales, factors) = read_only(packed.data[task.expert, task.channels]), _scales_of(packed, task)
        multiply(
            staged, k, (data, scales, width, np.empty(_PANEL_PITCH, np.float32)), panel.reshape(-1), totals
        )
        totals = totals[:, :channels] * factors
        if bias is not None:
            totals += np.broadcast_to(bias, (experts, n))[task.expert, task.channels].astype(np.float32)
        out[task.rows, task.channels] = totals

    for_each(run, _tasks(offsets, n, k))
