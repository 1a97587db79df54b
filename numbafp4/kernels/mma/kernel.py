"""The kernel that joins the parts, and its launch."""

import functools
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32, maximum
from numbafp4.device.ptx import asynchronous
from numbafp4.device.ptx.architectures import FROM_HOPPER
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.ptx.warp import block_count, block_index, from_lane, thread_index
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.product import Product
from numbafp4.kernels.grid import pieces
from numbafp4.kernels.mma.mainloop import mainloop
from numbafp4.kernels.mma.tile import STEP, THREADS, MmaTile, choose_tile, fitted
from numbafp4.kernels.tensor import shell
from numbafp4.kernels.tensor.schedule import rounded_rows, scheduler
from numbafp4.kernels.tensor.teams import Role, gather_sums
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.runtime.kernel import ADDRESS, INT64, OldKernel
from numbafp4.runtime.queue import Queue
from numbafp4.unroll import collect, for_each_group, map_values

DESCRIPTION = "the mma.sync kernel"

_load_header = load_words("global", 1)


@inline
def _overlap_neighbours() -> None:
    asynchronous.wait_for_earlier_kernels()
    asynchronous.admit_next_kernel()


@inline
def _even_takers(tiles: Int) -> Int:
    """The fewest blocks that need no more waves than all would. A thin last wave could not fill the bus.

    Wider tiles are bound by the tensor cores, and lose by it.
    """
    return pieces(tiles, maximum(pieces(tiles, block_count()), 1))


@functools.cache
def gemm_kernel(tile: MmaTile, variant: Variant, overlaps: bool) -> OldKernel:
    # A narrower tile takes as long here, so the last wave keeps its width.
    survey, locate = scheduler(tile.tokens, STEP, tile.strips, narrows_tail=False)
    epilogue = shell.epilogue_of(variant)
    has_careful_loop, strips, is_narrow = variant.has_careful_loop, tile.strips, tile.tokens == STEP
    sum_usual, sum_carefully = mainloop(tile, variant, False), mainloop(tile, variant, has_careful_loop)
    target_of, store_group = epilogue.aim(variant), epilogue.group_storer(variant)
    begin = _overlap_neighbours if overlaps else inline(lambda: None)
    aim_all = collect(inline(lambda strip, c: (target_of(c[0], c[1], c[1].rows, strip, c[2]),)), strips)
    finish_of, has_teams = epilogue.finisher(variant, tile.tokens), tile.teams > 1
    finish_all = map_values(inline(lambda target, c: finish_of(c[0], target, c[1])), strips)
    gather = gather_sums(tile.teams, tile.sums, tile.teams * tile.ring_bytes, variant.types.is_integer)

    @inline
    def store(index: Int, sums: tuple, finishes: Any) -> None:
        store_group(index // (2 * strips) * 2 + index % 2, sums, finishes[index // 2 % strips])

    store_all = for_each_group(store, 4, strips * tile.tokens // 8)

    @inline
    def body(problem: Any, x_address: Int, x_size: Int, x_pitch: Int) -> None:
        begin()
        thread, index, x = i32(thread_index() & THREADS - 1), block_index(), (x_address, x_size, x_pitch)
        role = Role(i32(0), from_lane(thread_index() >> 7, 0) if has_teams else i32(0), thread)
        is_unusual = has_careful_loop and _load_header(problem.weights)[0] != 0
        plan = survey(problem.groups, problem.strips, block_count(), i32(thread & 31))
        takers = _even_takers(i32(plan[2] * pieces(problem.strips, strips))) if is_narrow else block_count()
        while block_index() < takers:
            work = locate(problem.groups, problem.strips, plan, index, problem.panel)
            if work.rows <= 0:
                break
            targets = aim_all((problem, work, thread))
            if is_unusual:
                sums = sum_carefully(problem, work, x, targets, role)
            else:
                sums = sum_usual(problem, work, x, targets, role)
            sums = gather(sums, role)
            if role.team == 0:
                store_all(sums, finish_all(targets, (problem, thread)))
            index = i32(index + takers)

    name, parameters = f"mma gemm {tile} {variant}", (ADDRESS, INT64, INT64, *shell.PARAMETERS)
    return OldKernel(
        name,
        shell.entry_point(body),
        parameters,
        THREADS * tile.teams,
        tile.shared_bytes,
        tile.resident,
        overlaps=overlaps,
    )


def multiply_grouped(queue: Queue, product: Product, forced: MmaTile | None) -> None:
    gpu, (variant, x, (rows, experts, strips, lines), arguments) = queue.gpu, shell.job_for(queue, product)
    if forced:
        tile = fitted(forced, variant, gpu.architecture)
    else:
        tile = choose_tile(variant, rounded_rows(rows), experts, strips, lines, gpu)
    most_bands = rows // tile.tokens + min(experts, rows)
    blocks = min(most_bands * -(-strips // tile.strips), tile.resident * gpu.multiprocessors)
    queue.launch(gemm_kernel(tile, variant, gpu.architecture in FROM_HOPPER), blocks, *x, *arguments)
