"""Choosing the kernel family and tile for a grouped product on a GPU."""

import contextlib
from contextvars import ContextVar
from typing import Any

import numpy as np

from numbafp4.arithmetic.activations import GPT_OSS
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.device.ptx.architectures import ARCHITECTURES, DESKTOP_BLACKWELL, HOPPER
from numbafp4.kernels import known_answers
from numbafp4.kernels.gemm import repack, tokens
from numbafp4.kernels.gemm import simt as portable
from numbafp4.kernels.gemm.layout import WARP_N, layout_of
from numbafp4.kernels.gemm.product import Product, Tokens
from numbafp4.kernels.gemm.simt import SimtTile
from numbafp4.kernels.hopper import kernel as hopper
from numbafp4.kernels.hopper.tile import HopperTile
from numbafp4.kernels.mma import kernel as mma
from numbafp4.kernels.mma.tile import MmaTile
from numbafp4.kernels.quant.convert import contiguous, copy
from numbafp4.kernels.tensor.epilogue import OUT_DTYPES
from numbafp4.operands import Packed, Weights
from numbafp4.runtime import first_use
from numbafp4.runtime.plan_cache import overridden
from numbafp4.runtime.queue import GPU, Queue
from numbafp4.runtime.views import DeviceArray, View

Tile = HopperTile | MmaTile | SimtTile

# Each run of a host `x` starts the copying threads again, which can take over a millisecond.
_RUN_BYTES = 128 << 20
_FAMILIES = {HopperTile: hopper, MmaTile: mma, SimtTile: portable}
_forced: ContextVar[tuple[Any, Tile | None]] = ContextVar("forced_kernel", default=(None, None))


def forced(choice: Tile | type[Tile]) -> contextlib.AbstractContextManager[Any]:
    """For tests and tuning: products inside use this tile, or any of this class, wherever it can serve."""
    is_class = isinstance(choice, type)
    return overridden(_forced, (_FAMILIES[choice], None) if is_class else (_FAMILIES[type(choice)], choice))  # type: ignore


def family_for(gpu: GPU, compute_dtype: np.dtype) -> Any:
    """The module whose `multiply_grouped` serves the usual blocks."""
    if compute_dtype != BFLOAT16 or gpu.architecture not in ARCHITECTURES:
        return portable
    return _forced.get()[0] or (hopper if gpu.architecture in HOPPER else mma)


def family_of(gpu: GPU, x: DeviceArray | Packed, weights: Weights, compute_dtype: np.dtype) -> Any:
    is_usual = weights.blocking.columns and tokens.suits_tensor_cores(x, layout_of(weights.blocking))
    return family_for(gpu, compute_dtype) if is_usual else portable


def can_fuse(gpu: GPU, x: DeviceArray, weights: Weights, compute_dtype: np.dtype, activation: str) -> bool:
    """Whether the product's epilogue can apply the activation. Halves of N must not share a quarter."""
    has_partners = activation == GPT_OSS or weights.blocking.shape[1] % (2 * WARP_N) == 0
    return has_partners and family_of(gpu, x, weights, compute_dtype) is not portable


def multiply(
    queue: Queue,
    x: DeviceArray | Packed,
    weights: Weights,
    groups: View | None,
    out: DeviceArray,
    compute_dtype: np.dtype,
    activation: str | None = None,
) -> None:
    """Weights and groups on the host are copied to the GPU. An `activation` must be one that `can_fuse`."""
    if not out.nbytes:
        return
    blocking, bias, slabs = weights.blocking, weights.bias, _slabs(queue, weights)
    layout, (_, n, k) = layout_of(blocking), blocking.shape
    family = family_of(queue.gpu, x, weights, compute_dtype)
    if not isinstance(x, Packed):
        values = tokens.rotated(queue, x) if blocking.hadamard else x
        is_ready = family is not portable or values.dtype == BFLOAT16
        operand = Tokens(values if is_ready else contiguous(queue, values, compute_dtype))
    elif family is portable:
        operand = Tokens(tokens.decoded(queue, x, FLOAT32))
    else:
        types = tokens.multiply_for(x.blocking, layout.codes, first_use.usable_architecture(queue.gpu))
        if types.architectures == DESKTOP_BLACKWELL:
            formats = (x.blocking.format, blocking.format)
            known_answers.require_product(queue, types, *formats, multiply)
        operand = tokens.unrounded(queue, x, types, layout.codes)
    resident = [None if part is None else contiguous(queue, queue.resident(part)) for part in (groups, bias)]
    rows = out.size // out.shape[-1]
    sums = out if family is portable or out.dtype in OUT_DTYPES else queue.temporary(out.shape, FLOAT32)
    if sums is not out:
        copy(queue, out, sums)  # rows that no expert has must come back unchanged
    launch(
        queue, family, Product(operand, slabs, layout, resident[0], resident[1], sums, rows, n, k, activation)
    )
    if sums is not out:
        copy(queue, sums, out)


def multiply_from_host(
    queue: Queue,
    x: np.ndarray,
    weights: Weights,
    offsets: np.ndarray | None,
    out: DeviceArray,
    compute_dtype: np.dtype,
) -> None:
    """A large `x` goes up a run of rows at a time, and each is copied while the last is multiplied."""
    run_count = -(-x.nbytes // _RUN_BYTES)
    if run_count < 2 or not x.flags.c_contiguous:
        multiply(queue, queue.resident(x), weights, offsets, out, compute_dtype)
        return
    x = x.reshape(-1, x.shape[-1])
    out, step = out.reinterpret((len(x), out.shape[-1])), max(-(-len(x) // (run_count * 256)), 4) * 256
    weights = Weights(
        weights.blocking,
        _slabs(queue, weights),
        None if weights.bias is None else queue.resident(weights.bias),
    )
    runs = [(first, min(first + step, len(x))) for first in range(0, len(x), step)]
    table = (
        None if offsets is None else queue.resident(np.array([offsets.clip(*run) - run[0] for run in runs]))
    )
    staged = queue.temporary((step, x.shape[1]), x.dtype.newbyteorder("="))
    for index, (first, end) in enumerate(runs):
        queue.upload(rows := staged[: end - first,], x[first:end])
        multiply(queue, rows, weights, table and table[index,], out[first:end,], compute_dtype)


def _slabs(queue: Queue, weights: Weights) -> DeviceArray:
    if not isinstance(weights.stored, Packed):
        return weights.stored
    slabs = queue.temporary((repack.size_of(weights.blocking),), np.uint8)
    repack.repack(queue, weights.stored, slabs)
    return slabs


def launch(queue: Queue, family: Any, product: Product) -> None:
    chosen, tile = _forced.get()
    family.multiply_grouped(queue, product, tile if family is chosen else None)
