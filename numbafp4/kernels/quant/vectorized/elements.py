"""Encoding and decoding whole runs of a flat array, one byte to a code."""

import functools
from typing import Any

import numpy as np

from numbafp4.arithmetic.primitives import Int
from numbafp4.device.ptx.warp import block_index, thread_index
from numbafp4.device.specialise import inline
from numbafp4.formats import ElementFormat
from numbafp4.kernels.quant.vectorized.codec import Encoding, run_decoder, run_encoder
from numbafp4.kernels.quant.vectorized.tiles import ALIGNMENT, RUN, THREADS
from numbafp4.kernels.quant.vectorized.transfer import quad_loader, quad_storer, run_loader, run_storer
from numbafp4.rounding import Rounding
from numbafp4.runtime.kernel import ADDRESS, INT64, OldKernel
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.unroll import collect, for_each_group

# A thread loads this many runs before it stores any, to keep enough bytes in flight.
_ENCODED_RUNS, _DECODED_RUNS = 2, 4


def _flat_kernel(name: str, run: int, runs: int, load: Any, convert_and_store: Any) -> OldKernel:
    @inline
    def load_run(i: Int, context: Any) -> tuple:
        source, _, first, count, _, _ = context
        return (load(source, min(first + i * THREADS * run, count - run)),)

    @inline
    def finish_run(i: Int, loaded: tuple, context: Any) -> None:
        _, target, first, count, seed, offset = context
        position = first + i * THREADS * run
        if position < count:
            convert_and_store(loaded[0], target, position, seed, offset)

    load_all, finish_all = collect(load_run, runs), for_each_group(finish_run, 1, runs)

    def convert_runs(source: Int, target: Int, count: Int, seed: Int, offset: Int) -> None:
        context = (
            source,
            target,
            (block_index() * (THREADS * runs) + thread_index()) * run,
            count,
            seed,
            offset,
        )
        finish_all(load_all(context), context)

    return OldKernel(name, convert_runs, (ADDRESS, ADDRESS, INT64, INT64, INT64), THREADS)


@functools.cache
def encode_kernel(dtype: np.dtype, encoding: Encoding) -> OldKernel:
    size, load, encode, store = dtype.itemsize, run_loader(dtype, RUN), run_encoder(encoding), quad_storer(8)
    return _flat_kernel(
        f"encode runs {dtype} {encoding}",
        RUN,
        _ENCODED_RUNS,
        inline(lambda x, position: load(x + position * size)),
        inline(lambda values, codes, at, seed, offset: store(encode(values, offset + at, seed), codes + at)),
    )


@functools.cache
def decode_kernel(element: ElementFormat, dtype: np.dtype, architecture: str) -> OldKernel:
    size, run = dtype.itemsize, ALIGNMENT // dtype.itemsize
    load, decode, store = (
        quad_loader(8, run),
        run_decoder(element, 8, run, architecture),
        run_storer(dtype, run),
    )
    return _flat_kernel(
        f"decode runs {element} {dtype} {architecture}",
        run,
        _DECODED_RUNS,
        inline(lambda codes, position: load(codes + position)),
        inline(lambda quads, out, position, seed, offset: store(decode(quads), out + position * size)),
    )


def encode(queue: Queue, x: DeviceArray, encoding: Encoding, rounding: Rounding, codes: DeviceArray) -> int:
    """Returns how many values it took: all but the last few."""
    count = x.size // RUN * RUN
    blocks = -(-count // (THREADS * _ENCODED_RUNS * RUN))
    queue.launch(encode_kernel(x.dtype, encoding), blocks, x, codes, count, rounding.seed, rounding.offset)
    return count


def decode(
    queue: Queue, codes: DeviceArray, element: ElementFormat, out: DeviceArray, architecture: str
) -> int:
    """Returns how many codes it took: all but the last few."""
    count = codes.size // RUN * RUN
    blocks = -(-count * out.dtype.itemsize // (THREADS * _DECODED_RUNS * ALIGNMENT))
    queue.launch(decode_kernel(element, out.dtype, architecture), blocks, codes, out, count, 0, 0)
    return count
