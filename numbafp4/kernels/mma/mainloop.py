"""The loop along K. A thread's sums are ordered by 16 tokens, then by strip, then by 8 tokens."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int, i32, minimum, select
from numbafp4.device.ptx import mma
from numbafp4.device.ptx.copies import wait_for_copies
from numbafp4.device.ptx.memory import load_words, shared_base
from numbafp4.device.ptx.warp import sync_threads
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import K_TILE_BYTES, K_TILE_SCALE_BYTES
from numbafp4.kernels.grid import pieces
from numbafp4.kernels.mma.pipeline import line_copier, swizzled
from numbafp4.kernels.mma.tile import STEP, THREADS, MmaTile
from numbafp4.kernels.tensor.decode import line_decoder
from numbafp4.kernels.tensor.scaling import NO_FACTORS, channel_factors, promote, span_finder, token_factor
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.unroll import collect, map_groups, map_values

_load_four = load_words("shared", 4)


@functools.cache
def _line_multiplier(tile: MmaTile, variant: Variant) -> Callable[[tuple, Any], tuple]:
    """`sums = multiply(sums, (weights, x_rows, x_scales, rows, factors))`."""
    multiply = mma.multiply(variant.types)
    promotes, by_token = variant.promotes, variant.promotes_by_token
    load_steps = collect(inline(lambda step, rows: (mma.load_matrices(rows[0][step] + rows[1]),)), 4)
    zeros, no_scales, has_scales = (variant.zero,) * 4, (np.int32(0),) * 4, bool(variant.types.scale)

    @inline
    def load_scales(address: Int) -> tuple:
        return (
            (_load_four(address), _load_four(address + 8 * K_TILE_SCALE_BYTES))
            if has_scales
            else (no_scales, no_scales)
        )

    @inline
    def eight_tokens(index: Int, totals: tuple, context: Any) -> tuple:
        weights, x, x_scales, (channels, place, span), first_token = context
        a, half, scales, sums = (
            weights[index // 2],
            index % 2 * 2,
            x_scales[index % 2],
            zeros if promotes else totals,
        )
        sums = multiply(sums, a[0:4], (x[0][half], x[0][half + 1]), a[-4], scales[0])
        sums = multiply(sums, a[4:8], (x[1][half], x[1][half + 1]), a[-3], scales[1])
        sums = multiply(sums, a[8:12], (x[2][half], x[2][half + 1]), a[-2], scales[2])
        sums = multiply(sums, a[12:16], (x[3][half], x[3][half + 1]), a[-1], scales[3])
        token, tokens = first_token + index % 2 * 8, NO_FACTORS
        if by_token:
            tokens = token_factor(place, span, token), token_factor(place, span, token + 1)
        return promote(totals, sums, channels[index // 2], tokens) if promotes else sums

    every_strip = map_groups(eight_tokens, 4, 2 * tile.strips)

    @inline
    def sixteen_tokens(index: Int, sums: tuple, context: Any) -> tuple:
        (weights, x_rows, x_scales, rows, factors), token = context, index * STEP
        if index and token >= rows:
            return sums
        x, scales = (
            load_steps((x_rows, token * K_TILE_BYTES)),
            load_scales(x_scales + token * K_TILE_SCALE_BYTES),
        )
        return every_strip(sums, (weights, x, scales, factors, token))

    return map_groups(sixteen_tokens, 8 * tile.strips, tile.tokens // STEP)


@functools.cache
def mainloop(tile: MmaTile, variant: Variant, careful: bool) -> Callable[..., tuple]:
    """`sums = run(problem, work, x, targets, role)`."""
    stages, stage_bytes, x_bytes, part_bytes = tile.stages, tile.stage_bytes, tile.x_bytes, variant.part_bytes
    (start, copy), wait = line_copier(tile, variant), wait_for_copies(stages - 2)
    decode, multiply = line_decoder(variant, tile.strips, careful), _line_multiplier(tile, variant)
    span_of, factors_vary, first_scale = (
        span_finder(variant),
        variant.factors_vary,
        tile.tokens * K_TILE_BYTES,
    )
    zeros, teams, ring_bytes = (variant.zero,) * tile.sums, tile.teams, tile.ring_bytes

    @inline
    def decode_strip(strip: Int, context: Any) -> tuple:
        stage, thread = context
        return (decode(stage + x_bytes + strip * part_bytes, thread),)

    @inline
    def fetch(target: Any, span: Int) -> tuple:
        return channel_factors(target.place, span) if factors_vary else NO_FACTORS

    @inline
    def x_row(step: Int, context: Any) -> tuple:
        """A load's matrices are the two halves of a step, for eight tokens and then the next eight."""
        stage, lane = context
        return (i32(stage + swizzled(lane & 7 | (lane & 16) >> 1, 2 * step + (lane >> 3 & 1))),)

    decode_all, x_rows = collect(decode_strip, tile.strips), collect(x_row, 4)
    fetch_all = map_values(fetch, tile.strips)

    @inline
    def run(problem: Any, work: Any, x: Any, targets: Any, role: Any) -> tuple:
        share, thread = pieces(problem.lines, teams), role.thread
        line, first = i32(role.team * share), i32(shared_base() + role.team * ring_bytes)
        end, barrier = minimum(line + share, problem.lines), 2 + role.team if teams > 1 else 0
        cursor, extent = start(problem, work, x, line, thread)
        for ahead in range(stages - 1):
            cursor = copy(i32(first + ahead * stage_bytes), cursor, extent, i32(line + ahead) < end)
        sums, last = zeros, i32(first + (stages - 1) * stage_bytes)
        stage, free = first, last
        while line < end:
            wait()
            sync_threads(barrier, THREADS)  # this line has landed for all, and all have left the one before
            cursor = copy(free, cursor, extent, i32(line + stages - 1) < end)
            factors = fetch_all(targets, span_of(line)), targets[0].place, span_of(line)
            weights = decode_all((stage, thread))
            x_scales = i32(stage + first_scale + (thread >> 2 & 7) * K_TILE_SCALE_BYTES)
            sums = multiply(sums, (weights, x_rows((stage, thread & 31)), x_scales, work.rows, factors))
            line, free = i32(line + 1), stage
            stage = i32(select(stage == last, first, stage + stage_bytes))
        sync_threads(barrier, THREADS)  # before the next tile's copies start
        return sums

    return run
