"""The kernel that joins the parts, and its launch."""

import functools
from collections.abc import Callable
from typing import Any

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.compat import import_cuda
from numbafp4.device.ptx import asynchronous
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.ptx.warp import from_lane, sync_warp
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.product import Product
from numbafp4.kernels.grid import quotient
from numbafp4.kernels.hopper.cost import choose_tile
from numbafp4.kernels.hopper.mainloop import idle_loop, mainloop
from numbafp4.kernels.hopper.producer import producer
from numbafp4.kernels.hopper.ring import first_position, ring_for
from numbafp4.kernels.hopper.tile import PRODUCER_REGISTERS, HopperTile, fitted, registers_needed
from numbafp4.kernels.tensor import shell
from numbafp4.kernels.tensor.schedule import rounded_rows
from numbafp4.kernels.tensor.teams import Role, gather_sums
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.runtime.kernel import INT32, OldKernel, TensorMap
from numbafp4.runtime.queue import Queue
from numbafp4.unroll import for_each_group

cuda = import_cuda()

DESCRIPTION = "the Hopper kernel (TMA and wgmma)"

_load_header = load_words("global", 1)


@inline
def _keep_registers() -> None:
    pass


def _register_handover(tile: HopperTile, variant: Variant) -> tuple[Callable[[], None], Callable[[], None]]:
    """For the producer and for the consumers, where sums outgrow an even share of the registers."""
    if registers_needed(tile, variant) <= tile.even_registers:
        return _keep_registers, _keep_registers
    # Feeding factors takes more, so that producer keeps what rounding leaves over.
    rest = tile.even_registers * (tile.consumers + 1) - tile.consumer_registers * tile.consumers
    shed = asynchronous.set_registers("dec", rest if variant.promotes_by_token else PRODUCER_REGISTERS)
    return shed, asynchronous.set_registers("inc", tile.consumer_registers)


@functools.cache
def gemm_kernel(tile: HopperTile, variant: Variant) -> OldKernel:
    consumers, most_strips, has_teams, is_paired = (
        tile.consumers,
        tile.strips,
        tile.teams > 1,
        tile.blocks > 1,
    )
    initialise, next_work, produce = (
        ring_for(tile).initialise,
        ring_for(tile).next_work,
        producer(tile, variant),
    )
    epilogue = shell.epilogue_of(variant)
    has_feeders = variant.promotes_by_token
    has_careful_loop, idle = variant.has_careful_loop, idle_loop(tile)
    gather = gather_sums(
        tile.teams, tile.tokens // 2, tile.stages * tile.stage_bytes, variant.types.is_integer
    )
    sum_usual, sum_carefully = mainloop(tile, variant, False), mainloop(tile, variant, has_careful_loop)
    target_of, finish_of, promotes = (
        epilogue.aim(variant),
        epilogue.finisher(variant, tile.tokens),
        variant.promotes,
    )
    store = for_each_group(epilogue.group_storer(variant), 4, tile.tokens // 8)
    shed_registers, take_registers = _register_handover(tile, variant)

    @inline
    def consumer(problem: Any, role: Any) -> None:
        is_unusual, lines = _load_header(problem.weights)[0] if has_careful_loop else 0, problem.lines
        position = first_position()
        while True:
            work = next_work(position)
            # Read from one lane, so that the compiler knows that the warp agrees on each branch.
            rows, strips = from_lane(work.rows, 0), from_lane(work.strips, 0)
            if rows == 0:
                break
            if role.strip >= strips:
                position = idle(role, lines, position)
                continue
            target = target_of(problem, work, rows, role.strip, role.thread)
            if has_careful_loop and from_lane(is_unusual, 0):
                sums, position = sum_carefully(role, rows, lines, position)
            else:
                sums, position = sum_usual(role, rows, lines, position)
            sums = gather(sums, role)
            if promotes:  # the loop had no registers to keep it in
                target = target_of(problem, work, rows, role.strip, role.thread)
            if role.team == 0:
                store(sums, finish_of(problem, target, role.thread))
            sync_warp()  # proves convergence after guarded stores, which keeps the ring in uniform registers

    @inline
    def body(problem: Any, box: Int, _: Int, __: Int) -> None:
        thread = cuda.threadIdx.x
        warpgroup = from_lane(thread >> 7, 0)
        initialise(thread, 1 + 32 * has_feeders)
        if thread == 128 * consumers:
            asynchronous.prefetch_tensor_map(asynchronous.tensor_map_address())
        cuda.syncthreads()
        if is_paired:
            asynchronous.sync_cluster()
        asynchronous.wait_for_earlier_kernels()
        asynchronous.admit_next_kernel()
        if warpgroup == consumers:
            shed_registers()
            warp = from_lane(thread >> 5 & 3, 0)
            if has_feeders or warp == 0:
                produce(problem, box, warp, i32(thread & 31))
        else:
            take_registers()
            team = quotient(warpgroup, most_strips) if has_teams else i32(0)
            role = Role(i32(warpgroup - team * most_strips), team, i32(thread & 127))
            consumer(problem, role)

    return OldKernel(
        f"hopper gemm {tile} {variant}",
        shell.entry_point(body),
        (INT32, INT32, INT32, *shell.PARAMETERS),
        tile.threads,
        tile.shared_bytes,
        takes_tensor_map=True,
        overlaps=True,
        cluster=tile.blocks,
    )


def multiply_grouped(queue: Queue, product: Product, forced: HopperTile | None) -> None:
    job = shell.job_for(queue, product)
    variant, x, (rows, *sizes), blocks = job.variant, job.x, job.sizes, queue.gpu.multiprocessors
    tile = (forced and fitted(forced, variant)) or choose_tile(variant, rounded_rows(rows), *sizes, blocks)
    box = min(tile.box, rows)  # the copy engine is slow to fill rows past the end with zeros
    matrix = TensorMap(x.array, rows, x.size // 2, x.pitch, box)
    queue.launch(gemm_kernel(tile, variant), blocks - blocks % tile.blocks, matrix, box, 0, 0, *job.arguments)
