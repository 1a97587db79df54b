"""The kernel that joins the parts, and its launch."""

import functools
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.compat import import_cuda, inline
from numbafp4.kernels import convert
from numbafp4.kernels.hopper import epilogue
from numbafp4.kernels.hopper.epilogue import BIAS_DTYPES, OUT_DTYPES, Output
from numbafp4.kernels.hopper.mainloop import idle_loop, mainloop
from numbafp4.kernels.hopper.pipeline import ring_for
from numbafp4.kernels.hopper.schedule import Groups, item_code, scheduler
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.product import Product
from numbafp4.kernels.slabs import slabs_of, strips_of
from numbafp4.ptx import asynchronous
from numbafp4.ptx.memory import load_words
from numbafp4.ptx.warp import from_lane, sync_warp
from numbafp4.runtime.driver import tensor_map
from numbafp4.runtime.kernel import ADDRESS, INT32, Kernel
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_load_header = load_words("global", 1)
_PRODUCER_REGISTERS = 56
_TMA_ALIGNMENT = 16


@functools.cache
def gemm_kernel(tile: HopperTile, out_dtype: np.dtype, paired: bool) -> Kernel:
    consumers = tile.consumers
    initialise, produce, finish, next_work = ring_for(tile)[5:]
    survey, locate = scheduler(tile.tokens, tile.step, consumers)
    sum_small, sum_any, idle = mainloop(tile, False), mainloop(tile, True), idle_loop(tile)
    target_of, store = epilogue.aim(out_dtype), epilogue.store_sums(tile.tokens, out_dtype, paired)

    at_launch = (1 << 16) // tile.threads // 8 * 8
    for_consumers = (at_launch * (consumers + 1) - _PRODUCER_REGISTERS) // consumers // 8 * 8
    shed_registers = asynchronous.set_registers("dec", _PRODUCER_REGISTERS)
    take_registers = asynchronous.set_registers("inc", for_consumers)

    @inline
    def producer(weights: Int, groups: Any, strips: Int, slabs: Int, lane: Int) -> None:
        plan = survey(groups, strips, cuda.gridDim.x, lane)
        index, position = i32(cuda.blockIdx.x), (i32(0), i32(0))
        while True:
            work = locate(groups, strips, plan, index)
            if work.rows <= 0:
                break
            position = produce(work, weights, strips, slabs, position)
            index = i32(index + cuda.gridDim.x)
        finish(position)

    @inline
    def consumer(weights: Int, output: Any, slabs: Int, warpgroup: Int, thread: Int) -> None:
        has_large_scales = _load_header(weights)[0]
        position = (i32(0), i32(0))
        while True:
            work = next_work(position)
            # Read from one lane, so that the compiler knows that the warp agrees on each branch.
            rows, strips = from_lane(work.rows, 0), from_lane(work.strips, 0)
            if rows == 0:
                break
            if warpgroup >= strips:
                position = idle(slabs, thread, position)
                continue
            target = target_of(output, work, rows, warpgroup, thread)
            if from_lane(has_large_scales, 0):
                sums, position = sum_any(rows, slabs, warpgroup, thread, position)
            else:
                sums, position = sum_small(rows, slabs, warpgroup, thread, position)
            store(sums, target)
            sync_warp()  # proves convergence after guarded stores, which keeps the ring in uniform registers

    def hopper_gemm(
        weights: Int,
        groups: Int,
        bias: Int,
        out: Int,
        group_item: Int,
        has_counts: Int,
        bias_dtype: Int,
        bias_pitch: Int,
        rows: Int,
        experts: Int,
        n: Int,
        strips: Int,
        slabs: Int,
    ) -> None:
        thread = cuda.threadIdx.x
        warpgroup = from_lane(thread >> 7, 0)
        initialise(thread)
        if thread == 128 * consumers:
            asynchronous.prefetch_tensor_map(asynchronous.tensor_map_address())
        cuda.syncthreads()
        asynchronous.admit_next_kernel()
        asynchronous.wait_for_earlier_kernels()
        if warpgroup == consumers:
            shed_registers()
            if from_lane(thread >> 5, 0) == 4 * consumers:
                producer(weights, Groups(groups, group_item, has_counts, experts, rows), strips, slabs, i32(thread & 31))
        else:
            take_registers()
            consumer(weights, Output(out, n, bias, bias_dtype, bias_pitch), slabs, warpgroup, i32(thread & 127))

    return Kernel(
        f"hopper gemm {tile} {out_dtype} {paired=}",
        hopper_gemm,
        (*[ADDRESS] * 4, *[INT32] * 9),
        tile.threads,
        tile.stages * tile.stage_bytes,
        takes_tensor_map=True,
        overlaps=True,
    )


def multiply_grouped(queue: Queue, product: Product, tile: HopperTile) -> None:
    x, weights, groups, bias, out, rows, experts, n, k, _ = product
    x, pitch = _aligned_rows(queue, x, rows, k)
    if bias is not None and bias.dtype not in BIAS_DTYPES:
        bias = convert.contiguous(queue, bias, FLOAT32)
    sums = out if out.dtype in OUT_DTYPES else queue.temporary(out.shape, FLOAT32)
    if sums is not out:
        convert.copy(queue, out, sums)  # rows that no expert has must come back unchanged
    paired = sums.dtype.itemsize == 4 or (n % 2 == 0 and sums.pointer % 4 == 0)
    queue.launch(
        gemm_kernel(tile, sums.dtype, paired),
        queue.gpu.multiprocessors,
        tensor_map(x.pointer, rows, k, pitch, tile.box),
        weights,
        groups,
        bias,
        sums,
        groups and item_code(groups.dtype),
        product.has_counts,
        bias and BIAS_DTYPES.index(bias.dtype),
        product.bias_pitch,
        rows,
        experts,
        n,
        strips_of(n),
        slabs_of(k),
    )
    if sums is not out:
        convert.copy(queue, sums, out)


def _aligned_rows(queue: Queue, x: DeviceArray, rows: int, k: int) -> tuple[DeviceArray, int]:
    """`x` as the copy engine can read it, and the bytes from one row to the next."""
    if x.dtype == BFLOAT16:
        pitch, step = (2 * k, 2) if x.strides is None else x.strides if x.ndim == 2 else (0, 0)
        if step == 2 and pitch >= 2 * k and not (x.pointer | pitch) % _TMA_ALIGNMENT:
            return x, pitch
    padded = queue.temporary((rows, k + -k % (_TMA_ALIGNMENT // 2)), BFLOAT16)
    convert.copy(queue, x, padded)
    return padded, 2 * padded.shape[1]
