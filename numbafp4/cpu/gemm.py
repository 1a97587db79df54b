"""The grouped product on the CPU, straight from packed weights.

A task is some rows of one expert by some channels. It decodes a panel of weights that fits the cache,
and sums patches of a few rows by four channels in registers, with vectors along K. Every output is
summed in the same order, whatever the other rows and the number of threads.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import BFLOAT16, from_bfloat16, to_bfloat16
from numbafp4.arithmetic.primitives import multiply
from numbafp4.compat import inline
from numbafp4.cpu.lanes import (
    LANES,
    REGISTERS,
    broadcast,
    lane_numbers,
    lane_sum,
    load,
    load_nibbles,
    look_up,
    multiply_add,
    store,
)
from numbafp4.cpu.pieces import read_only
from numbafp4.cpu.threads import compiled, for_each, thread_count
from numbafp4.formats import E2M1, E8M0

_BLOCK = 32
_PATCH_CHANNELS = 4
_PATCH_ROWS = (REGISTERS - _PATCH_CHANNELS) // _PATCH_CHANNELS - (LANES == 16)
# A patch's rows stay in L1 while a panel streams past them from L2.
_PANEL_DEPTH, _PANEL_CHANNELS = 1024, 64
# Not a multiple of 4 KiB, which would put every row in the same cache sets.
_PANEL_PITCH = _PANEL_DEPTH + 16
_TASK_ROWS, _TASK_CHANNELS, _TASK_X_BYTES = 256, 1024, 8 << 20

_decode_code, _decode_scale = decoder(E2M1), decoder(E8M0)


class _Task(NamedTuple):
    expert: int
    rows: slice
    channels: slice


@inline
def _decode_row(data: Any, scales: Any, channel: int, start: int, end: int, panel: Any, at: int) -> None:
    """Weights `start` to `end` of one channel, and zeros up to a whole vector."""
    row_start, whole = channel * data.shape[1], (end - start) // _BLOCK
    for block in range(whole):
        scale = _decode_scale(scales[channel, start // _BLOCK + block])
        for vector in range(_BLOCK // LANES):
            column = block * _BLOCK + vector * LANES
            codes = load_nibbles(data, row_start + (start + column >> 1))
            if LANES == 16:  # one vector holds the value of every code
                weights = look_up(multiply(_decode_code(lane_numbers()), scale), codes)
            else:
                weights = multiply(_decode_code(codes), scale)
            store(panel, at + column, LANES, weights)
    for column in range(start + whole * _BLOCK, end):
        code = data[channel, column >> 1] >> 4 * (column & 1) & 0xF
        panel[at + column - start] = multiply(
            _decode_code(code), _decode_scale(scales[channel, column // _BLOCK])
        )
    for column in range(end - start, (end - start + LANES - 1) // LANES * LANES):
        panel[at + column] = 0


@inline
def _step(x: Any, at: int, weights: Any, sums: Any) -> Any:
    values = load(x, at, LANES)
    return (
        multiply_add(values, weights[0], sums[0]),
        multiply_add(values, weights[1], sums[1]),
        multiply_add(values, weights[2], sums[2]),
        multiply_add(values, weights[3], sums[3]),
    )


@inline
def _add_to(totals: Any, row: int, channel: int, sums: Any) -> None:
    totals[row, channel] += lane_sum(sums[0])
    totals[row, channel + 1] += lane_sum(sums[1])
    totals[row, channel + 2] += lane_sum(sums[2])
    totals[row, channel + 3] += lane_sum(sums[3])


@inline
def _patch(rows: int, operands: Any) -> None:
    """`rows` is a constant once inlined, which removes the tests of it."""
    x, row, start, depth, panel, panel_at, totals, channel = operands
    zero, pitch = broadcast(np.float32(0)), x.shape[1]
    s0 = s1 = s2 = s3 = s4 = s5 = (zero, zero, zero, zero)
    for column in range(0, depth, LANES):
        at, w_at = row * pitch + start + column, panel_at + column
        weights = (
            load(panel, w_at, LANES),
            load(panel, w_at + _PANEL_PITCH, LANES),
            load(panel, w_at + 2 * _PANEL_PITCH, LANES),
            load(panel, w_at + 3 * _PANEL_PITCH, LANES),
        )
        s0 = _step(x, at, weights, s0)
        if rows > 1:
            s1 = _step(x, at + pitch, weights, s1)
        if rows > 2:
            s2 = _step(x, at + 2 * pitch, weights, s2)
        if rows > 3:
            s3 = _step(x, at + 3 * pitch, weights, s3)
            s4 = _step(x, at + 4 * pitch, weights, s4)
            s5 = _step(x, at + 5 * pitch, weights, s5)
    _add_to(totals, row, channel, s0)
    if rows > 1:
        _add_to(totals, row + 1, channel, s1)
    if rows > 2:
        _add_to(totals, row + 2, channel, s2)
    if rows > 3:
        _add_to(totals, row + 3, channel, s3)
        _add_to(totals, row + 4, channel, s4)
        _add_to(totals, row + 5, channel, s5)


@compiled
def _multiply(x: Any, k: int, data: Any, scales: Any, panel: Any, totals: Any) -> None:
    """`totals += x @ weights.T`. Rows of `x` and `totals` are padded to whole vectors and patches."""
    rows, channels = x.shape[0], data.shape[0]
    # With few rows a weight is used too little to be worth keeping, so the panel shrinks to fit L1.
    width = _PANEL_CHANNELS if rows > _PATCH_ROWS else _PATCH_CHANNELS
    for first in range(0, channels, width):
        count = min(width, channels - first)
        for start in range(0, k, _PANEL_DEPTH):
            depth = min(_PANEL_DEPTH, k - start)
            for i in range(count):
                _decode_row(data, scales, first + i, start, start + depth, panel, i * _PANEL_PITCH)
            row = 0
            while row < rows:
                height = _PATCH_ROWS if rows - row >= _PATCH_ROWS else min(rows - row, 3)
                for i in range(0, count, _PATCH_CHANNELS):
                    operands = (x, row, start, depth, panel, i * _PANEL_PITCH, totals, first + i)
                    if height == 6:
                        _patch(6, operands)
                    elif height == 3:
                        _patch(3, operands)
                    elif height == 2:
                        _patch(2, operands)
                    else:
                        _patch(1, operands)
                row += height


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


def multiply_grouped(
    x: np.ndarray,
    data: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    bias: np.ndarray | None,
    out: np.ndarray,
    compute_dtype: np.dtype,
) -> None:
    """`x` is `[rows, K]`, the weights `[E, N, ...]`, `bias` `[E, N]` and `out` `[rows, N]`; any strides."""
    k = x.shape[1]

    def run(task: _Task) -> None:
        rows, channels = task.rows.stop - task.rows.start, task.channels.stop - task.channels.start
        staged = _aligned_zeros(rows, -(-k // LANES) * LANES)
        totals = np.zeros((rows, -(-channels // _PATCH_CHANNELS) * _PATCH_CHANNELS), np.float32)
        panel = _aligned_zeros(_PANEL_CHANNELS if rows > _PATCH_ROWS else _PATCH_CHANNELS, _PANEL_PITCH)
        weights = [read_only(part[task.expert, task.channels]) for part in (data, scales)]
        with np.errstate(all="ignore"):
            staged[:, :k] = x[task.rows]
            if compute_dtype == BFLOAT16:
                _round_to_bfloat16(staged)
            _multiply(staged, k, *weights, panel.reshape(-1), totals)
            if bias is not None:
                totals[:, :channels] += bias[task.expert, task.channels].astype(np.float32)
            out[task.rows, task.channels] = totals[:, :channels]

    for_each(run, _tasks(offsets, out.shape[1], k))
