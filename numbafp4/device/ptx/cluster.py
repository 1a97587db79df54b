"""Clusters: neighbouring blocks that run together, and can reach each other's shared memory."""

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.ptx.architectures import FROM_HOPPER
from numbafp4.device.ptx.assembly import B32, instruction
from numbafp4.device.ptx.asynchronous import land
from numbafp4.device.ptx.machine import current_thread


@instruction("mov.u32 $0, %cluster_ctarank;", gives=B32, on=FROM_HOPPER, pure=True)
def cluster_rank() -> Int:
    """Return the block's number in its cluster."""
    block = current_thread.get().block
    return i32(block.cluster.index(block))


@instruction(
    "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
    on=FROM_HOPPER,
)
def sync_cluster() -> None:
    """Wait for every thread of the cluster that has not ended. Each can then use the others' barriers."""
    thread = current_thread.get()
    thread.cluster_syncs += 1
    thread.stores.clear()
    late = [other for block in thread.block.cluster for other in block.threads]

    def have_all_come() -> bool:
        while late and (late[-1].has_ended or late[-1].cluster_syncs >= thread.cluster_syncs):
            late.pop()
        return not late

    thread.wait_until(have_all_come, "the cluster")


@instruction(
    "{ .reg .pred p; .reg .b32 remote; setp.lt.s32 p, $1, 2; @p mapa.shared::cluster.u32 remote, $0, $1; "
    "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }",
    takes=(B32, B32),
    on=FROM_HOPPER,
)
def barrier_arrive_in_pair(barrier: Int, block: Int) -> None:
    """Arrive at that barrier in block 0 or 1 of the cluster. A higher number does nothing."""
    if block < 2:
        current_thread.get().block.cluster[block].barrier(int(barrier)).update(1, 0)


@instruction("mapa.shared::cluster.u32 $0, $1, $2;", takes=(B32, B32), gives=B32, on=FROM_HOPPER, pure=True)
def in_block(address: Int, rank: Int) -> Int:
    """Return the address by which `send_words` reaches that place in a block of the cluster."""
    return i32(rank << 24 | address)


@instruction(
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$0], {$1, $2, $3, $4}, [$5];",
    takes=(B32, B32 * 4, B32),
    on=FROM_HOPPER,
)
def send_words(target: Int, words: tuple, barrier: Int) -> None:
    """Store four words in a block of the cluster, and count their bytes on a barrier there."""
    block, place = current_thread.get().block.cluster[target >> 24], (1 << 24) - 1
    land(block, target & place, np.array(words, np.int32).view(np.uint8), barrier & place)
