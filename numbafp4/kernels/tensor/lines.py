"""Where a tile's weights lie, in the buffer and in a stage.

A line of a tile is one run of the buffer, or several *parts*, which a stage holds one after the other:

    narrow operands  a run of slabs, and the next along K; for 4-bit multiplies, the next three
    SwiGLU           32 gates for each strip, and their `up` channels, half of N further on

For SwiGLU the lower 16 lanes of each warp read gates and the upper 16 their partners, so that the epilogue
joins them with a shuffle, and one prepared layout serves every use.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbafp4.arithmetic.primitives import Int, i32
from numbafp4.device.specialise import inline
from numbafp4.kernels.gemm.layout import HEADER_BYTES, WARP_N
from numbafp4.kernels.tensor.variant import Variant


class Source(NamedTuple):
    """A tile's first line in the buffer. All are in bytes."""

    address: Int
    size: Int  # of a part
    part_step: Int
    line_step: Int


@functools.cache
def source_finder(variant: Variant) -> Callable[[Any, Any], Source]:
    """`source = source_of(problem, work)`."""
    atom_bytes, fragment_bytes = variant.codes.atom_bytes, variant.codes.fragment_bytes
    part_bytes, slabs_per_line, joins_halves = (
        variant.part_bytes,
        variant.slabs_per_line,
        variant.joins_halves,
    )

    @inline
    def source_of(problem: Any, work: Any) -> Source:
        pitch = problem.strips * atom_bytes
        address = (
            problem.weights + HEADER_BYTES + work.expert * problem.slabs * pitch + work.strip * part_bytes
        )
        part_step = (problem.output.n >> 1) // WARP_N * fragment_bytes if joins_halves else pitch
        return Source(address, i32(work.strips * part_bytes), part_step, slabs_per_line * pitch)

    return source_of


@functools.cache
def seating(variant: Variant) -> Callable[[Int], tuple[Int, Int]]:
    """`part, reader = seat_of(thread)`: the part that a thread starts in, and its place among the readers."""
    if variant.joins_halves:
        return inline(lambda thread: (i32(thread >> 4 & 1), i32(thread >> 5 << 4 | thread & 15)))
    return inline(lambda thread: (i32(0), i32(thread)))
