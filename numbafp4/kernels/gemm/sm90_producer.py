"""The Hopper kernel's producer, which finds a block's tiles and sends their operands through the pipeline."""

import itertools
from dataclasses import dataclass
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32, minimum
from numbafp4.device.ptx import asynchronous as tma
from numbafp4.device.ptx.memory import shared_base
from numbafp4.device.ptx.warp import block_count, block_index, sync_warp
from numbafp4.device.specialise import device, inline, unrolled
from numbafp4.kernels.gemm.layout import ATOM_N, K_TILE_BYTES
from numbafp4.kernels.gemm.loaders import GatheredTokens, Source, TmaTokens, WeightRuns, runs_for
from numbafp4.kernels.gemm.pipeline import Pipeline, Region, Slot, first_slot
from numbafp4.kernels.gemm.plan import Parts
from numbafp4.kernels.gemm.problem import WARPGROUP, Params, Problem, Work, k_cut, k_share
from numbafp4.kernels.gemm.scaling import ChannelScaleLoader, TokenScaleLoader
from numbafp4.kernels.gemm.scheduler import GroupedScheduler
from numbafp4.kernels.gemm.sm90_tiles import LEAST_PRODUCER_REGISTERS, Sm90Tile
from numbafp4.kernels.grid import udiv

# More than this delays the first copies.
_PREFETCHED_ATOMS = 6


