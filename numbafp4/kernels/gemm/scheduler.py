"""Finding tiles on the device, from counts or offsets, with one warp and no table.

Each expert's rows are cut into m_blocks of nearly equal size. A tile is an m_block by a few n_blocks, and
thread blocks take tiles in turn, along N first, so that those running together share operands in L2:

    m_block 0   | 0 | 1 | 2 | 3 |       with 6 thread blocks, tiles 0 to 11 fill two waves;
    m_block 1   | 4 | 5 | 0 | 1 |       the rest would leave some idle,
    m_block 2   | 2 | 3 | 4 | 5 |       so that tail is cut into narrower tiles
    m_block 3   |0 |1 |2 |3 |4 |5|

Where N is so wide that a wave would lie along one or two m_blocks, tiles go down `group_m` of them first.
Every value that is read from the device is clamped to the rows that exist.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32, maximum, minimum, select
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.ptx.warp import from_lane, from_lower_lane, thread_index, warp_sum
from numbafp4.device.ptx.words import advanced
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.kernels.gemm.problem import Problem, Work
from numbafp4.kernels.grid import ceil_udiv, udiv

_NO_EXPERT = (np.int32(0),) * 4
_BATCH = 4


class Survey(NamedTuple):
    """Each lane's run of neighbouring experts, and where it starts among the rows and the m_blocks."""

    experts: Int
    first_row: Int  # if there are counts
    m_blocks_before: Int
    m_blocks_through: Int
    m_blocks: Int  # of all lanes


class Tail(NamedTuple):
    """Says where the last, partial wave starts, and the n_blocks in each of its tiles."""

    start: Int
    m_block: Int
    n_block: Int
    n_blocks: Int


@dataclass(frozen=True)
class GroupedScheduler:
    """Hands out tiles of at most `m` rows by `n_blocks`. Every lane of a warp must call its methods.

    The work is in plain functions, which Numba compiles once for all tiles.
    """

    m: int
    m_step: int  # all of an expert's m_blocks but the last have a multiple of this many rows
    n_blocks: int
    least_n_blocks: int  # of a tile in the tail

    @device
    def start(self, problem: Problem, takers: Int, lane: Int) -> tuple[Survey, Tail]:
        """Count the tiles that `takers` thread blocks will share."""
        survey = _survey(problem, self.m, self.n_blocks, lane)
        return survey, _tail(problem.n_blocks, survey.m_blocks, self.n_blocks, self.least_n_blocks, takers)

    @device
    def work(self, problem: Problem, survey: Survey, tail: Tail, index: Int) -> Work:
        return _work(problem, survey, tail, index, self.m, self.m_step, self.n_blocks)


@inline
def _survey(problem: Problem, m: int, n_blocks: int, lane: Int) -> Survey:
    # Offsets that overlap could count more tiles than 32 bits hold.
    most, zero = udiv(1 << 30, ceil_udiv(problem.n_blocks, n_blocks)), i32(0)
    if problem.groups == 0:
        return Survey(zero, zero, zero, zero, minimum(ceil_udiv(problem.rows, m), most))
    run, first_row = ceil_udiv(problem.experts, 32), zero
    first, last = minimum(lane * run, problem.experts), minimum((lane + 1) * run, problem.experts)
    while True:
        rows, own = _count_run(problem, first, last, m, i32(problem.rows - first_row))
        if not problem.has_counts:
            break
        through = _running_sum(rows, lane, problem.rows + 1, 32)
        below = minimum(from_lower_lane(through, 1), problem.rows)
        first_row = below if lane else zero
        if from_lane(through, 31) <= problem.rows:  # or else count again, up to the rows that exist
            break
    own = minimum(own, most)
    through = _running_sum(own, lane, most, 32)
    return Survey(run, first_row, i32(through - own), through, from_lane(through, 31))


@inline
def _count_run(problem: Problem, first: Int, last: Int, m: int, room: Int) -> tuple[Int, Int]:
    """Return the rows and the m_blocks of some experts. Their loads go out a few at a time."""
    rows, m_blocks, batch = i32(0), i32(0), first
    while batch < last:
        ends = tuple(_end_of(problem, minimum(batch + i, last - 1)) for i in unrolled(_BATCH))
        start = _start_of(problem, batch)
        for i in unrolled(_BATCH):
            count = maximum(minimum(ends[i] - start, room - rows), 0) if i32(batch + i) < last else i32(0)
            start = i32(0) if problem.has_counts else ends[i]
            rows, m_blocks = i32(rows + count), i32(m_blocks + ceil_udiv(count, m))
        batch = i32(batch + _BATCH)
    return rows, m_blocks


@inline
def _tail(n_blocks: Int, m_blocks: Int, widest: int, least: int, takers: Int) -> Tail:
    columns = ceil_udiv(n_blocks, widest)
    index = i32(udiv(m_blocks * columns, takers) * takers)
    m_block = udiv(index, columns)
    n_block = i32((index - m_block * columns) * widest)
    narrowest = i32(widest)
    for width in range(widest - 1, least - 1, -1):
        if (
            ceil_udiv(n_blocks - n_block, width) + (m_blocks - m_block - 1) * ceil_udiv(n_blocks, width)
            <= takers
        ):
            narrowest = i32(width)
    return Tail(index, m_block, n_block, narrowest)


