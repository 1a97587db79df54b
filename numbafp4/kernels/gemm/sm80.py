"""The grouped GEMM on `cp.async`, `ldmatrix` and `mma.sync`, for every listed GPU but Hopper.

Each warp of a warpgroup has 16 channels of every n_block of the tile, and all of its tokens, so weights are
decoded once. All threads both copy and multiply. Several blocks share a multiprocessor, and where tiles are
too few for that, a block has several warpgroups that split K. If they are fewer still, blocks split K too,
and each range's sums go to their own copy of the output, for `sm80_launch` to add.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import FLOAT32
from numbafp4.arithmetic.primitives import Int, i32, maximum, select
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.copies import commit_copies, wait_for_copies
from numbafp4.device.ptx.memory import load_words, shared_base
from numbafp4.device.ptx.mma import load_matrices
from numbafp4.device.ptx.warp import block_count, block_index, from_lane, sync_threads, thread_index
from numbafp4.device.specialise import device, inline, registers, unrolled
from numbafp4.kernels.gemm.decoders import NO_SCALE_WORDS
from numbafp4.kernels.gemm.epilogues import FloatEpilogue, TileWriter
from numbafp4.kernels.gemm.layout import K_TILE_BYTES, K_TILE_SCALE_BYTES
from numbafp4.kernels.gemm.loaders import AsyncLoader, runs_for, swizzled
from numbafp4.kernels.gemm.mma import Accumulators, MmaSync
from numbafp4.kernels.gemm.plan import Parts
from numbafp4.kernels.gemm.problem import WARPGROUP, Params, Role, Work, k_share, own_channels
from numbafp4.kernels.gemm.scaling import ONES, Promotion, channel_scales, promote, token_scale
from numbafp4.kernels.gemm.scheduler import GroupedScheduler
from numbafp4.kernels.gemm.sm80_tiles import M_STEP, Sm80Tile, candidates
from numbafp4.kernels.gemm.split_k import SplitK
from numbafp4.kernels.grid import Overlap, ceil_udiv, udiv
from numbafp4.runtime.kernel import LaunchConfig

cuda = import_cuda()


@cuda.jit
def sm80_gemm(spec: "Sm80Gemm", params: Params) -> None:
    tile, problem = spec.tile, params.problem
    spec.overlap.wait()
    splits = problem.splits if spec.writes_sums else i32(1)
    thread, index = i32(thread_index() & 127), udiv(block_index(), splits)
    split, takers = i32(block_index() - index * splits), udiv(block_count(), splits)
    role = Role(i32(0), from_lane(thread_index() >> 7, 0) if tile.split_k > 1 else i32(0), thread)
    acc = registers(spec.acc.count, spec.acc.dtype)
    has_special_values = load_words("global", 1)(params.weights)[0] if spec.special_mainloop else 0
    survey, tail = spec.scheduler.start(problem, takers, i32(thread & 31))
    if tile.m == M_STEP:  # wider tiles are bound by the tensor cores, and lose by it
        takers = _even_takers(i32(survey.m_blocks * ceil_udiv(problem.n_blocks, tile.n_blocks)), takers)
    is_taker = index < takers
    while is_taker:
        work = spec.scheduler.work(problem, survey, tail, index)
        if work.rows <= 0:
            break
        place = _moved_down(work, split * problem.rows)
        targets = tuple(spec.epilogue.aim(params, place, i, thread) for i in unrolled(tile.n_blocks))
        share = k_share(work, i32(split * tile.split_k + role.split), i32(splits * tile.split_k), 1)
        spec.acc.clear(acc)
        if spec.special_mainloop and has_special_values:
            spec.special_mainloop.run(params, share, role, acc)
        else:
            spec.mainloop.run(params, share, role, acc)
        if tile.split_k > 1:
            spec.split_k.reduce(acc, role)
        if role.split == 0:
            held = spec.writer.token_scales(params, work, thread)
            for n_block in unrolled(tile.n_blocks):
                spec.writer.write(params, work, targets[n_block], role, held, acc, n_block * (tile.m // 2))
        index = i32(index + takers)


@inline
def _even_takers(tiles: Int, takers: Int) -> Int:
    """Return the fewest blocks that need no more waves than all. A thin last wave cannot fill the bus."""
    return ceil_udiv(tiles, maximum(ceil_udiv(tiles, takers), 1))


@inline
def _moved_down(work: Work, rows: Int) -> Work:
    expert, row, height, n_block, n_blocks, k_start, k_end, is_read_once = work
    return Work(expert, i32(row + rows), height, n_block, n_blocks, k_start, k_end, is_read_once)


@dataclass(frozen=True)
class Mainloop:
    """Copies k_tiles a few stages ahead of multiplying them. Sums are ordered by n_block, then by token."""

    tile: Sm80Tile
    loader: AsyncLoader
    mma: MmaSync
    promotion: Promotion | None

    @device
    def run(self, params: Params, work: Work, role: Role, acc: Any) -> None:
        tile, loader, thread = self.tile, self.loader, role.thread
        barrier = 2 + role.split if tile.split_k > 1 else 0
        first = i32(shared_base() + role.split * tile.ring_bytes)
        last = i32(first + (tile.stages - 1) * tile.stage_bytes)
        source = loader.weights.source(params, work)
        cursor = loader.start(params, work, source, thread)
        for ahead in range(tile.stages - 1):
            if i32(work.k_start + ahead) < work.k_end:
                loader.load(
                    cursor, i32(first + ahead * tile.stage_bytes), source, params.x.pitch, work.rows, thread
                )
            commit_copies()  # even past the last k_tile, so that waits can count groups
            cursor = loader.advance(cursor, source)
        k_tile, stage, free = work.k_start, first, last
        while k_tile < work.k_end:
            wait_for_copies(tile.stages - 2)()
            sync_threads(
                barrier, WARPGROUP
            )  # this stage has landed for all, and all have left the one before
            if i32(k_tile + tile.stages - 1) < work.k_end:
                loader.load(cursor, free, source, params.x.pitch, work.rows, thread)
            commit_copies()
            cursor = loader.advance(cursor, source)
            self.multiply(params, work, k_tile, stage, thread, acc)
            k_tile, free = i32(k_tile + 1), stage
            stage = i32(select(stage == last, first, stage + tile.stage_bytes))
        sync_threads(barrier, WARPGROUP)  # before the next tile's copies start

    @device
    def multiply(self, params: Params, work: Work, k_tile: Int, stage: Int, thread: Int, acc: Any) -> None:
        tile, weights = self.tile, self.loader.weights
        channels = tuple(
            self.channel_scales(params, work, k_tile, i, thread) for i in unrolled(tile.n_blocks)
        )
        start = stage + self.loader.weights_offset
        places = tuple(weights.fragment(start, i, tile.n_blocks, thread) for i in unrolled(tile.n_blocks))
        w = tuple(weights.decoder.operands(*places[i]) for i in unrolled(tile.n_blocks))
        w_scales = tuple(weights.decoder.scale_words(*places[i]) for i in unrolled(tile.n_blocks))
        # A load's four matrices are the two halves of a step, for eight tokens and then the next eight.
        row, chunk = thread & 7 | (thread & 16) >> 1, thread >> 3 & 1
        x_rows = tuple(i32(stage + swizzled(row, 2 * step + chunk)) for step in unrolled(4))
        for token in unrolled(0, tile.m, M_STEP):
            if token == 0 or token < work.rows:
                x = tuple(load_matrices(x_rows[step] + token * K_TILE_BYTES) for step in unrolled(4))
                x_scales = tuple(self.x_scale_words(stage, token + 8 * half, thread) for half in unrolled(2))
                tokens = tuple(
                    self.token_scales(params, work, k_tile, token + 8 * half, thread) for half in unrolled(2)
                )
                for n_block in unrolled(tile.n_blocks):
                    for half in unrolled(2):
                        at = (n_block * tile.m + token) // 2 + 4 * half
                        sums = tuple(np.float32(0) if self.promotion else acc[at + i] for i in unrolled(4))
                        sums = self.mma.accumulate(
                            sums, w[n_block], w_scales[n_block], x, x_scales[half], half
                        )
                        if self.promotion:
                            promote(acc, at, sums, channels[n_block], tokens[half])
                        else:
                            for i in unrolled(4):
                                acc[at + i] = sums[i]

    @device
    def x_scale_words(self, stage: Int, token: int, thread: Int) -> tuple:
        if not self.loader.has_scales:
            return NO_SCALE_WORDS
        own = i32(stage + self.tile.m * K_TILE_BYTES + (thread >> 2 & 7) * K_TILE_SCALE_BYTES)
        return load_words("shared", 4)(own + token * K_TILE_SCALE_BYTES)

    @device
    def channel_scales(self, params: Params, work: Work, k_tile: Int, n_block: int, thread: Int) -> tuple:
        if not (self.promotion and self.promotion.by_channel):
            return ONES
        channel = own_channels(params.problem.n, work.n_block + n_block, thread, self.loader.weights.halves)[
            1
        ]
        return channel_scales(params.scales, work.expert, k_tile >> self.promotion.span_shift, channel)

    @device
    def token_scales(self, params: Params, work: Work, k_tile: Int, token: int, thread: Int) -> tuple:
        if not (self.promotion and self.promotion.by_token):
            return ONES
        span, row = k_tile >> self.promotion.span_shift, work.row + 2 * (thread & 3)
        return tuple(token_scale(params, span, row + token + i) for i in unrolled(2))


@dataclass(frozen=True)
class Sm80Gemm:
    """The kernel's spec. Its parts follow from these fields."""

    tile: Sm80Tile
    parts: Parts
    overlap: Overlap

    def alternatives(self, architecture: str, batch_invariant: bool) -> list["Sm80Gemm"]:
        """Return the specs that other sizes of the same product can be given."""
        return [
            Sm80Gemm(tile, self.parts, self.overlap)
            for tile in candidates(self.parts, architecture, batch_invariant)
        ]

    @property
    def launch_config(self) -> LaunchConfig:
        tile = self.tile
        return LaunchConfig(
            WARPGROUP * tile.split_k, tile.shared_bytes, tile.resident_blocks, self.overlap.uses_pdl
        )

    @property
    def scheduler(self) -> GroupedScheduler:
        """A narrower tile takes as long here, so the last wave keeps its width."""
        return GroupedScheduler(self.tile.m, M_STEP, self.tile.n_blocks, least_n_blocks=self.tile.n_blocks)

    @property
    def x(self) -> AsyncLoader:
        return self.mainloop.loader

    @property
    def epilogue(self) -> Any:
        return self.parts.epilogue

    @property
    def writes_sums(self) -> bool:
        """Only such a kernel's blocks can split K, so the others keep no registers for that."""
        return type(self.epilogue) is FloatEpilogue and self.epilogue.dtype == FLOAT32

    @property
    def acc(self) -> Accumulators:
        return Accumulators(self.tile.accumulators, self.parts.decoder.types.is_integer)

    @property
    def mainloop(self) -> Mainloop:
        return self.mainloop_for(self.parts.decoder)

    @property
    def special_mainloop(self) -> Mainloop | None:
        decoder = self.parts.decoder.for_special_values
        return None if decoder is None else self.mainloop_for(decoder)

    def mainloop_for(self, decoder: Any) -> Mainloop:
        loader = AsyncLoader(self.tile.m, self.tile.n_blocks, runs_for(decoder, self.parts.epilogue.halves))
        return Mainloop(self.tile, loader, MmaSync(decoder.types), self.parts.promotion)

    @property
    def split_k(self) -> SplitK:
        return SplitK(self.tile.split_k, self.acc, self.tile.split_k * self.tile.ring_bytes)

    @property
    def writer(self) -> TileWriter:
        return TileWriter(self.parts.epilogue, self.tile.m, self.parts.has_token_scales)
