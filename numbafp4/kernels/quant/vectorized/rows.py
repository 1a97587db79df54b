"""Quantising with a float32 scale for each row. A block reads its row twice, the second time from cache."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from numba import int32

from numbafp4.arithmetic.hadamard import rotate
from numbafp4.arithmetic.primitives import Int, i32, maximum
from numbafp4.arithmetic.recipes import Choice
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.memory import store_words
from numbafp4.device.ptx.warp import block_index, thread_index, warp_maximum
from numbafp4.device.specialise import device, inline
from numbafp4.kernels.grid import Overlap, udiv
from numbafp4.kernels.quant.vectorized.codec import Draws
from numbafp4.kernels.quant.vectorized.maxima import across_warps, run_maximum
from numbafp4.kernels.quant.vectorized.quantize import RunWriter
from numbafp4.kernels.quant.vectorized.tiles import RUN, Matrices, Stack
from numbafp4.kernels.quant.vectorized.transfer import FloatRun
from numbafp4.operands import Packed
from numbafp4.rounding import Rounding
from numbafp4.runtime.kernel import Address, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue

cuda = import_cuda()


@dataclass(frozen=True)
class InOrder:
    """Says which rows of the result a row goes to: here, just its own. A negative one is skipped."""

    params: ClassVar = int32

    @device
    def count(self, _: Any) -> Int:
        return 1

    @device
    def row(self, _: Any, row: Int, index: Int) -> Int:
        return row


class Params(NamedTuple):
    x: Matrices
    data: Address
    scales: Address
    draws: Draws
    targets: Annotated[Any, "targets.params"]


@cuda.jit
def quantize_rows(spec: "QuantizeRows", params: Params) -> None:
    spec.overlap.wait()
    x, writer, targets, row = params.x, spec.writer, spec.targets, block_index()
    start, first = row_address(x, row), writer.encoder.first_position(params.draws) + row * x.columns
    scale, factor = spec.choose(start, x.columns)
    for column in range(thread_index() * RUN, x.columns, spec.threads * RUN):
        quads = writer.encode(spec.load(start, column), factor, first + column, params.draws.seed)
        for index in range(targets.count(params.targets)):
            target = targets.row(params.targets, row, index)
            if target >= 0:
                writer.store(params.data, target * x.columns + column, quads)
                if column == 0:
                    store_words("global", 1)(params.scales + 4 * target, (scale,))


@inline
def row_address(x: Matrices, row: Int) -> Int:
    """Rows are counted through all the matrices."""
    matrix = udiv(row, x.rows)
    return x.address + matrix * x.matrix_pitch + (row - matrix * x.rows) * x.pitch


@dataclass(frozen=True)
class Rows:
    """The start of a spec for a kernel whose blocks each quantise a row."""

    floats: FloatRun
    hadamard: bool
    threads: int
    writer: RunWriter
    overlap: Overlap

    @property
    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(self.threads, 4 * self.threads, uses_pdl=self.overlap.uses_pdl)

    @device
    def choose(self, start: Int, columns: Int) -> Choice:
        largest, recipe = i32(0), self.writer.recipe
        for column in range(thread_index() * RUN, columns, self.threads * RUN):
            largest = maximum(largest, run_maximum(self.load(start, column)))
        largest = across_warps(warp_maximum(largest), self.threads // 32, self.threads)
        return recipe.choose(largest, recipe.matrix(largest), ())

    @device
    def load(self, start: Int, column: Int) -> tuple:
        values = self.floats.load(start + column * self.floats.dtype.itemsize)
        return rotate(values) if self.hadamard else values


@dataclass(frozen=True)
class QuantizeRows(Rows):
    targets: Any = InOrder()


def threads_for(columns: int) -> int:
    return 32 if columns <= 1024 else 128 if columns <= 8192 else 512


def quantize(
    queue: Queue,
    stack: Stack,
    dtype: np.dtype,
    writer: RunWriter,
    rounding: Rounding,
    out: Packed,
    targets: tuple[Any, Any] = (InOrder(), 0),
) -> None:
    """`targets` is a part like `InOrder`, and its params."""
    x, overlap = stack.matrices, Overlap.on(queue.gpu.architecture)
    threads = threads_for(x.columns)
    spec = QuantizeRows(FloatRun(dtype, RUN), out.blocking.hadamard, threads, writer, overlap, targets[0])
    params = Params(x, out.data, out.scales, Draws.of(rounding), targets[1])
    queue.launch(Kernel(quantize_rows, spec), stack.depth * x.rows, params)
