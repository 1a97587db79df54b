"""Choosing the kernel family and tile for a grouped product on a GPU."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16
from numbafp4.kernels import repack
from numbafp4.kernels.convert import contiguous
from numbafp4.kernels.hopper import cost
from numbafp4.kernels.hopper import kernel as hopper
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.portable import gemm as portable
from numbafp4.kernels.portable.gemm import PortableTile
from numbafp4.kernels.product import Product
from numbafp4.ptx.architectures import HOPPER
from numbafp4.runtime import replay
from numbafp4.runtime.queue import GPU, Queue
from numbafp4.runtime.views import DeviceArray, View

Tile = HopperTile | PortableTile

_forced: ContextVar[Tile | None] = ContextVar("forced_tile", default=None)


@contextlib.contextmanager
def forced(tile: Tile) -> Iterator[None]:
    """For tests and tuning: every product inside uses this tile, and so its family."""
    token = _forced.set(tile)
    replay.forget()
    try:
        yield
    finally:
        _forced.reset(token)
        replay.forget()


def choose_tile(gpu: GPU, rows: int, experts: int, n: int, k: int, compute_dtype: np.dtype) -> Tile:
    if gpu.architecture in HOPPER and compute_dtype == BFLOAT16:
        return cost.choose_tile(rows, experts, n, k, gpu.multiprocessors)
    return portable.choose_tile(rows, experts, gpu)


def multiply(
    queue: Queue,
    x: View,
    weights: DeviceArray | tuple[View, View],
    groups: View | None,
    bias: View | None,
    out: DeviceArray,
    rows: int,
    experts: int,
    n: int,
    k: int,
    compute_dtype: np.dtype,
) -> None:
    """`weights` are slabs, or packed data and scales. Operands on the host are copied to the GPU."""
    if not out.nbytes:
        return
    if isinstance(weights, tuple):
        buffer = queue.temporary((repack.size_of(weights[0], k),), np.uint8)
        repack.repack(queue, *weights, k, buffer)
        weights = buffer
    product = Product(
        queue.resident(x),
        weights,
        None if groups is None else contiguous(queue, queue.resident(groups)),
        None if bias is None else contiguous(queue, queue.resident(bias)),
        out,
        rows,
        experts,
        n,
        k,
        compute_dtype,
    )
    tile = _forced.get() or choose_tile(queue.gpu, rows, experts, n, k, compute_dtype)
    if isinstance(tile, PortableTile):
        portable.multiply_grouped(queue, product, tile)
    elif k:
        hopper.multiply_grouped(queue, product, tile)
    else:  # the copy engine cannot describe an empty matrix
        portable.multiply_grouped(queue, product, portable.choose_tile(rows, experts, queue.gpu))
