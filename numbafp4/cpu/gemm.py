"""The grouped product on the CPU, straight from packed weights.

A task is some rows of one expert by some channels. It decodes a panel of weights that fits the cache,
and sums patches of a few rows by four channels in registers, with vectors along K. Every output is
summed in the same order, whatever the other rows and the number of threads.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import decoder
from numbafp4.arithmetic.floats import BFLOAT16, SIGN, from_bfloat16, to_bfloat16
from numbafp4.arithmetic.primitives import bits_of, float_of, multiply
from numbafp4.compat import inline
from numbafp4.cpu.lanes import (
    HAS_LOOK_UP,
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
from numbafp4.unroll import collect, for_each_group, map_groups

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
            elif HAS_LOOK_UP:  # or of every magnitude
                magnitudes = look_up(multiply(_decode_code(lane_numbers()), scale), codes & 7)
                weights = float_of(bits_of(magnitudes) | (codes << 28) & SIGN)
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
                    if height == _PATCH_ROWS:
                        _add_whole_patch(operands)
                    elif height == 3:
                        _add_3_rows(operands)
                    elif height == 2:
                        _add_2_rows(operands)
                    else:
                        _add_1_row(operands)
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
