"""What the parts of a tensor-core kernel are told: about the call, the tile in hand and the thread."""

from typing import Annotated, Any, NamedTuple

from numba import int32

from numbafp4.arithmetic.primitives import Int, i32, minimum
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import ATOM_N
from numbafp4.kernels.grid import udiv
from numbafp4.runtime.kernel import Address

WARPGROUP = 128


class Problem(NamedTuple):
    """The sizes of a product, and which rows each expert has."""

    groups: Address  # counts or offsets; None gives the one expert every row
    group_item: int32  # their dtype's size, 4 or 8, negated if it is signed, so that one kernel reads all
    has_counts: int32
    experts: int32
    rows: int32
    n: int32
    n_blocks: int32
    k_atoms: int32  # that are stored
    k_tiles: int32
    group_m: int32  # m_blocks that tiles go down before they move along N
    splits: int32 = 1  # shares of K that are summed apart, and then added in order


class Fp32Scales(NamedTuple):
    """The float32 scales of both operands. Steps count items, and are 0 where one span covers K."""

    channels: Address  # [experts, spans, channels]
    expert_step: int32
    channel_span_step: int32
    tokens: Address
    token_step: int32
    token_span_step: int32


class Params(NamedTuple):
    """These change from call to call. The loader of `x` and the epilogue say what they need."""

    x: Annotated[Any, "x.params"]
    weights: Address
    problem: Problem
    scales: Fp32Scales
    out: Annotated[Any, "epilogue.params"]


class Work(NamedTuple):
    """One tile of the output, and the k_tiles to sum for it. With no `rows`, there is no more work."""

    expert: Int
    row: Int
    rows: Int
    n_block: Int
    n_blocks: Int
    k_start: Int
    k_end: Int
    is_read_once: Int  # 1 if no other tile reads these weights


class Role(NamedTuple):
    """A thread's place. Warpgroups that differ only in `split` share out the k_tiles of the same sums."""

    n_block: Int
    split: Int
    thread: Int


@inline
def k_cut(work: Work, way: Int, ways: Int) -> Int:
    """Return where one of `ways` ranges of the k_tiles starts. The first few are longer by one."""
    size = i32(work.k_end - work.k_start)
    least = udiv(size, ways)
    return i32(work.k_start + way * least + minimum(way, size - least * ways))


@inline
def k_share(work: Work, split: Int, splits: Int, ways_each: int) -> Work:
    """Return the tile with one of `splits` runs of ranges, which may be empty."""
    first, ways = i32(split * ways_each), i32(splits * ways_each)
    start, end = k_cut(work, first, ways), k_cut(work, i32(first + ways_each), ways)
    return Work(work.expert, work.row, work.rows, work.n_block, work.n_blocks, start, end, work.is_read_once)


@inline
def seat(thread: Int, halves: int) -> tuple[Int, Int]:
    """Return the half of N that a warpgroup's thread reads, and its number among that half's readers.

    With two `halves`, lanes 0 to 15 read the first and lanes 16 to 31 the same channels of the second.
    So SwiGLU joins a gate and its partner with a shuffle, and one prepared layout serves every use.
    """
    if halves == 1:
        return i32(0), i32(thread)
    return i32(thread >> 4 & 1), i32(thread >> 5 << 4 | thread & 15)


@inline
def own_channels(n: Int, n_block: Int, thread: Int, halves: int) -> tuple[Int, Int]:
    """Return the first of a thread's two columns in its half of N, and a channel that is safe to read."""
    (half, reader), columns = seat(thread, halves), n >> halves - 1
    column = i32(n_block * (ATOM_N // halves) + (reader >> 2) * 2)
    return column, i32(minimum(column, columns - 1 & -2) + half * columns)
