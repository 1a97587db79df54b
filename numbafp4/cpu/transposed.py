"""The CPU's product `x @ weights`, straight from packed weights.

A task decodes some channels' stretch of K into a panel, and adds each channel in turn to sums in registers.
So every output is summed in the order of the channels, whatever the other rows are.
"""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np
from numba import types

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.arithmetic.hadamard import Rotation
from numbafp4.arithmetic.primitives import ceil_div, float_of, multiply
from numbafp4.blocking import HADAMARD_SIZE
from numbafp4.cpu.gemm import tokens_of
from numbafp4.cpu.gemm_loop import TILE_ROWS, aligned_floats
from numbafp4.cpu.lanes import FLOATS, LANES, broadcast, load, multiply_add, store
from numbafp4.cpu.loops import compiled, with_signature
from numbafp4.cpu.panels import RowDecoder, row_decoder
from numbafp4.cpu.pieces import read_only
from numbafp4.device.specialise import device, registers, specialise, unrolled
from numbafp4.operands import Compute, Packed, Weights
from numbafp4.runtime.threads import for_each, thread_count

_TILE_VECTORS, _PANEL_CHANNELS = 4, 64
_TASK_ROWS, _TASK_COLUMNS, _COLUMN_STEP = 256, 512, 128
_PITCH = _TASK_COLUMNS + 16
_ROTATION = Rotation(True)


@dataclasses.dataclass(frozen=True)
class _MicroTile:
    rows: int

    @device
    def add(self, x: Any, row: int, channels: tuple, panel: Any, column: int, totals: Any) -> None:
        (top, count), rows = channels, self.rows
        acc, weights = registers(rows * _TILE_VECTORS, FLOATS), registers(_TILE_VECTORS, FLOATS)
        for i in unrolled(rows * _TILE_VECTORS):
            acc[i] = load(totals, (row + i % rows) * _PITCH + column + i // rows * LANES, LANES)
        for channel in range(count):
            for j in unrolled(_TILE_VECTORS):
                weights[j] = load(panel, channel * _PITCH + column + j * LANES, LANES)
            for i in unrolled(rows):
                token = broadcast(x[np.uint64(row + i), np.uint64(top + channel)])
                for j in unrolled(_TILE_VECTORS):
                    acc[j * rows + i] = multiply_add(token, weights[j], acc[j * rows + i])
        for i in unrolled(rows * _TILE_VECTORS):
            store(totals, (row + i % rows) * _PITCH + column + i // rows * LANES, LANES, acc[i])


_ONE_ROW, _WHOLE_TILE = _MicroTile(1), _MicroTile(TILE_ROWS)


@compiled
@specialise
def _add_panel(x: Any, channels: tuple, panel: Any, columns: int, totals: Any) -> None:
    whole = len(x) // TILE_ROWS * TILE_ROWS
    for column in range(0, columns, _TILE_VECTORS * LANES):
        for row in range(0, whole, TILE_ROWS):
            _WHOLE_TILE.add(x, row, channels, panel, column, totals)
        for row in range(whole, len(x)):
            _ONE_ROW.add(x, row, channels, panel, column, totals)


@device
def _multiply(
    decoder: RowDecoder, x: Any, data: Any, scale_bytes: Any, gains: Any, out: Any, sizes: tuple
) -> None:
    """Fill `out` with the columns from `start` on. `gains` has each band's global scale."""
    (start, width, rows_per_scale, rotates), (n, columns) = sizes, (len(data), out.shape[1])
    scales = scale_bytes if decoder.format.scale else scale_bytes.view(np.int32)
    memory = aligned_floats((_PANEL_CHANNELS + 1 + len(x)) * _PITCH)
    memory[:] = 0
    room, totals = memory[_PANEL_CHANNELS * _PITCH :], memory[(_PANEL_CHANNELS + 1) * _PITCH :]
    for top in range(0, n, _PANEL_CHANNELS):
        count = min(_PANEL_CHANNELS, n - top)
        for i in range(count):
            line, gain = decoder.line_of(top + i, 0, rows_per_scale), gains[(top + i) * len(gains) // n]
            if decoder.is_whole:
                gain = multiply(gain, float_of(scales[line, 0]))
            decoder.decode_row(
                (data, top + i, scales, line, width, room), gain, start, columns, (memory, i * _PITCH)
            )
        _add_panel(x, (top, count), memory, columns, totals)
    for row in range(len(x)):
        for column in range(0, columns if rotates else 0, HADAMARD_SIZE):
            _ROTATION.in_place(totals, row * _PITCH + column)
        for column in range(columns):
            out[row, column] = totals[row * _PITCH + column]


@functools.cache
def loop_for(decoder: RowDecoder) -> Any:
    kinds = (types.float32, 2), (types.uint8, 2), (types.uint8, 2), (types.float32, 1)
    sources = [types.Array(*kind, "C", readonly=True) for kind in kinds]
    return with_signature(
        _multiply, decoder, types.void(*sources, types.float32[:, ::1], types.UniTuple(types.intp, 4))
    )


def multiply_transposed(
    x: np.ndarray | Packed, weights: Weights, offsets: np.ndarray | None, out: np.ndarray, compute: Compute
) -> None:
    """Multiply `[..., N]`, of any strides, into `[..., K]`. With no `offsets` there is one expert."""
    if not out.size:
        return
    blocking, packed = weights.blocking, weights.with_expert_axis().stored
    assert isinstance(packed, Packed)
    (experts, n, k), loop = blocking.shape, loop_for(row_decoder(blocking))
    values, out = tokens_of(x, False, compute).reshape(out.size // k, n), out.reshape(-1, k)
    rounds = compute.dtype == BFLOAT16 and not isinstance(x, Packed)
    gains = np.ones(experts) if packed.global_scale is None else packed.global_scale
    bounds = [0, len(out)] if offsets is None else offsets.tolist()
    runs = [
        (expert, slice(row, min(row + _TASK_ROWS, end)))
        for expert, (first, end) in enumerate(itertools.pairwise(bounds))
        for row in range(first, end, _TASK_ROWS)
    ]
    width = min(_TASK_COLUMNS, ceil_div(k * len(runs), thread_count() * _COLUMN_STEP) * _COLUMN_STEP)

    @np.errstate(all="ignore")
    def run(task: tuple[tuple[int, slice], int]) -> None:
        (expert, rows), start = task
        own, target = values[rows].astype(FLOAT32, copy=False), out[rows, start : start + width]
        scales = read_only(packed.scales[expert], None if blocking.format.scale else FLOAT32).view(np.uint8)
        operands = (
            read_only(own.astype(BFLOAT16) if rounds else own, FLOAT32),
            read_only(packed.data[expert]),
            scales,
        )
        sums, sizes = np.empty(target.shape, FLOAT32), (blocking.block_columns, blocking.rows_per_scale)
        loop(
            *operands,
            read_only(np.reshape(gains[expert], -1), FLOAT32),
            sums,
            (start, *sizes, blocking.hadamard),
        )
        target[...] = sums

    for_each(run, itertools.product(runs, range(0, k, width)))
