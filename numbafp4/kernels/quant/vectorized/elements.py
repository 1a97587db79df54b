"""Encoding and decoding whole runs of a flat array, one byte to a code."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.primitives import Int, ceil_div
from numbafp4.compat import import_cuda
from numbafp4.device.ptx.warp import block_index, thread_index
from numbafp4.device.specialise import device, unrolled
from numbafp4.kernels.quant.vectorized.codec import RunDecoder, RunEncoder
from numbafp4.kernels.quant.vectorized.tiles import RUN, THREADS
from numbafp4.kernels.quant.vectorized.transfer import CodeRun, FloatRun
from numbafp4.rounding import Rounding
from numbafp4.runtime.kernel import Address, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


class Params(NamedTuple):
    source: Address
    target: Address
    total: int64
    seed: int64
    offset: int64


@cuda.jit
def convert_runs(spec: Any, params: Params) -> None:
    """A thread loads all its runs before it stores any, to keep enough bytes in flight."""
    first, step = (block_index() * (THREADS * spec.runs) + thread_index()) * spec.run, THREADS * spec.run
    last = params.total - spec.run
    loaded = tuple(spec.load(params, min(first + i * step, last)) for i in unrolled(spec.runs))
    for i in unrolled(spec.runs):
        if first + i * step < params.total:
            spec.finish(params, first + i * step, loaded[i])


@dataclass(frozen=True)
class Encode:
    dtype: np.dtype
    encoder: RunEncoder

    run: ClassVar = RUN
    runs: ClassVar = 2
    codes: ClassVar = CodeRun(8)
    launch_config: ClassVar = LaunchConfig(THREADS)

    @property
    def floats(self) -> FloatRun:
        return FloatRun(self.dtype, RUN)

    @device
    def load(self, params: Params, position: Int) -> tuple:
        return self.floats.load(params.source + position * self.dtype.itemsize)

    @device
    def finish(self, params: Params, position: Int, values: tuple) -> None:
        quads = self.encoder.encode(values, params.offset + position, params.seed)
        self.codes.store(params.target + position, quads)


@dataclass(frozen=True)
class Decode:
    dtype: np.dtype
    decoder: RunDecoder

    runs: ClassVar = 4
    launch_config: ClassVar = LaunchConfig(THREADS)

    @property
    def run(self) -> int:
        return self.decoder.length

    @property
    def codes(self) -> CodeRun:
        return CodeRun(8, self.run)

    @property
    def floats(self) -> FloatRun:
        return FloatRun(self.dtype, self.run)

    @device
    def load(self, params: Params, position: Int) -> tuple:
        return self.codes.load(params.source + position)

    @device
    def finish(self, params: Params, position: Int, quads: tuple) -> None:
        self.floats.store(params.target + position * self.dtype.itemsize, self.decoder.decode(quads))


def convert(
    queue: Queue, spec: Encode | Decode, source: DeviceArray, target: DeviceArray, rounding: Rounding
) -> int:
    """Return how many items it took: all but the last few."""
    total = source.size // RUN * RUN
    params = Params(source, target, total, rounding.seed, rounding.offset)
    queue.launch(Kernel(convert_runs, spec), ceil_div(total, THREADS * spec.runs * spec.run), params)
    return total
