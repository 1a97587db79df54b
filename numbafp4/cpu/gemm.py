"""The grouped product on the CPU, straight from packed weights: cutting it into tasks for the threads."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.blocking import Blocking
from numbafp4.compat import address_of, entry_point_of
from numbafp4.cpu.dequantize import dequantize
from numbafp4.cpu.gemm_loop import DTYPE_NUMBERS, PANEL_CHANNELS, TILE_ROWS, product_loop, share_loop
from numbafp4.cpu.panels import row_decoder
from numbafp4.cpu.pieces import LOOP_DTYPES, read_only
from numbafp4.cpu.quantize import quantize
from numbafp4.operands import Compute, Packed, Weights, fp8_tokens
from numbafp4.rounding import Method
from numbafp4.runtime import openmp
from numbafp4.runtime.plan_cache import CAPACITY
from numbafp4.runtime.threads import for_each, thread_count

_TASK_ROWS, _TASK_CHANNELS, _TASK_X_BYTES = 256, 1024, 8 << 20
# Waking another thread takes longer than this many multiplies, with decoding counted as a few rows.
_ONE_TASK_MULTIPLIES = 1 << 22
# A team's threads are awake, so far less is worth sharing. Shares are whole vectors of the result.
_LEAST_SHARE_WEIGHTS, _SHARE_STEP = 1 << 15, 16
_BYTE, _NO_BIAS = np.dtype(np.uint8), np.empty(0, FLOAT32)
_X_NUMBERS = {dtype: DTYPE_NUMBERS[dtype] for dtype in LOOP_DTYPES}
_contiguous = np.ascontiguousarray


class _Task(NamedTuple):
    expert: int
    rows: slice
    channels: slice


def _most_task_rows(k: int) -> int:
    return max(TILE_ROWS, min(_TASK_ROWS, _TASK_X_BYTES // (4 * k + 1)))


class _Multiplier:
    """The loop and its constants for one kind of product. Finding them takes longer than a small one."""

    def __init__(self, blocking: Blocking, is_float: bool, compute: Compute) -> None:
        self.loop, self.rows_per_scale = entry_point_of(product_loop()), blocking.rows_per_scale
        self.address = address_of(share_loop(row_decoder(blocking)))
        rotates, rounds = int(is_float and blocking.hadamard), int(is_float and compute.dtype == BFLOAT16)
        self.sizes = blocking.columns, blocking.block_columns, self.rows_per_scale, rotates, rounds
        rows = _ONE_TASK_MULTIPLIES // max(blocking.rows * blocking.columns, 1)
        self.most_rows = max(rows - TILE_ROWS, rows > 1) * (blocking.bands == 1)
        self.most_team_rows = _most_task_rows(blocking.columns) * (blocking.bands == 1)
        self.most_shares = max(blocking.rows * blocking.columns // _LEAST_SHARE_WEIGHTS, 1)
        self.least_shares = ceil_div(blocking.rows, _TASK_CHANNELS)

    def sharing(self, rows: int, n: int) -> tuple[int, int, int] | None:
        """Return a team's start and threads, and the channels in a share, if one call of the loop will do."""
        team = openmp.team
        if team and rows <= self.most_team_rows and 1 < (threads := team.size()) <= thread_count():
            shares = min(ceil_div(self.least_shares, threads) * threads, self.most_shares * rows)
            return team.start, threads, ceil_div(n, shares * _SHARE_STEP) * _SHARE_STEP
        return (0, 1, n) if rows <= self.most_rows else None

    def arguments(
        self,
        x: np.ndarray,
        parts: tuple,
        bias: np.ndarray | None,
        out: np.ndarray,
        first: int,
        sharing: tuple,
    ) -> tuple:
        """Return the loop's, to fill `out` from column `first`. `parts` and `bias` start there too."""
        (data, scales, outer), (start, threads, share) = parts, sharing
        if (number := _X_NUMBERS.get(x.dtype)) is None or not x.flags.c_contiguous:
            x, number = read_only(x, FLOAT32), 0
        assert out.flags.c_contiguous and x.ndim == out.ndim == data.ndim == scales.ndim == 2
        return (
            x.view(_BYTE),
            _contiguous(data),
            _contiguous(scales) if scales.itemsize == 1 else _contiguous(scales, FLOAT32).view(_BYTE),
            _NO_BIAS if bias is None else read_only(bias, FLOAT32),
            out.view(_BYTE),
            1.0 if outer is None else outer.item(),
            (start, threads, self.address, first, share, number, DTYPE_NUMBERS[out.dtype], *self.sizes),
        )


_multipliers: dict[tuple, _Multiplier] = {}


