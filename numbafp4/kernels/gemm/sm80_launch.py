"""Launching the `mma.sync` kernel. These GPUs may lack clusters, so a second kernel adds a split K's sums."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.floats import FLOAT32, reader, writer
from numbafp4.arithmetic.primitives import add, ceil_div
from numbafp4.compat import import_cuda
from numbafp4.kernels.gemm.epilogues import FLOAT_DTYPES, FloatEpilogue, FloatOutput
from numbafp4.kernels.gemm.guesses import most_m_blocks, rounded_rows
from numbafp4.kernels.gemm.plan import Plan
from numbafp4.kernels.gemm.sm80 import Sm80Gemm, sm80_gemm
from numbafp4.kernels.gemm.sm80_tiles import Sm80Tile, choose_tile, fitted
from numbafp4.kernels.grid import Overlap, Overlapping, launch_strided
from numbafp4.runtime.kernel import Items, Kernel
from numbafp4.runtime.queue import GPU, Queue

cuda = import_cuda()

DESCRIPTION = "the mma.sync kernel"
# A range of K must be this many k_tiles to pay for the second launch.
_LEAST_RANGE, _MOST_SPLITS = 16, 8


def launch(queue: Queue, plan: Plan, forced: Sm80Tile | None = None, splits: int = 1) -> None:
    (parts, params, product), gpu = plan, queue.gpu
    problem, out, is_invariant = params.problem, params.out, product.compute.batch_invariant
    can_split = type(parts.epilogue) is FloatEpilogue and product.groups is None
    if forced is None and can_split and not is_invariant:
        splits = _splits_for(problem.rows, problem.n_blocks, problem.k_tiles, gpu)
    if splits > 1:
        if not can_split:
            raise ValueError(f"{splits} splits are forced, but only a plain dense product can have them")
        sums = queue.temporary((splits, problem.rows, problem.n), FLOAT32)
        parts = dataclasses.replace(
            parts, epilogue=FloatEpilogue(FLOAT32, parts.epilogue.has_channel_scales, False)
        )
        params = params._replace(problem=problem._replace(splits=splits), out=FloatOutput(sums, None, 0, 0))
    sizes = (
        rounded_rows(problem.rows),
        problem.experts,
        splits * problem.n_blocks,
        ceil_div(problem.k_tiles, splits),
    )
    tile = (
        fitted(forced, parts, gpu.architecture) if forced else choose_tile(parts, *sizes, gpu, is_invariant)
    )
    if tile is None:
        raise ValueError(f"{forced} does not fit a multiprocessor of {gpu.architecture} with {parts}")
    tiles = most_m_blocks(problem.rows, problem.experts, tile.m) * ceil_div(problem.n_blocks, tile.n_blocks)
    kernel = Kernel(sm80_gemm, Sm80Gemm(tile, parts, Overlap.on(gpu.architecture)))
    queue.launch(kernel, splits * min(tiles, tile.resident_blocks * gpu.multiprocessors), params)
    if splits > 1:
        spec = AddSplits(Overlap.on(gpu.architecture), product.out.dtype)
        biases = [out.bias if out.bias and out.bias.dtype == dtype else None for dtype in FLOAT_DTYPES]
        kind = out.bias_dtype if out.bias else -1
        sum_params = SumParams(sums, *biases, product.out, kind, splits, product.out.size, problem.n)  # type: ignore[call-arg]
        launch_strided(queue, add_splits, spec, product.out.size, sum_params)


def _splits_for(rows: int, n_blocks: int, k_tiles: int, gpu: GPU) -> int:
    tiles = ceil_div(rows, 64) * ceil_div(n_blocks, 2)
    return max(min(gpu.multiprocessors // tiles, k_tiles // _LEAST_RANGE, _MOST_SPLITS), 1)


class SumParams(NamedTuple):
    sums: Annotated[Items, np.float32]
    bias_float32: Annotated[Items, np.float32]
    bias_bfloat16: Annotated[Items, np.uint16]
    bias_float16: Annotated[Items, np.uint16]
    out: Annotated[Items, "dtype"]
    bias_dtype: int64  # its place in FLOAT_DTYPES, or -1 if there is none
    splits: int64
    size: int64
    n: int64


@dataclass(frozen=True)
class AddSplits(Overlapping):
    dtype: np.dtype


@cuda.jit
def add_splits(spec: AddSplits, params: SumParams) -> None:
    spec.overlap.wait()
    for index in range(cuda.grid(1), params.size, cuda.gridsize(1)):
        total, channel = params.sums[index], index % params.n
        for split in range(1, params.splits):
            total = add(total, params.sums[split * params.size + index])
        if params.bias_dtype == 0:
            total = add(total, params.bias_float32[channel])
        elif params.bias_dtype == 1:
            total = add(total, reader(FLOAT_DTYPES[1])(params.bias_bfloat16[channel]))
        elif params.bias_dtype == 2:
            total = add(total, reader(FLOAT_DTYPES[2])(params.bias_float16[channel]))
        params.out[index] = writer(spec.dtype)(total)
