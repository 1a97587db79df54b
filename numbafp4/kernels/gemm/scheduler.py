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

from numbafp4.arithmetic.primitives import Int, i32, maximum, minimum
from numbafp4.device.ptx.memory import load_integer
from numbafp4.device.ptx.warp import from_lane, from_lower_lane, warp_sum
from numbafp4.device.specialise import device, inline
from numbafp4.kernels.gemm.problem import Problem, Work
from numbafp4.kernels.grid import ceil_udiv, udiv

_NO_M_BLOCK = (np.int32(0),) * 4


class Survey(NamedTuple):
    """Each lane's run of neighbouring experts, and where it starts among the rows and the m_blocks."""

    experts: Int
    first_row: Int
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
    run = ceil_udiv(problem.experts, 32)
    first = minimum(lane * run, problem.experts)
    last = minimum(first + run, problem.experts)
    first_row = i32(0)
    if problem.has_counts:
        for expert in range(first, last):
            first_row = _end_row(problem, expert, first_row)
        through = from_lower_lane(_running_sum(first_row, lane, problem.rows), 1)
        first_row = through if lane else i32(0)
    elif problem.groups:
        first_row = _read_group(problem, first)
    row, own = first_row, i32(0)
    for expert in range(first, last):
        end = _end_row(problem, expert, row)
        row, own = end, i32(own + ceil_udiv(end - row, m))
    # Offsets that overlap could count more tiles than 32 bits hold.
    most = udiv(1 << 30, ceil_udiv(problem.n_blocks, n_blocks))
    own = minimum(own, most)
    through = _running_sum(own, lane, most)
    return Survey(run, first_row, i32(through - own), through, from_lane(through, 31))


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
    exists = m_block < survey.m_blocks
    expert, row, rows, is_alone = (
        _find_m_block(problem, survey, m_block, m, m_step) if exists else _NO_M_BLOCK
    )
    n_blocks = minimum(width, problem.n_blocks - n_block)
    return Work(expert, row, rows, n_block, n_blocks, i32(0), problem.k_tiles, is_alone)


@inline
def _down_groups(index: Int, columns: Int, group_m: Int, end: Int) -> Int:
    """Reorder the tiles of each group of m_blocks that lies wholly before `end`."""
    start = i32(udiv(index, columns * group_m) * columns * group_m)
    column = udiv(index - start, group_m)
    m_block = index - start - column * group_m
    return i32(start + m_block * columns + column) if start + columns * group_m <= end else index


@inline
def _find_m_block(problem: Problem, survey: Survey, m_block: Int, m: int, m_step: int) -> tuple:
    """Return its expert, first row and rows, and whether it is its expert's only one."""
    owner = warp_sum(i32(survey.m_blocks_through <= m_block))
    expert, row = i32(owner * survey.experts), from_lane(survey.first_row, owner)
    skip = i32(m_block - from_lane(survey.m_blocks_before, owner))
    while expert < problem.experts:
        count = i32(_end_row(problem, expert, row) - row)
        m_blocks = ceil_udiv(count, m)
        if skip < m_blocks:
            size = ceil_udiv(count, m_blocks * m_step) * m_step
            return expert, i32(row + skip * size), minimum(size, count - skip * size), i32(m_blocks == 1)
        expert, row, skip = i32(expert + 1), i32(row + count), i32(skip - m_blocks)
    return _NO_M_BLOCK


@inline
def _end_row(problem: Problem, expert: Int, start: Int) -> Int:
    if problem.groups == 0:
        return problem.rows
    value = _read_group(problem, expert + 1 - problem.has_counts)
    return _add_rows(start, value, problem.rows) if problem.has_counts else maximum(start, value)


@inline
def _read_group(problem: Problem, index: Int) -> Int:
    item = problem.group_item
    address = problem.groups + index * abs(item)
    if item == -4:
        value = load_integer("int32")(address)
    elif abs(item) == 8:
        value = load_integer("int64")(address)
    elif item == 4:
        value = load_integer("uint32")(address)
    elif abs(item) == 2:
        value = load_integer("int16")(address) if item < 0 else load_integer("uint16")(address)
    else:
        value = load_integer("int8")(address) if item < 0 else load_integer("uint8")(address)
    return i32(min(max(value, 0), problem.rows))


@inline
def _add_rows(a: Int, b: Int, limit: Int) -> Int:
    return i32(a + minimum(b, limit - a))


@inline
def _running_sum(value: Int, lane: Int, limit: Int) -> Int:
    """Sum over this lane and those below it, up to `limit`."""
    for level in range(5):
        below = from_lower_lane(value, 1 << level)
        value = _add_rows(value, below, limit) if lane >= 1 << level else value
    return value
