"""The grouped GEMM for Hopper: TMA, wgmma, warp specialisation and a persistent grid.

producer warp                  pipeline (a ring of stages)       consumer warpgroups, 64 channels each
scheduler: the next tile  -->  its record                   -->  epilogue: aim
loaders: start copies     -->  x and packed weights         -->  mainloop: decode, then wgmma
(three more warps)        -->  scales that change along K   -->  epilogue: add the bias and store
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.compat import import_cuda
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx.cluster import sync_cluster
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.ptx.mma import BF16
from numbafp4.device.ptx.warp import from_lane, sync_threads, sync_warp, thread_index
from numbafp4.device.specialise import device, registers, unrolled
from numbafp4.kernels.gemm.epilogues import TileWriter
from numbafp4.kernels.gemm.loaders import runs_for
from numbafp4.kernels.gemm.mma import Accumulators, Wgmma
from numbafp4.kernels.gemm.pipeline import Pipeline, Slot, first_slot
from numbafp4.kernels.gemm.plan import Parts
from numbafp4.kernels.gemm.problem import WARPGROUP, Params, Problem, Role, Work, k_share
from numbafp4.kernels.gemm.sm90_mainloop import (
    Mainloop,
    OverlappingMainloop,
    PrefetchingMainloop,
    Promoter,
    StreamingMainloop,
)
from numbafp4.kernels.gemm.sm90_producer import Producer
from numbafp4.kernels.gemm.sm90_tiles import Sm90Tile, candidates
from numbafp4.kernels.gemm.sm90_w4a8 import Stash, W4A8Mainloop
from numbafp4.kernels.gemm.split_k import ClusterSplitK, SplitK
from numbafp4.kernels.gemm.staging import BOX_ROWS, StagedWriter
from numbafp4.kernels.grid import udiv
from numbafp4.runtime.kernel import LaunchConfig

cuda = import_cuda()


@cuda.jit
def sm90_gemm(spec: "Sm90Gemm", params: Params) -> None:
    tile, producer, thread = spec.tile, spec.producer, thread_index()
    warpgroup = from_lane(thread >> 7, 0)  # read from one lane, so that the compiler knows it is uniform
    if spec.cluster_split_k:
        spec.cluster_split_k.initialise(thread)
    spec.pipeline.initialise(thread)
    if not spec.parts.gathers_rows and thread == WARPGROUP * tile.consumers:
        tma.prefetch_tensor_map(params.x.matrix)
    sync_threads(0, tile.threads)
    if tile.cluster > 1:
        sync_cluster()
    if warpgroup == tile.consumers:
        if tile.moves_registers(spec.parts):
            tma.set_registers(tile.even_registers, tile.producer_registers(spec.parts))()
        warp = from_lane(thread >> 5 & 3, 0)
        if warp < producer.warps:
            slot = producer.run(params, warp, i32(thread & 31))
            if warp == 0:
                producer.announce_end(slot)
    else:
        if tile.moves_registers(spec.parts):
            tma.set_registers(tile.even_registers, tile.consumer_registers(spec.parts))()
        tma.wait_for_earlier_kernels()
        tma.admit_next_kernel()
        split = udiv(warpgroup, tile.n_blocks) if tile.split_k > 1 else i32(0)
        spec.consume(params, Role(i32(warpgroup - split * tile.n_blocks), split, i32(thread & 127)))


@dataclass(frozen=True)
class Sm90Gemm:
    """The kernel's spec. Its parts follow from these two fields."""

    tile: Sm90Tile
    parts: Parts

    @device
    def consume(self, params: Params, role: Role) -> None:
        """Multiply this warpgroup's n_block of each tile that the producer announces."""
        epilogue, problem, slot = self.epilogue, params.problem, first_slot()
        acc = registers(self.acc.count, self.acc.dtype)
        header = load_words("global", 1)(params.weights)[0] if self.special_mainloop else 0
        while True:
            work = self.pipeline.next_work(slot, problem)
            if work.rows == 0:
                break
            if role.n_block >= work.n_blocks:
                if self.tile.is_serial:
                    for split in range(problem.splits):
                        slot = self.skip_tile(k_share(work, split, problem.splits, 1), role, slot)
                else:
                    slot = self.skip_tile(work, role, slot)
                continue
            target = epilogue.aim(params, work, role.n_block, role.thread)
            held = () if self.is_short_of_registers else self.writer.token_scales(params, work, role.thread)
            if self.tile.is_serial:
                slot = self.sum_in_turn(problem, work, role, slot, header, acc)
            else:
                slot = self.sum_range(work, role, slot, header, acc)
            has_sums = self.reduce(acc, role, problem.splits)
            if self.is_short_of_registers:  # the loop had none to keep these in
                target = epilogue.aim(params, work, role.n_block, role.thread)
            scales = (
                self.writer.token_scales(params, work, role.thread) if self.is_short_of_registers else held
            )
            if has_sums:
                self.writer.write(params, work, target, role, scales, acc, 0)
            sync_warp()  # proves convergence after guarded stores, which keeps the slot in uniform registers
        if self.is_staged:
            tma.wait_for_stores()

    @device
    def reduce(self, acc: Any, role: Role, splits: Int) -> bool:
        """Add up the ranges of K, from first to last. Say whether this warp then has the totals."""
        if self.cluster_split_k and splits > 1:
            return self.cluster_split_k.reduce(acc, role, splits)
        if self.tile.split_k > 1:
            self.split_k.reduce(acc, role)
        return role.split == 0

    @device
    def sum_range(self, work: Work, role: Role, slot: Slot, has_special_values: Int, acc: Any) -> Slot:
        if self.special_mainloop and from_lane(has_special_values, 0):
            return self.special_mainloop.run(work, role, slot, acc)
        return self.mainloop.run(work, role, slot, acc)

    @device
    def sum_in_turn(
        self, problem: Problem, work: Work, role: Role, slot: Slot, header: Int, totals: Any
    ) -> Slot:
        """Sum the ranges of K one after another, to the same bits as a cluster does side by side."""
        acc = registers(self.acc.count, self.acc.dtype)
        self.acc.clear(totals)
        for split in range(problem.splits):
            slot = self.sum_range(k_share(work, split, problem.splits, 1), role, slot, header, acc)
            for i in unrolled(self.acc.count):
                totals[i] += acc[i]
        return slot

    @device
    def skip_tile(self, work: Work, role: Role, slot: Slot) -> Slot:
        """Keep the ring turning through a tile that is too narrow to have work for this warpgroup."""
        remaining = i32(work.k_end - work.k_start)
        while remaining > 0:
            self.pipeline.wait(slot)
            self.pipeline.release(slot, role.thread)
            remaining, slot = i32(remaining - self.tile.k_tiles), self.pipeline.advance(slot)
        return slot

    def alternatives(self, architecture: str, batch_invariant: bool) -> list["Sm90Gemm"]:
        """Return the specs that other sizes of the same product can be given."""
        return [type(self)(tile, self.parts) for tile in candidates(self.parts, batch_invariant)]

    @property
    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(self.tile.threads, self.tile.shared_bytes, self.tile.resident_blocks, True)

    @property
    def is_short_of_registers(self) -> bool:
        return bool(self.parts.promotion) or self.tile.is_serial

    @property
    def is_staged(self) -> bool:
        return self.tile.stages_output and self.parts.has_aligned_rows

    @property
    def epilogue(self) -> Any:
        return (
            dataclasses.replace(self.parts.epilogue, is_staged=True)
            if self.is_staged
            else self.parts.epilogue
        )

    @property
    def output_box(self) -> tuple[int, int]:
        """The rows and the bytes of a row that TMA stores at once."""
        return BOX_ROWS, self.epilogue.row_bytes

    @functools.cached_property
    def producer(self) -> Producer:
        return Producer(self.tile, self.parts)

    @property
    def x(self) -> Any:
        return self.producer.x

    @property
    def pipeline(self) -> Pipeline:
        return self.producer.pipeline

    @property
    def acc(self) -> Accumulators:
        return Accumulators(self.tile.m // 2, self.parts.decoder.types.is_integer)

    @property
    def mainloop(self) -> Any:
        tile, producer, decoder, promotion = (
            self.tile,
            self.producer,
            self.parts.decoder,
            self.parts.promotion,
        )
        mma = Wgmma(decoder.types, tile.widths, bool(promotion) or decoder.uses_bases)
        promoter = Promoter(tile.m, producer.channel_scales, producer.token_scales) if promotion else None
        kind = Mainloop
        if tile.streams:
            kind = StreamingMainloop
        elif tile.decodes_ahead:
            kind = OverlappingMainloop
        elif decoder.types != BF16 and not decoder.uses_bases and tile.k_tiles == 1:
            kind = PrefetchingMainloop
        loop = kind(
            self.pipeline, producer.regions[0], producer.regions[1], producer.weights, mma, self.acc, promoter
        )
        if not decoder.uses_bases:
            return loop
        stash = Stash(self.acc.count, tile.scratch_start, self.is_staged)
        return W4A8Mainloop(loop, producer.channel_scales, stash)

    @property
    def special_mainloop(self) -> Mainloop | None:
        """Models rarely have special values, so the plainest loop and one width are enough for them."""
        if (decoder := self.parts.decoder.for_special_values) is None:
            return None
        usual, weights = self.mainloop, runs_for(decoder, self.parts.epilogue.halves)
        mma = dataclasses.replace(usual.mma, widths=self.tile.widths[-1:])
        return Mainloop(self.pipeline, usual.x, usual.w, weights, mma, self.acc, usual.promoter)

    @property
    def split_k(self) -> SplitK:
        return SplitK(self.tile.split_k, self.acc, self.tile.ring_bytes)

    @property
    def cluster_split_k(self) -> ClusterSplitK | None:
        return ClusterSplitK(self.acc, self.tile) if self.tile.most_splits > 1 else None

    @property
    def writer(self) -> TileWriter:
        fields = self.epilogue, self.tile.m, self.parts.has_token_scales
        return StagedWriter(*fields, self.tile.scratch_start) if self.is_staged else TileWriter(*fields)
