"""Turning an operand's scales into the fp32 scales that multiply a product's sums."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import float32, int64

from numbafp4.arithmetic.primitives import ceil_div, i32, multiply
from numbafp4.arithmetic.scales import multiplier_for
from numbafp4.compat import import_cuda
from numbafp4.formats import BlockFormat
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import Items, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

# A thread takes this many of a row's scales, which share a sector of memory.
_RUN = 4


class Params(NamedTuple):
    scales: Annotated[Items, "scale_dtype"]
    global_scales: Annotated[Items, np.float32]
    out: Annotated[Items, np.float32]
    gain: float32
    matrices: int64
    rows: int64
    spans: int64
    rows_per_scale: int64
    scale_rows: int64
    band_rows: int64
    matrix_step: int64
    span_step: int64


@dataclass(frozen=True)
class Fp32Scales:
    format: BlockFormat
    with_blocks: bool
    launch_config = LaunchConfig(THREADS)

    @property
    def scale_dtype(self) -> type:
        return np.uint8 if self.format.scale else np.int32


@cuda.jit
def find_fp32_scales(spec: Fp32Scales, params: Params) -> None:
    rows, spans, runs = params.rows, params.spans, ceil_div(params.spans, _RUN)
    for index in range(cuda.grid(1), params.matrices * runs * rows, cuda.gridsize(1)):
        (matrix, run), row = divmod(index // rows, runs), index % rows
        band = (matrix * rows + row) // params.band_rows
        shared = params.global_scales[band] if spec.format.has_global_scale else np.float32(1)
        source = (matrix * params.scale_rows + row // params.rows_per_scale) * spans
        target = matrix * params.matrix_step + row
        for span in range(run * _RUN, min((run + 1) * _RUN, spans)):
            scale = shared
            if spec.with_blocks:
                scale = multiplier_for(spec.format)(i32(params.scales[source + span]), shared)
            params.out[target + span * params.span_step] = multiply(scale, params.gain)


def fill_fp32_scales(
    queue: Queue, packed: Packed, with_blocks: bool, gain: float, out: DeviceArray, matrix_step: int
) -> None:
    """Write `gain` times the global scales, and the blocks' too if asked. `out` is `[..., spans, rows]`."""
    blocking, span_step = packed.blocking, out.shape[-1]
    spans = blocking.blocks_across if with_blocks else 1
    sizes = (blocking.matrices, blocking.rows, spans, blocking.rows_per_scale, blocking.scale_rows)
    params = Params(
        packed.scales, packed.global_scale, out, gain, *sizes, blocking.band_rows, matrix_step, span_step
    )
    blocks = blocks_for(blocking.matrices * ceil_div(spans, _RUN) * blocking.rows, queue.gpu)
    queue.launch(Kernel(find_fp32_scales, Fp32Scales(blocking.format, with_blocks)), blocks, params)