def _tasks(offsets: np.ndarray, blocking: Blocking) -> Iterator[_Task]:
    (_, n, k), band = blocking.shape, blocking.band_rows
    most_rows, bounds = _most_task_rows(k), offsets.tolist()
    busy = [expert for expert in range(len(bounds) - 1) if bounds[expert + 1] > bounds[expert]]
    # Enough tasks to balance the threads, even when one expert has all the rows.
    per_task = n * max(len(busy), bounds[-1] // most_rows) // (4 * thread_count())
    width = min(_TASK_CHANNELS, ceil_div(max(per_task, 1), PANEL_CHANNELS) * PANEL_CHANNELS)
    for expert in busy:
        first, end = bounds[expert : expert + 2]
        m_blocks = ceil_div(end - first, most_rows)
        height = ceil_div(end - first, m_blocks * TILE_ROWS) * TILE_ROWS
        for row in range(first, end, height):
            rows = slice(row, min(row + height, end))
            for top in range(0, n, band):
                for channel in range(top, top + band, width):
                    yield _Task(expert, rows, slice(channel, min(channel + width, top + band)))


def _in_fp8(x: np.ndarray, hadamard: bool) -> Packed:
    blocking = fp8_tokens(x.shape, hadamard)
    packed = Packed(blocking, *[np.empty(*part) for part in blocking.parts])
    quantize(x, Method(blocking.format.recipes[0]), packed)
    return packed


def tokens_of(x: np.ndarray | Packed, rotates: bool, compute: Compute) -> np.ndarray:
    """Return the values, rounded to FP8 if that is asked for. Rotated values stay rotated."""
    if isinstance(x, np.ndarray):
        if not compute.is_fp8:
            return x
        x = _in_fp8(x, rotates)
    values = np.empty(x.blocking.shape, np.float32)
    dequantize(x[1:], dataclasses.replace(x.blocking, hadamard=False), values)
    return values


def as_one_call(
    x: np.ndarray, weights: Packed, bias: np.ndarray | None, out: np.ndarray, compute: Compute
) -> Callable[[], None] | None:
    """Return a function that repeats a dense product on these very arrays, if none of them needs copying."""
    blocking, (n, k) = weights.blocking, weights.blocking.shape[-2:]
    are_direct = all(
        part.flags.c_contiguous for part in (*weights.parts, x, out, _NO_BIAS if bias is None else bias)
    )
    if (
        compute.is_fp8
        or not are_direct
        or x.dtype not in _X_NUMBERS
        or (bias is not None and bias.dtype != FLOAT32)
    ):
        return None
    multiplier = _Multiplier(blocking, True, compute)
    if not (k and n and (sharing := multiplier.sharing(out.size // n, n))):
        return None
    *arrays, outer, sizes = multiplier.arguments(
        x.reshape(-1, k), weights[1:], bias, out.reshape(-1, n), 0, sharing
    )
    # The loop reads an array that is given for a number anew in every call.
    return functools.partial(
        multiplier.loop, *arrays, outer if weights.global_scale is None else weights.global_scale, sizes
    )


def dense_product(blocking: Blocking, compute: Compute) -> Callable[..., None]:
    """Return `multiply(x, weights, bias, out)` for two matrices and a result that is not empty.

    Its look-ups are done, since they would be a fifth of a small call's time.
    """
    multiplier = _Multiplier(blocking, True, compute)

    def multiply(x: np.ndarray, weights: Packed, bias: np.ndarray | None, out: np.ndarray) -> None:
        if sharing := multiplier.sharing(*out.shape):
            multiplier.loop(*multiplier.arguments(x, weights[1:], bias, out, 0, sharing))
        else:
            multiply_grouped(x, Weights(blocking, weights, bias), None, out, compute)

    return multiply


def multiply_grouped(
    x: np.ndarray | Packed,
    weights: Weights,
    offsets: np.ndarray | None,
    out: np.ndarray,
    compute: Compute,
) -> None:
    """Multiply `[..., K]`, of any strides, into `[..., N]`. With no `offsets` there is one expert."""
    if not out.size:
        return
    blocking, packed, bias, _ = weights
    assert isinstance(packed, Packed)
    if isinstance(x, np.ndarray) and not compute.is_fp8:
        values, is_float = x, True
    else:
        values, is_float = tokens_of(x, blocking.hadamard, compute), False
    if (multiplier := _multipliers.get(key := (blocking.key, is_float, compute))) is None:
        if len(_multipliers) > CAPACITY:
            _multipliers.clear()
        multiplier = _multipliers[key] = _Multiplier(blocking, is_float, compute)
    experts, n, k = blocking.shape
    if out.ndim != 2:
        values, out = values.reshape(out.size // n, k), out.reshape(-1, n)
    if offsets is None and packed.data.ndim == 2 and (sharing := multiplier.sharing(len(out), n)):
        multiplier.loop(*multiplier.arguments(values, packed[1:], bias, out, 0, sharing))
        return
    _, data, scales, global_scale = cast(Packed, weights.with_expert_axis().stored)
    biases, height = None if bias is None else np.broadcast_to(bias, (experts, n)), multiplier.rows_per_scale

    def run(task: _Task) -> None:
        expert, rows, channels = task
        lines = slice(channels.start // height, ceil_div(channels.stop, height))
        outer = (
            None
            if global_scale is None
            else global_scale.flat[(expert * n + channels.start) // blocking.band_rows]
        )
        own_bias = None if biases is None else biases[expert, channels]
        parts = data[expert, channels], scales[expert, lines], outer
        multiplier.loop(
            *multiplier.arguments(values[rows], parts, own_bias, out[rows], channels.start, (0, 1, n))
        )

    for_each(run, _tasks(np.array([0, len(out)]) if offsets is None else offsets, blocking))