@dataclass(frozen=True)
class Producer:
    """Its first warp starts the bulk copies. The other three help to gather rows, or feed token scales."""

    tile: Sm90Tile
    parts: Parts

    @device
    def run(self, params: Params, warp: Int, lane: Int) -> Slot:
        """Send every tile, and return the slot after the last.

        One warp finds the first while earlier kernels still run, to prefetch its weights. They may yet change
        the groups, so with any that is only a guess, made by a *scout* that then ends.
        """
        problem, slot, is_first = params.problem, first_slot(), True
        cluster = problem.splits if self.tile.most_splits > 1 else self.tile.cluster
        takers, index = udiv(block_count(), cluster), udiv(block_index(), cluster)
        is_scout = self.has_scout and warp == 1
        if problem.groups and not is_scout:
            tma.wait_for_earlier_kernels()
        survey, tail = self.scheduler.start(problem, takers, lane)
        while True:
            work = self.own_share(problem, self.scheduler.work(problem, survey, tail, index))
            if is_first:
                if (
                    self.starts_early
                    and warp == self.has_scout
                    and work.rows > 0
                    and work.is_read_once
                    and work.n_blocks
                ):
                    self.prefetch(params, work, lane)
                if is_scout:
                    return slot
                tma.wait_for_earlier_kernels()
                is_first = False
            if work.rows <= 0:
                return slot
            if self.token_scales and warp:
                slot = self.feed_token_scales(params, work, slot, warp, lane)
            elif self.tile.is_serial:  # each range starts a stage
                for split in range(problem.splits):
                    slot = self.load_tile(params, k_share(work, split, problem.splits, 1), slot, 0, lane)
            else:
                slot = self.load_tile(params, work, slot, warp if self.helpers else 0, lane)
            index = i32(index + takers)

    @device
    def own_share(self, problem: Problem, work: Work) -> Work:
        """Return this block's part of its cluster's tile."""
        if self.tile.most_splits > 1:
            return self.pipeline.own_k(work, problem)
        return own_half(work) if self.tile.cluster > 1 else work

    @device
    def prefetch(self, params: Params, work: Work, lane: Int) -> None:
        """A lane takes an atom, near the start of one of the ranges of K."""
        k_atoms, ways = self.parts.decoder.k_atoms, self.tile.split_k
        atom = i32(k_cut(work, i32(lane % ways), ways) * k_atoms + lane // ways)
        if lane < _PREFETCHED_ATOMS and atom < minimum(work.k_end * k_atoms, params.problem.k_atoms):
            self.weights.prefetch(self.weights.source(params, work), i32(atom - work.k_start * k_atoms))
        sync_warp()

    @device
    def load_tile(self, params: Params, work: Work, slot: Slot, warp: Int, lane: Int) -> Slot:
        tile, pipeline, thread = self.tile, self.pipeline, i32(32 * warp + lane)
        source, k_tile = self.weights.source(params, work), work.k_start
        tokens = self.x.own_tokens(params.x, work, thread) if self.parts.gathers_rows else ()
        rows = 0 if self.parts.gathers_rows else self.x.copied_rows(params.x, work)
        policy = tma.cache_policy(work.is_read_once)
        while k_tile < work.k_end:
            pipeline.acquire(slot)
            if warp == 0 and tma.elected():
                if k_tile == work.k_start:
                    pipeline.announce(slot, work)
                self.start_copies(params, work, k_tile, slot, source, rows, policy)
            if self.parts.gathers_rows:
                for i in unrolled(tile.k_tiles):
                    target = self.regions[0].address(slot, i)
                    own = pipeline.k_tile_at(work, k_tile, i)
                    self.x.load(params.x.rows, tokens, work.rows, own, target, thread)
                tma.arrive_after_copies(pipeline.full(slot))
            k_tile, slot = i32(k_tile + tile.k_tiles), pipeline.advance(slot)
        return slot

    @device
    def start_copies(
        self, params: Params, work: Work, first: Int, slot: Slot, source: Source, rows: Int, policy: Int
    ) -> None:
        """Start a stage's bulk copies. `rows` is how many of `x` they bring."""
        tile, (x, w, scales, _), loader = self.tile, self.regions, self.channel_scales
        k_atoms = self.parts.decoder.k_atoms
        count, full = minimum(tile.k_tiles, work.k_end - first), self.pipeline.full(slot)
        scaled = 0 if loader is None else i32(first == work.k_start) if loader.is_read_once else count
        size = self.weights.runs * source.run_bytes + rows * K_TILE_BYTES
        tma.barrier_expect(full, count * size + scaled * work.n_blocks * 4 * ATOM_N)
        for i in unrolled(tile.k_tiles):
            if i == 0 or i < count:
                k_tile = self.pipeline.k_tile_at(work, first, i)
                if tile.cluster == 1 or work.n_blocks:
                    if loader and i < scaled:
                        loader.load(params, work, k_tile, scales.address(slot, i), full)
                    atom = i32(k_tile * k_atoms)
                    place = (
                        source.address + i32(atom - work.k_start * k_atoms) * source.atom_step,
                        params.problem.k_atoms - atom,
                    )
                    self.weights.load_in_bulk(
                        source, place, w.address(slot, i), tile.n_blocks, (full, policy)
                    )
                if not self.parts.gathers_rows:
                    self.x.load(params.x, work.row, rows, k_tile, x.address(slot, i), full)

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
        for _ in unrolled(self.helpers // 32):  # in the place of those that would fill the stage
            tma.barrier_arrive(pipeline.full(slot))
        if tma.elected():
            pipeline.announce(slot, Work(zero, zero, zero, zero, zero, zero, zero, zero))
            tma.barrier_arrive(pipeline.full(slot))
        if self.tile.cluster > 1:  # the block must outlive its partner's arrivals at its barriers
            for _ in range(self.tile.stages - 1):
                slot = pipeline.advance(slot)
                pipeline.acquire(slot)

    @property
    def starts_early(self) -> bool:
        """That takes a few registers, which the largest sums do not leave."""
        return self.tile.producer_registers(self.parts) > LEAST_PRODUCER_REGISTERS

    @property
    def has_scout(self) -> bool:
        return self.starts_early and not self.helpers

    @property
    def warps(self) -> int:
        return 4 if self.helpers else 1 + self.has_scout

    @property
    def helpers(self) -> int:
        """The threads that fill a stage by themselves."""
        return WARPGROUP if self.parts.gathers_rows else 32 * bool(self.tile.token_scale_bytes)

    @property
    def scheduler(self) -> GroupedScheduler:
        tile = self.tile
        return GroupedScheduler(tile.m, tile.m_step, tile.cluster * tile.n_blocks, tile.least_n_blocks)

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.tile, producers=1 + self.helpers)

    @property
    def regions(self) -> tuple[Region, ...]:
        sizes = self.tile.region_bytes
        starts = itertools.accumulate((self.tile.k_tiles * size for size in sizes), initial=0)
        return tuple(map(Region, starts, sizes))

    @property
    def x(self) -> Any:
        tile = self.tile
        if self.parts.gathers_rows:
            return GatheredTokens(tile.m)
        return TmaTokens(tile.m <= tile.box_rows and tile.cluster == 1, tile.cluster)

    @property
    def weights(self) -> WeightRuns:
        return runs_for(self.parts.decoder, self.parts.epilogue.halves)

    @property
    def channel_scales(self) -> ChannelScaleLoader | None:
        """With no promotion, they are the channels' bases."""
        if not self.tile.channel_scale_bytes:
            return None
        halves, promotion = self.parts.epilogue.halves, self.parts.promotion
        shift = promotion.span_shift if promotion else 0
        return ChannelScaleLoader(self.regions[2], self.tile.n_blocks, halves, shift, promotion is None)

    @property
    def token_scales(self) -> TokenScaleLoader | None:
        if not (self.parts.promotion and self.tile.token_scale_bytes):
            return None
        return TokenScaleLoader(self.regions[3], self.pipeline, self.parts.promotion.span_shift)


@inline
def own_half(work: Work) -> Work:
    """Return this block's share of a pair's n_blocks. The second block may get none."""
    is_second, first_half = block_index() & 1, (work.n_blocks + 1) >> 1
    n_block, n_blocks = i32(work.n_block + is_second * first_half), i32((work.n_blocks + 1 - is_second) >> 1)
    return Work(
        work.expert, work.row, work.rows, n_block, n_blocks, work.k_start, work.k_end, work.is_read_once
    )
