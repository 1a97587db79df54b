"""The grouped GEMM for Hopper: TMA, wgmma, warp specialisation and a persistent grid.

producer warp                  pipeline (a ring of stages)       consumer warpgroups, 64 channels each
scheduler: the next tile  -->  its record                   -->  epilogue: aim
loaders: start copies     -->  x and packed weights         -->  mainloop: decode, then wgmma
(three more warps)        -->  scales that change along K   -->  epilogue: add the bias and store
"""

import dataclasses
import itertools
from dataclasses import dataclass

from numbafp4.arithmetic.primitives import Int, i32, minimum
from numbafp4.compat import import_cuda
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx.memory import load_words, shared_base
from numbafp4.device.ptx.mma import BF16
from numbafp4.device.ptx.warp import (
    block_count,
    block_index,
    from_lane,
    sync_threads,
    sync_warp,
    thread_index,
)
from numbafp4.device.specialise import device, inline, registers, unrolled
from numbafp4.kernels.gemm.epilogues import TileWriter
from numbafp4.kernels.gemm.guesses import rounded_rows
from numbafp4.kernels.gemm.layout import ATOM_N, K_TILE_BYTES
from numbafp4.kernels.gemm.loaders import Boxes, TmaTokens, WeightRuns
from numbafp4.kernels.gemm.mma import Accumulators, SplitK, Wgmma
from numbafp4.kernels.gemm.pipeline import Pipeline, Region, Slot, first_slot
from numbafp4.kernels.gemm.plan import Parts, Plan
from numbafp4.kernels.gemm.problem import WARPGROUP, Params, Role, Work
from numbafp4.kernels.gemm.scaling import ChannelScaleLoader, TokenScaleLoader
from numbafp4.kernels.gemm.scheduler import GroupedScheduler
from numbafp4.kernels.gemm.sm90_mainloop import Mainloop, PrefetchingMainloop, Promoter
from numbafp4.kernels.gemm.sm90_tiles import (
    PRODUCER_REGISTERS,
    Sm90Tile,
    candidates,
    choose_tile,
    fitted,
    registers_needed,
)
from numbafp4.kernels.grid import udiv
from numbafp4.runtime.kernel import Kernel, LaunchConfig, TensorMap
from numbafp4.runtime.queue import Queue

cuda = import_cuda()

DESCRIPTION = "the Hopper kernel (TMA and wgmma)"


@cuda.jit
def sm90_gemm(spec: "Sm90Gemm", params: Params) -> None:
    tile, thread = spec.tile, thread_index()
    warpgroup = from_lane(thread >> 7, 0)  # read from one lane, so that the compiler knows it is uniform
    spec.pipeline.initialise(thread)
    if thread == WARPGROUP * tile.consumers:
        tma.prefetch_tensor_map(params.x.matrix)
    sync_threads(0, tile.threads)
    if tile.cluster > 1:
        tma.sync_cluster()
    tma.wait_for_earlier_kernels()
    tma.admit_next_kernel()
    if warpgroup == tile.consumers:
        if spec.moves_registers:
            tma.set_registers("dec", spec.producer_registers)()
        warp = from_lane(thread >> 5 & 3, 0)
        if warp == 0:
            spec.announce_end(spec.produce(params, 0, i32(thread & 31)))
        elif spec.token_scales:
            spec.produce(params, warp, i32(thread & 31))
    else:
        if spec.moves_registers:
            tma.set_registers("inc", tile.consumer_registers)()
        split = udiv(warpgroup, tile.n_blocks) if tile.split_k > 1 else i32(0)
        spec.consume(params, Role(i32(warpgroup - split * tile.n_blocks), split, i32(thread & 127)))


