"""Float32 factors for a product's sums, from an operand's scales: `[matrices, spans of K, rows]`."""

import functools

import numpy as np

from numbafp4.arithmetic.primitives import i32, multiply
from numbafp4.arithmetic.scales import multiplier_for
from numbafp4.compat import import_cuda
from numbafp4.formats import BlockFormat
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.operands import Packed
from numbafp4.runtime.kernel import INT64, Items, OldKernel, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_RUN = 4


@functools.cache
def factors_kernel(format: BlockFormat, with_scales: bool, gain: float) -> OldKernel:
    multiplier_of, has_global_scale, boost = multiplier_for(format), format.has_global_scale, np.float32(gain)

    def find_factors(
        scales: Items,
        global_scales: Items,
        factors: Items,
        rows: int,
        spans: int,
        height: int,
        scale_rows: int,
        matrix_step: int,
        span_step: int,
        count: int,
    ) -> None:
        """A thread takes a run of a row's scales, which share a sector of memory."""
        runs = (spans + _RUN - 1) // _RUN
        for index in range(cuda.grid(1), count, cuda.gridsize(1)):
            (matrix, run), row = divmod(index // rows, runs), index % rows
            shared = global_scales[matrix] if has_global_scale else np.float32(1)
            source, target = (matrix * scale_rows + row // height) * spans, matrix * matrix_step + row
            for span in range(run * _RUN, min((run + 1) * _RUN, spans)):
                factor = multiplier_of(i32(scales[source + span]), shared) if with_scales else shared
                factors[target + span * span_step] = multiply(factor, boost)

    arrays = [pointer_to(dtype) for dtype in (np.uint8 if format.scale else np.int32, np.float32, np.float32)]
    return OldKernel(f"factors {format} {with_scales} {gain}", find_factors, (*arrays, *[INT64] * 7), THREADS)


def fill_factors(
    queue: Queue, packed: Packed, with_scales: bool, gain: float, factors: DeviceArray, steps: tuple[int, int]
) -> None:
    """Without `with_scales` they are the global scales alone. `steps` are between matrices and spans."""
    blocking = packed.blocking
    spans = blocking.blocks_across if with_scales else 1
    count = blocking.matrices * -(-spans // _RUN) * blocking.rows
    sizes = (blocking.rows, spans, blocking.rows_per_scale, blocking.scale_rows, *steps, count)
    kernel = factors_kernel(blocking.format, with_scales, gain)
    queue.launch(kernel, blocks_for(count, queue.gpu), packed.scales, packed.global_scale, factors, *sizes)
