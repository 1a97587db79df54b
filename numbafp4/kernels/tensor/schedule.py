"""Finding tiles on the device, from counts or offsets, with one warp and no table.

Each expert's rows are cut into *bands* of nearly equal size. A tile is a band by a few strips, and
blocks take tiles in turn, along N first, so that those running together share operands in L2:

    band 0   | 0 | 1 | 2 | 3 |       with 6 blocks, tiles 0 to 11 fill two waves;
    band 1   | 4 | 5 | 0 | 1 |       the rest would leave blocks idle,
    band 2   | 2 | 3 | 4 | 5 |       so it is cut into fewer strips a tile
    band 3   |0 |1 |2 |3 |4 |5|

Where N is so wide that a wave would lie along one or two bands, tiles go down a *panel* of bands first.

Every value read from the device is clamped to the rows that exist.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32, maximum, minimum
from numbafp4.device.ptx.memory import load_integer
from numbafp4.device.ptx.warp import from_lane, from_lower_lane, warp_sum
from numbafp4.device.specialise import inline
from numbafp4.kernels.grid import pieces, quotient

_load_int64, _load_int32, _load_int16, _load_int8, _load_uint32, _load_uint16, _load_uint8 = (
    load_integer(np.dtype(name)) for name in ("i8", "i4", "i2", "i1", "u4", "u2", "u1")
)
_NO_BAND = (np.int32(0),) * 4
_PANEL_BANDS, _PANEL_ROWS, _PANEL_LINE_BYTES = 8, 1024, 512 << 10
# Experts' sizes under an uneven router, as multiples of the mean, with their shares.
_SIZES = ((0.5, 0.3), (0.9, 0.4), (1.3, 0.2), (2.3, 0.1))

# How many there are of each height.
Bands = list[tuple[float, float]]


class Work(NamedTuple):
    """One tile. With no `rows`, it says that there are no more."""

    expert: Int
    row: Int
    rows: Int
    strip: Int
    strips: Int
    only_band: Int  # 1 if no other tile reads these weights


class Groups(NamedTuple):
    address: Int  # 0 gives the one expert every row
    item: Int  # see `item_code`
    are_counts: Int
    experts: Int
    rows: Int


class Survey(NamedTuple):
    """Each lane holds a run of neighbouring experts."""

    run: Int
    first_row: Int
    bands_before: Int
    bands_through: Int


class Tail(NamedTuple):
    """Where the last, partial wave starts, and the strips in each of its tiles."""

    start: Int
    band: Int
    strip: Int
    strips: Int


def panel_height(expert_rows: int, line_bytes: int) -> int:
    """In bands, from the mean rows of an expert and the bytes of its weights for a line."""
    return _PANEL_BANDS if expert_rows >= _PANEL_ROWS and line_bytes >= _PANEL_LINE_BYTES else 1


def rounded_rows(rows: int) -> int:
    """To five significant bits, so that a choice of tile for ever-changing batches can be cached."""
    spare = max(rows.bit_length() - 5, 0)
    return -(-rows >> spare) << spare


def busy_experts(rows: int, experts: int) -> float:
    """A token's experts differ, so a few rows mean as many experts."""
    return min(rows, 1.05 * experts * (1 - (1 - 1 / experts) ** rows), experts)


def expected_bands(rows: int, experts: int, tokens: int, is_even: bool = False) -> Bands:
    """The host never sees the counts, so this is its guess. Even routing differs only by chance."""
    busy = busy_experts(rows, experts)
    mean, chance = rows / busy, math.sqrt(busy / rows)
    multiples = ((1 - chance, 0.25), (1, 0.5), (1 + chance, 0.25)) if is_even else _SIZES
    sizes = [(max(mean * multiple, 1), busy * share) for multiple, share in multiples]
    return [
        (count * math.ceil(size / tokens), size / math.ceil(size / tokens))
        for size, count in (sizes if experts > 1 else [(rows, 1.0)])
    ]


def item_code(dtype: np.dtype) -> int:
    """An integer dtype's size, negated if it is signed. One kernel reads them all."""
    return -dtype.itemsize if dtype.kind == "i" else dtype.itemsize


@inline
def _read(groups: Any, index: Int) -> Int:
    address = groups.address + index * abs(groups.item)
    if groups.item == -4:
        value = _load_int32(address)
    elif abs(groups.item) == 8:
        value = _load_int64(address)
    elif groups.item == 4:
        value = _load_uint32(address)
    elif abs(groups.item) == 2:
        value = _load_int16(address) if groups.item < 0 else _load_uint16(address)
    else:
        value = _load_int8(address) if groups.item < 0 else _load_uint8(address)
    return i32(min(max(value, 0), groups.rows))


@inline
def _add_rows(a: Int, b: Int, limit: Int) -> Int:
    return i32(a + minimum(b, limit - a))