@dataclass(frozen=True)
class Sm90Gemm:
    """The kernel's spec. Its parts follow from these two fields."""

    tile: Sm90Tile
    parts: Parts

    @device
    def produce(self, params: Params, warp: Int, lane: Int) -> Slot:
        """Find this block's tiles, and send each through the pipeline."""
        cluster, slot = self.tile.cluster, first_slot()
        takers, index = udiv(block_count(), cluster), udiv(block_index(), cluster)
        survey, tail = self.scheduler.start(params.problem, takers, lane)
        while True:
            work = self.scheduler.work(params.problem, survey, tail, index)
            if work.rows <= 0:
                return slot
            work, index = own_half(work) if cluster > 1 else work, i32(index + takers)
            if self.token_scales and warp:
                slot = self.feed_token_scales(params, work, slot, warp, lane)
            else:
                slot = self.load_tile(params, work, slot)

    @device
    def consume(self, params: Params, role: Role) -> None:
        """Multiply this warpgroup's n_block of each tile that the producer announces."""
        epilogue, slot = self.parts.epilogue, first_slot()
        acc = registers(self.acc.count, self.acc.dtype)
        has_special_values = load_words("global", 1)(params.weights)[0] if self.special_mainloop else 0
        while True:
            work = self.pipeline.next_work(slot, params.problem)
            if work.rows == 0:
                break
            if role.n_block >= work.n_blocks:
                slot = self.skip_tile(work, role, slot)
                continue
            target = epilogue.aim(params, work, role.n_block, role.thread)
            if self.special_mainloop and from_lane(has_special_values, 0):
                slot = self.special_mainloop.run(work, role, slot, acc)
            else:
                slot = self.mainloop.run(work, role, slot, acc)
            if self.tile.split_k > 1:
                self.split_k.reduce(acc, role)
            if self.parts.promotion:  # the loop had no registers to keep it in
                target = epilogue.aim(params, work, role.n_block, role.thread)
            if role.split == 0:
                self.writer.write(params, work, target, role.thread, acc, 0)
            sync_warp()  # proves convergence after guarded stores, which keeps the slot in uniform registers

    @device
    def load_tile(self, params: Params, work: Work, slot: Slot) -> Slot:
        tile, (x, w, scales, _) = self.tile, self.regions
        source, rows = self.weights.source(params, work), self.x.copied_rows(params.x, work)
        size = self.weights.runs * source.run_bytes + rows * K_TILE_BYTES
        size += work.n_blocks * (4 * ATOM_N if self.channel_scales else 0)
        k_tile, address, policy = work.k_start, source.address, tma.cache_policy(work.is_read_once)
        while k_tile < work.k_end:
            count, full = minimum(tile.k_tiles, work.k_end - k_tile), self.pipeline.full(slot)
            self.pipeline.acquire(slot)
            if tma.elected():
                if k_tile == work.k_start:
                    self.pipeline.announce(slot, work)
                tma.barrier_expect(full, count * size)
                for i in unrolled(tile.k_tiles):
                    if i == 0 or i < count:
                        if tile.cluster == 1 or work.n_blocks:
                            if self.channel_scales:
                                self.channel_scales.load(
                                    params, work, k_tile + i, scales.address(slot, i), full
                                )
                            own = address + i * source.k_tile_step
                            self.weights.load_in_bulk(
                                source, own, w.address(slot, i), tile.n_blocks, (full, policy)
                            )
                        self.x.load(params.x, work.row, rows, k_tile + i, x.address(slot, i), full)
            address += tile.k_tiles * source.k_tile_step
            k_tile, slot = i32(k_tile + tile.k_tiles), self.pipeline.advance(slot)
        return slot

    @device
    def feed_token_scales(self, params: Params, work: Work, slot: Slot, warp: Int, lane: Int) -> Slot:
        """Warps 1 to 3 share out the stages."""
        k_tile = work.k_start
        while k_tile < work.k_end:
            if self.token_scales and udiv(slot.stage - shared_base(), self.tile.stage_bytes) % 3 == warp - 1:
                self.token_scales.feed(params, work, k_tile, slot, lane)
            k_tile, slot = i32(k_tile + self.tile.k_tiles), self.pipeline.advance(slot)
        return slot

    @device
    def announce_end(self, slot: Slot) -> None:
        pipeline, zero = self.pipeline, i32(0)
        pipeline.acquire(slot)
        if self.token_scales:  # in the place of the warp that would feed them
            tma.barrier_arrive(pipeline.full(slot))
        if tma.elected():
            pipeline.announce(slot, Work(zero, zero, zero, zero, zero, zero, zero, zero))
            tma.barrier_arrive(pipeline.full(slot))
        if self.tile.cluster > 1:  # the block must outlive its partner's arrivals at its barriers
            for _ in range(self.tile.stages - 1):
                slot = pipeline.advance(slot)
                pipeline.acquire(slot)

    @device
    def skip_tile(self, work: Work, role: Role, slot: Slot) -> Slot:
        """Keep the ring turning through a tile that is too narrow to have work for this warpgroup."""
        remaining = i32(work.k_end - work.k_start)
        while remaining > 0:
            self.pipeline.wait(slot)
            self.pipeline.release(slot, role.thread)
            remaining, slot = i32(remaining - self.tile.k_tiles), self.pipeline.advance(slot)
        return slot

    def alternatives(self, architecture: str) -> list["Sm90Gemm"]:
        """Return the specs that other sizes of the same product can be given."""
        return [Sm90Gemm(tile, self.parts) for tile in candidates(self.parts)]

    @property
    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(
            self.tile.threads, self.tile.shared_bytes, uses_pdl=True, cluster=self.tile.cluster
        )

    @property
    def moves_registers(self) -> bool:
        """Say whether the sums outgrow an even share of the register file."""
        return registers_needed(self.tile, self.parts) > self.tile.even_registers

    @property
    def producer_registers(self) -> int:
        """Feeding scales takes more, so that producer keeps what rounding leaves over."""
        tile = self.tile
        rest = tile.even_registers * (tile.consumers + 1) - tile.consumer_registers * tile.consumers
        return rest if self.token_scales else PRODUCER_REGISTERS

    @property
    def scheduler(self) -> GroupedScheduler:
        return GroupedScheduler(self.tile.m, self.tile.m_step, self.tile.cluster * self.tile.n_blocks, 1)

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.tile, producers=1 + 32 * bool(self.tile.token_scale_bytes))

    @property
    def regions(self) -> tuple[Region, ...]:
        sizes = self.tile.region_bytes
        starts = itertools.accumulate((self.tile.k_tiles * size for size in sizes), initial=0)
        return tuple(map(Region, starts, sizes))

    @property
    def x(self) -> TmaTokens:
        return TmaTokens(self.tile.m <= self.tile.box_rows and self.tile.cluster == 1, self.tile.cluster)

    @property
    def weights(self) -> WeightRuns:
        return WeightRuns(self.parts.decoder, self.parts.epilogue.halves)

    @property
    def channel_scales(self) -> ChannelScaleLoader | None:
        if not (self.parts.promotion and self.tile.channel_scale_bytes):
            return None
        halves, shift = self.parts.epilogue.halves, self.parts.promotion.span_shift
        return ChannelScaleLoader(self.regions[2], self.tile.n_blocks, halves, shift)

    @property
    def token_scales(self) -> TokenScaleLoader | None:
        promotion = self.parts.promotion
        return (
            TokenScaleLoader(self.regions[3], self.pipeline, promotion)
            if promotion and promotion.by_token
            else None
        )

    @property
    def acc(self) -> Accumulators:
        return Accumulators(self.tile.m // 2, self.parts.decoder.types.is_integer)

    @property
    def mainloop(self) -> Mainloop:
        tile, types, promotes = self.tile, self.parts.decoder.types, bool(self.parts.promotion)
        promoter = Promoter(tile.m, self.channel_scales, self.token_scales) if promotes else None
        kind = PrefetchingMainloop if types != BF16 and tile.k_tiles == 1 else Mainloop
        x, w, *_ = self.regions
        return kind(
            self.pipeline, x, w, self.weights, Wgmma(types, tile.widths, promotes), self.acc, promoter
        )

    @property
    def special_mainloop(self) -> Mainloop | None:
        """Models rarely have special values, so one width is enough for them."""
        if (decoder := self.parts.decoder.for_special_values) is None:
            return None
        mma = dataclasses.replace(self.mainloop.mma, widths=self.tile.widths[-1:])
        return dataclasses.replace(self.mainloop, weights=WeightRuns(decoder, self.weights.halves), mma=mma)

    @property
    def split_k(self) -> SplitK:
        return SplitK(self.tile.split_k, self.acc, self.tile.stages * self.tile.stage_bytes)

    @property
    def writer(self) -> TileWriter:
        return TileWriter(self.parts.epilogue, self.tile.m, self.parts.has_token_scales)


@inline
def own_half(work: Work) -> Work:
    """Return this block's share of a cluster's n_blocks. The second block may get none."""
    is_second, first_half = block_index() & 1, (work.n_blocks + 1) >> 1
    n_block, n_blocks = i32(work.n_block + is_second * first_half), i32((work.n_blocks + 1 - is_second) >> 1)
    return Work(
        work.expert, work.row, work.rows, n_block, n_blocks, work.k_start, work.k_end, work.is_read_once
    )


def launch(queue: Queue, plan: Plan, forced: Sm90Tile | None = None) -> None:
    (parts, params), blocks = plan, queue.gpu.multiprocessors
    x, problem = params.x, params.problem
    sizes = (rounded_rows(problem.rows), problem.experts, problem.n_blocks, problem.k_tiles)
    tile = fitted(forced, parts) if forced else choose_tile(parts, *sizes, blocks)
    if tile is None:
        raise ValueError(f"{forced} does not fit a multiprocessor with {parts}")
    box_rows = min(
        tile.box_rows, problem.rows
    )  # the copy engine is slow to fill rows past the end with zeros
    boxes = Boxes(TensorMap(x.address, problem.rows, x.size // 2, x.pitch, box_rows), box_rows)
    kernel = Kernel(sm90_gemm, Sm90Gemm(tile, parts))
    queue.launch(kernel, blocks - blocks % tile.cluster, params._replace(x=boxes))