@inline
def _work(problem: Problem, survey: Survey, tail: Tail, index: Int, m: int, m_step: int, widest: int) -> Work:
    m_block, first_n_block, width = i32(0), i32(0), i32(widest)
    if index >= tail.start:
        index, m_block, width = i32(index - tail.start), tail.m_block, tail.n_blocks
        in_first_m_block = ceil_udiv(problem.n_blocks - tail.n_block, width)
        if index < in_first_m_block:
            first_n_block = tail.n_block
        else:
            index, m_block = i32(index - in_first_m_block), i32(m_block + 1)
    elif problem.group_m > 1:
        index = _down_groups(index, ceil_udiv(problem.n_blocks, widest), problem.group_m, tail.start)
    columns = ceil_udiv(problem.n_blocks, width)
    further = udiv(index, columns)
    m_block, n_block = i32(m_block + further), i32(first_n_block + (index - further * columns) * width)
    expert, row, count, skip = _NO_EXPERT
    if m_block < survey.m_blocks:
        expert, row, count, skip = _find_expert(problem, survey, m_block, m, i32(thread_index() & 31))
    m_blocks = maximum(ceil_udiv(count, m), 1)
    size, n_blocks = ceil_udiv(count, m_blocks * m_step) * m_step, minimum(width, problem.n_blocks - n_block)
    row, rows = i32(row + skip * size), minimum(size, count - skip * size)
    return Work(expert, row, rows, n_block, n_blocks, i32(0), problem.k_tiles, i32(m_blocks == 1))


@inline
def _down_groups(index: Int, columns: Int, group_m: Int, end: Int) -> Int:
    """Reorder the tiles of each group of m_blocks that lies wholly before `end`."""
    start = i32(udiv(index, columns * group_m) * columns * group_m)
    column = udiv(index - start, group_m)
    m_block = index - start - column * group_m
    return i32(start + m_block * columns + column) if start + columns * group_m <= end else index


@inline
def _find_expert(problem: Problem, survey: Survey, m_block: Int, m: int, lane: Int) -> tuple:
    """Return an m_block's expert, that expert's first row and rows, and its m_blocks before this one."""
    if problem.groups == 0:
        return i32(0), i32(0), problem.rows, m_block
    owner = warp_sum(i32(survey.m_blocks_through <= m_block))
    first, row = i32(owner * survey.experts), from_lane(survey.first_row, owner)
    skip, last = (
        i32(m_block - from_lane(survey.m_blocks_before, owner)),
        minimum(first + survey.experts, problem.experts),
    )
    while first < last:  # a lane takes an expert
        lanes, expert = minimum(last - first, 32), minimum(first + lane, last - 1)
        start, end = _start_of(problem, expert), _end_of(problem, expert)
        if problem.has_counts:
            end = i32(row + _running_sum(minimum(end, problem.rows - row), lane, problem.rows - row, lanes))
            below = from_lower_lane(end, 1)
            start, row = below if lane else row, from_lane(end, 31)
        count = maximum(end - start, 0)
        own = ceil_udiv(count, m)
        through = _running_sum(own, lane, 1 << 30, lanes)
        finder = warp_sum(i32(lane < lanes and through <= skip))
        if finder < lanes:
            skip = i32(skip - from_lane(i32(through - own), finder))
            return i32(first + finder), from_lane(start, finder), from_lane(count, finder), skip
        first, skip = i32(first + 32), i32(skip - from_lane(through, 31))
    return _NO_EXPERT


@inline
def _start_of(problem: Problem, expert: Int) -> Int:
    """Return an expert's first row, which counts take as 0."""
    offset = read_group(problem, expert, 0, problem.rows)
    return i32(0) if problem.has_counts else offset


@inline
def _end_of(problem: Problem, expert: Int) -> Int:
    return read_group(problem, expert + 1 - problem.has_counts, 0, problem.rows)


@inline
def read_group(problem: Problem, index: Int, if_negative: Int, most: Int) -> Int:
    """Read an item of four or eight bytes by its first and last word, which takes no branch."""
    size, load = abs(problem.group_item), load_words("global", 1)
    low, high = (
        load(advanced(problem.groups, index, size))[0],
        load(advanced(problem.groups + size - 4, index, size))[0],
    )
    is_negative, is_huge = (high < 0) & (problem.group_item != 4), (low < 0) | (high != 0) & (size == 8)
    return i32(select(is_negative, if_negative, select(is_huge, most, minimum(low, most))))


@inline
def _running_sum(value: Int, lane: Int, limit: Int, lanes: Int) -> Int:
    """Sum over this lane and those below it, up to `limit`. Only the first `lanes` get an answer."""
    distance = i32(1)
    while distance < lanes:
        below = from_lower_lane(value, distance)
        value = i32(value + minimum(below, limit - value)) if lane >= distance else value
        distance = i32(2 * distance)
    return value