@inline
def _end_row(groups: Any, expert: Int, start: Int) -> Int:
    if groups.address == 0:
        return groups.rows
    value = _read(groups, expert + 1 - groups.are_counts)
    return _add_rows(start, value, groups.rows) if groups.are_counts else maximum(start, value)


@inline
def _running_sum(value: Int, lane: Int, limit: Int) -> Int:
    """The sum over this lane and those below it, up to `limit`."""
    for level in range(5):
        below = from_lower_lane(value, 1 << level)
        value = _add_rows(value, below, limit) if lane >= 1 << level else value
    return value


@inline
def _down_panels(index: Int, columns: Int, height: Int, end: Int) -> Int:
    """Reorders the tiles of each panel that lies wholly before `end`."""
    start = i32(quotient(index, columns * height) * columns * height)
    column = quotient(index - start, height)
    band = index - start - column * height
    return i32(start + band * columns + column) if start + columns * height <= end else index


@functools.cache
def scheduler(
    tokens: int, step: int, most_strips: int, narrows_tail: bool = True
) -> tuple[Callable[..., Any], Callable[..., Work]]:
    """`plan = survey(groups, strips, blocks, lane)`, then `locate(groups, strips, plan, index, panel)`.

    Bands have at most `tokens` rows, and all but an expert's last have a multiple of `step`.
    """

    @inline
    def survey(groups: Any, strips: Int, blocks: Int, lane: Int) -> tuple[Survey, Tail, Int]:
        run = pieces(groups.experts, 32)
        first = minimum(lane * run, groups.experts)
        last = minimum(first + run, groups.experts)
        first_row = i32(0)
        if groups.are_counts:
            for expert in range(first, last):
                first_row = _end_row(groups, expert, first_row)
            through = from_lower_lane(_running_sum(first_row, lane, groups.rows), 1)
            first_row = through if lane else i32(0)
        elif groups.address:
            first_row = _read(groups, first)
        row, bands = first_row, i32(0)
        for expert in range(first, last):
            end = _end_row(groups, expert, row)
            row, bands = end, i32(bands + pieces(end - row, tokens))
        columns = pieces(strips, most_strips)
        # Offsets that overlap could count more tiles than 32 bits hold.
        most_bands = quotient(1 << 30, columns)
        bands = minimum(bands, most_bands)
        through = _running_sum(bands, lane, most_bands)
        total = from_lane(through, 31)
        return Survey(run, first_row, i32(through - bands), through), plan_tail(total, strips, blocks), total

    @inline
    def plan_tail(bands: Int, strips: Int, blocks: Int) -> Tail:
        columns = pieces(strips, most_strips)
        index = i32(quotient(bands * columns, blocks) * blocks)
        band = quotient(index, columns)
        strip = i32((index - band * columns) * most_strips)
        narrowest = i32(most_strips)
        for width in range(most_strips - 1 if narrows_tail else 0, 0, -1):
            if pieces(strips - strip, width) + (bands - band - 1) * pieces(strips, width) <= blocks:
                narrowest = i32(width)
        return Tail(index, band, strip, narrowest)

    @inline
    def locate(groups: Any, strips: Int, plan: Any, index: Int, panel: Int) -> Work:
        lanes, tail, bands = plan
        band, first_strip, width = i32(0), i32(0), i32(most_strips)
        if index >= tail.start:
            index, band, width = i32(index - tail.start), tail.band, tail.strips
            in_first_band = pieces(strips - tail.strip, width)
            if index < in_first_band:
                first_strip = tail.strip
            else:
                index, band = i32(index - in_first_band), i32(band + 1)
        elif panel > 1:
            index = _down_panels(index, pieces(strips, most_strips), panel, tail.start)
        columns = pieces(strips, width)
        further = quotient(index, columns)
        band, strip = i32(band + further), i32(first_strip + (index - further * columns) * width)
        expert, row, rows, only_band = find_band(groups, lanes, band) if band < bands else _NO_BAND
        return Work(expert, row, rows, strip, minimum(width, strips - strip), only_band)

    @inline
    def find_band(groups: Any, lanes: Any, band: Int) -> tuple[Int, Int, Int, Int]:
        owner = warp_sum(i32(lanes.bands_through <= band))
        expert, row = i32(owner * lanes.run), from_lane(lanes.first_row, owner)
        skip = i32(band - from_lane(lanes.bands_before, owner))
        while expert < groups.experts:
            count = i32(_end_row(groups, expert, row) - row)
            bands = pieces(count, tokens)
            if skip < bands:
                size = pieces(count, bands * step) * step
                return expert, i32(row + skip * size), minimum(size, count - skip * size), i32(bands == 1)
            expert, row, skip = i32(expert + 1), i32(row + count), i32(skip - bands)
        return _NO_BAND

    return survey, locate
