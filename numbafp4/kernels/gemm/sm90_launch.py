"""Launching the Hopper kernel: its spec, its tensor maps and its grid."""

import dataclasses

from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.kernels.gemm.decoders import RawBytes
from numbafp4.kernels.gemm.epilogues import FloatEpilogue, MappedOutput
from numbafp4.kernels.gemm.guesses import most_m_blocks, rounded_rows
from numbafp4.kernels.gemm.loaders import Boxes, IndexedRows
from numbafp4.kernels.gemm.plan import EPILOGUES, Parts, Plan
from numbafp4.kernels.gemm.scaling import Promotion
from numbafp4.kernels.gemm.sm90 import Sm90Gemm, sm90_gemm
from numbafp4.kernels.gemm.sm90_blocks import BlockScaledGemm
from numbafp4.kernels.gemm.sm90_costs import Sizes, choose_tile
from numbafp4.kernels.gemm.sm90_tiles import Sm90Tile, fitted, tiles_for
from numbafp4.runtime.kernel import Kernel, TensorMap
from numbafp4.runtime.queue import Queue

DESCRIPTION = "the Hopper kernel (TMA and wgmma)"


def launch(queue: Queue, plan: Plan, forced: Sm90Tile | None = None, splits: int = 1) -> None:
    (parts, params, product), out = plan, plan.product.out
    pitch = out.shape[-1] * out.dtype.itemsize
    parts = dataclasses.replace(parts, is_token_major=_suits_token_major(plan, forced))
    if _may_stage(parts, forced) and out.dtype.itemsize == 2 and not (out.pointer | pitch) % 16:
        parts = dataclasses.replace(parts, has_aligned_rows=True)
    x, problem, blocks = params.x, params.problem, queue.gpu.multiprocessors
    if forced is None:
        sizes = Sizes(rounded_rows(problem.rows), problem.experts, problem.n_blocks, problem.k_tiles, blocks)
        tile, splits = choose_tile(parts, sizes, product.compute.batch_invariant)
    else:
        fitting, splits = fitted(forced, parts), min(splits, ceil_div(problem.k_tiles, forced.split_k))
        if fitting is None or not (fitting.is_serial or fitting.can_split(splits)):
            raise ValueError(f"{forced} does not fit a multiprocessor with {parts} in {splits} splits")
        tile = fitting
    if parts.gathers_rows:
        x = IndexedRows(x, product.x.order)
    else:
        box_rows = min(tile.box_rows, problem.rows)  # TMA is slow to fill rows past the end with zeros
        x = Boxes(TensorMap(x.address, problem.rows, x.size // 2, x.pitch, box_rows), box_rows)
    cluster, blocks = tile.cluster, blocks - blocks % tile.cluster
    if splits > 1 and not tile.is_serial:
        m_blocks = most_m_blocks(problem.rows, problem.experts, tile.m)
        cluster, blocks = splits, splits * m_blocks * ceil_div(problem.n_blocks, tile.n_blocks)
    spec = (BlockScaledGemm if parts.is_token_major else Sm90Gemm)(tile, parts)
    if spec.is_staged:
        matrix = TensorMap(out, problem.rows, out.shape[-1], pitch, *spec.output_box)
        params = params._replace(out=MappedOutput._make((*params.out, matrix)))
    params = params._replace(x=x, problem=problem._replace(splits=splits))
    queue.launch(Kernel(sm90_gemm, spec), blocks, params, cluster)


def _may_stage(parts: Parts, forced: Sm90Tile | None) -> bool:
    """Other products ignore the output's alignment, and so need half the variants."""
    has_tile = any(tile.stages_output for tile in ([forced] if forced else tiles_for(parts)))
    return type(parts.epilogue) in EPILOGUES.values() and (has_tile or parts.is_token_major)


def _suits_token_major(plan: Plan, forced: Sm90Tile | None) -> bool:
    kinds = type(plan.parts.decoder), type(plan.parts.epilogue), plan.parts.promotion
    product = plan.product
    if forced is None:  # a few rows would leave most of a slice empty
        has_slices = product.compute.batch_invariant or product.rows > 64 * product.layout.experts
    else:
        has_slices = (forced.n_blocks, forced.m_step, forced.m % 128) == (2, 64, 0)
    return (
        kinds == (RawBytes, FloatEpilogue, Promotion(True, True))
        and plan.product.layout.is_level
        and has_slices
    )
