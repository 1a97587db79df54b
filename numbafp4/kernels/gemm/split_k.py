"""Adding up sums that were split along K, in a fixed order: within a block, or within a cluster."""

from dataclasses import dataclass
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx.cluster import cluster_rank, in_block, send_words, sync_cluster
from numbafp4.device.ptx.memory import shared_base, store_words
from numbafp4.device.ptx.warp import from_lane, sync_threads
from numbafp4.device.specialise import device, unrolled
from numbafp4.kernels.gemm.mma import Accumulators
from numbafp4.kernels.gemm.problem import WARPGROUP, Role
from numbafp4.kernels.gemm.sm90_tiles import Sm90Tile
from numbafp4.kernels.grid import udiv

# Four sums of each thread.
_GROUP_BYTES, _WARP_GROUP_BYTES = 16 * WARPGROUP, 16 * 32


@dataclass(frozen=True)
class SplitK:
    """Adds the sums of `ways` warpgroups into the first's, through shared memory."""

    ways: int
    acc: Accumulators
    offset: int

    @device
    def reduce(self, acc: Any, role: Role) -> None:
        groups = self.acc.count // 4
        split_bytes = groups * _GROUP_BYTES
        start = i32(
            shared_base() + self.offset + role.n_block * (self.ways - 1) * split_bytes + 16 * role.thread
        )
        if role.split:
            own = i32(start + (role.split - 1) * split_bytes)
            for group in unrolled(groups):
                store_words("shared", 4)(own + group * _GROUP_BYTES, self.acc.words(acc, group))
        sync_threads(1 + role.n_block, WARPGROUP * self.ways)
        if not role.split:
            for other in range(self.ways - 1):
                self.acc.add_from_shared(acc, i32(start + other * split_bytes), _GROUP_BYTES)
        sync_threads(1 + role.n_block, WARPGROUP * self.ways)  # before the next tile's sums overwrite these


@dataclass(frozen=True)
class ClusterSplitK:
    """Adds the sums of a cluster's blocks, which have the same tile and their own ranges of K.

    The blocks own the tile's warps in turn. Every block sends a warp's sums to their owner, into the ring
    that it has finished with, so no global memory or lock is needed. A cluster can do only one such tile.
    """

    acc: Accumulators
    tile: Sm90Tile

    @device
    def barrier(self, warp: Int) -> Int:
        return i32(shared_base() + self.tile.barriers_start + 8 * warp)

    @device
    def place(self, index: Int, lane: Int) -> Int:
        """Return room for a warp's sums. It lies between the stages' mbarriers, which are still live."""
        tile, stage = self.tile, udiv(index, self.tile.warps_in_a_stage)
        within = (index - stage * tile.warps_in_a_stage) * (self.acc.count // 4 * _WARP_GROUP_BYTES)
        return i32(shared_base() + stage * tile.stage_bytes + within + 16 * lane)

    @device
    def initialise(self, thread: Int) -> None:
        """The second warp does this, while the first initialises the pipeline."""
        if 32 <= thread < 32 + 4 * self.tile.n_blocks:
            tma.barrier_init(self.barrier(i32(thread - 32)), 1)
            # The fence also keeps this a branch. racecheck misreads the predicate that would replace it.
            tma.fence_async_proxy()

    @device
    def reduce(self, acc: Any, role: Role, splits: Int) -> bool:
        """Say whether this warp now has the totals."""
        warp_bytes = self.acc.count // 4 * _WARP_GROUP_BYTES
        warp, lane = from_lane(i32(4 * role.n_block + (role.thread >> 5)), 0), role.thread & 31
        turn, ways = udiv(warp, splits), i32(splits * self.tile.split_k)
        owner, first, barrier = i32(warp - turn * splits), i32(turn * ways), self.barrier(warp)
        sync_cluster()  # a thread that arrives has used all that it loaded, so every ring is then free
        place = self.place(i32(first + cluster_rank() * self.tile.split_k + role.split), lane)
        target, signal = in_block(place, owner), in_block(barrier, owner)
        for group in unrolled(self.acc.count // 4):
            send_words(target + group * _WARP_GROUP_BYTES, self.acc.words(acc, group), signal)
        if owner != cluster_rank() or role.split:
            return False
        if tma.elected():
            tma.barrier_expect(barrier, ways * warp_bytes)
        tma.barrier_wait(barrier, 0)
        self.acc.clear(acc)
        for way in range(ways):
            self.acc.add_from_shared(acc, self.place(first + way, lane), _WARP_GROUP_BYTES)
        return True
