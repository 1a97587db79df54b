"""Quantising with a float32 scale for each row. A block reads its row twice, the second time from cache."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from numba import int32, int64

from numbafp4.arithmetic.hadamard import rotate
from numbafp4.arithmetic.primitives import Int, i32, maximum
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.memory import store_words
from numbafp4.device.ptx.warp import block_index, thread_index, warp_maximum
from numbafp4.device.specialise import device
from numbafp4.kernels.grid import Overlap, udiv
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
    seed: int64
    offset: int64
    targets: Annotated[Any, "targets.params"]


@cuda.jit
def quantize_rows(spec: "QuantizeRows", params: Params) -> None:
    spec.overlap.wait()
    x, writer, targets, step = params.x, spec.writer, spec.targets, spec.threads * RUN
    row, matrix = block_index(), udiv(block_index(), x.rows)
    start, largest = x.address + matrix * x.matrix_pitch + (row - matrix * x.rows) * x.pitch, i32(0)
    for column in range(thread_index() * RUN, x.columns, step):
        largest = maximum(largest, run_maximum(spec.load(start, column)))
    largest = across_warps(warp_maximum(largest), spec.threads // 32, spec.threads)
    scale, factor = writer.recipe.choose(largest, writer.recipe.matrix(largest), ())
    for column in range(thread_index() * RUN, x.columns, step):
        position = params.offset + row * x.columns + column
        quads = writer.encode(spec.load(start, column), factor, position, params.seed)
        for index in range(targets.count(params.targets)):
            target = targets.row(params.targets, row, index)
            if target >= 0:
                writer.store(params.data, target * x.columns + column, quads)
                if column == 0:
                    store_words("global", 1)(params.scales + 4 * target, (scale,))


@dataclass(frozen=True)
class QuantizeRows:
    floats: FloatRun
    hadamard: bool
    threads: int
    writer: RunWriter
    overlap: Overlap
    targets: Any = InOrder()

    @property
    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(self.threads, 4 * self.threads, uses_pdl=self.overlap.uses_pdl)

    @device
    def load(self, row_address: Int, column: Int) -> tuple:
        values = self.floats.load(row_address + column * self.floats.dtype.itemsize)
        return rotate(values) if self.hadamard else values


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
    threads = 32 if x.columns <= 1024 else 128 if x.columns <= 8192 else 512
    spec = QuantizeRows(FloatRun(dtype, RUN), out.blocking.hadamard, threads, writer, overlap, targets[0])
    params = Params(x, out.data, out.scales, rounding.seed, rounding.offset, targets[1])
    queue.launch(Kernel(quantize_rows, spec), stack.depth * x.rows, params)
