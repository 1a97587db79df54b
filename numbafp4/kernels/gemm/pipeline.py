"""Hopper's ring of stages in shared memory, through which the producer feeds the consumers.

    one stage:  | x | weights | channel scales | token scales | work | full | empty |

A stage's `full` barrier completes when its copies have landed, and its `empty` barrier when every consumer
has finished with it. In a cluster each producer writes to both rings, so `empty` waits for both's consumers.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numbafp4.arithmetic.primitives import Int, i32, select
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx import cluster
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.warp import block_index, from_lane, sync_warp
from numbafp4.device.specialise import device, inline
from numbafp4.kernels.gemm.problem import WARPGROUP, Problem, Work, k_cut, k_share
from numbafp4.kernels.gemm.sm90_tiles import Sm90Tile
from numbafp4.kernels.grid import udiv


class Slot(NamedTuple):
    """A place in the pipeline: a stage's address, and a phase that flips on each lap."""

    stage: Int
    phase: Int


@inline
def first_slot() -> Slot:
    return Slot(shared_base(), i32(0))


@dataclass(frozen=True)
class Region:
    """One operand's share of every stage, with `k_tile_bytes` for each k_tile there."""

    offset: int
    k_tile_bytes: int

    @device
    def address(self, slot: Slot, k_tile: Int) -> Int:
        return i32(slot.stage + self.offset + k_tile * self.k_tile_bytes)


@dataclass(frozen=True)
class Pipeline:
    tile: Sm90Tile
    producers: int  # threads that arrive at a `full` barrier

    @device
    def full(self, slot: Slot) -> Int:
        return i32(slot.stage + (self.tile.operand_bytes + 16))

    @device
    def empty(self, slot: Slot) -> Int:
        return i32(slot.stage + (self.tile.operand_bytes + 24))

    @device
    def initialise(self, thread: Int) -> None:
        tile = self.tile
        if thread < tile.stages:
            slot = Slot(i32(shared_base() + thread * tile.stage_bytes), i32(0))
            tma.barrier_init(self.full(slot), self.producers)
            tma.barrier_init(self.empty(slot), tile.consumers * (WARPGROUP + 4 * (tile.cluster - 1)))
            tma.fence_async_proxy()

    @device
    def advance(self, slot: Slot) -> Slot:
        size = self.tile.stage_bytes
        wraps = slot.stage == i32(shared_base() + (self.tile.stages - 1) * size)
        return Slot(i32(select(wraps, shared_base(), slot.stage + size)), i32(slot.phase ^ wraps))

    @device
    def acquire(self, slot: Slot) -> None:
        """Wait until the consumers have released the stage. On the first lap it is free."""
        tma.barrier_wait(self.empty(slot), slot.phase ^ 1)

    @device
    def wait(self, slot: Slot) -> None:
        tma.barrier_wait(self.full(slot), slot.phase)

    @device
    def release(self, slot: Slot, thread: Int) -> None:
        """Each thread speaks for its own loads, so that racecheck can follow them.

        The partner overwrites only what multiplies read, and for those one lane of each warp can speak.
        """
        tma.barrier_arrive(self.empty(slot))
        if self.tile.cluster > 1:
            sync_warp()
            cluster.barrier_arrive_in_pair(self.empty(slot), i32(2 * (thread & 31) + (~block_index() & 1)))

    @device
    def announce(self, slot: Slot, work: Work) -> None:
        """Record the tile that starts in this stage, so that consumers need no scheduler of their own."""
        record = work.expert, work.row, work.n_block, i32(work.rows << 8 | work.n_blocks)
        store_words("shared", 4)(slot.stage + self.tile.operand_bytes, record)

    @device
    def next_work(self, slot: Slot, problem: Problem) -> Work:
        self.wait(slot)
        expert, row, n_block, shape = load_words("shared", 4)(slot.stage + self.tile.operand_bytes)
        # Read from one lane, so that the compiler knows that the warp agrees on each branch.
        rows, n_blocks = from_lane(shape >> 8, 0), from_lane(shape & 0xFF, 0)
        work = Work(expert, row, rows, n_block, n_blocks, i32(0), problem.k_tiles, i32(0))
        return self.own_k(work, problem) if self.tile.most_splits > 1 else work

    @device
    def own_k(self, work: Work, problem: Problem) -> Work:
        if problem.splits == 1:  # dividing would cost short tiles up to a tenth of their time
            return work
        return k_share(work, cluster.cluster_rank(), problem.splits, self.tile.split_k)

    @device
    def k_tile_at(self, work: Work, first: Int, index: int) -> Int:
        """Return one of a stage's k_tiles, which come from the ranges of `split_k` in turn.

        `first` is `work.k_start` plus all that earlier stages held.
        """
        ways = self.tile.split_k
        if ways == 1:
            return i32(first + index)
        return i32(k_cut(work, index % ways, ways) + udiv(first - work.k_start, ways) + index // ways)
