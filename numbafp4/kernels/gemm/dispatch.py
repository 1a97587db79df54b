"""Choosing the kernel family and tile for a grouped product on a GPU."""

import contextlib
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.device.ptx.architectures import ARCHITECTURES, DESKTOP_BLACKWELL, HOPPER
from numbafp4.device.ptx.mma import BF16
from numbafp4.kernels import known_answers
from numbafp4.kernels.gemm import gemv_launch, repack, simt, sm80_launch, sm90_launch, tokens
from numbafp4.kernels.gemm.e5m2_decoder import W4A8
from numbafp4.kernels.gemm.epilogues import FLOAT_DTYPES
from numbafp4.kernels.gemm.gemv_tiles import GemvTile
from numbafp4.kernels.gemm.layout import WARP_N, layout_of
from numbafp4.kernels.gemm.plan import EPILOGUES, plan_for
from numbafp4.kernels.gemm.product import Choices, Product, Tokens
from numbafp4.kernels.gemm.simt import SimtTile
from numbafp4.kernels.gemm.sm80_tiles import Sm80Tile
from numbafp4.kernels.gemm.sm90_tiles import Sm90Tile
from numbafp4.kernels.gemm.transposed import transposed_layout, transposed_scales
from numbafp4.kernels.quant.convert import contiguous, copy
from numbafp4.kernels.quant.generic import hadamard
from numbafp4.operands import Compute, Packed, Weights
from numbafp4.runtime import first_use
from numbafp4.runtime.plan_cache import overridden
from numbafp4.runtime.queue import GPU, Queue
from numbafp4.runtime.views import DeviceArray, View

Tile = Sm90Tile | Sm80Tile | GemvTile | SimtTile

# Each run of a host `x` starts the copying threads again, which can take over a millisecond.
_RUN_BYTES = 128 << 20
_GATHERED_ROWS = 48  # of an expert, on average
_FAMILIES = {Sm90Tile: sm90_launch, Sm80Tile: sm80_launch, GemvTile: gemv_launch, SimtTile: simt}


class _Forced(NamedTuple):
    family: Any = None
    tile: Tile | None = None
    epilogue: type | None = None
    splits: int = 1


_NOTHING = _Forced()
_forced: ContextVar[_Forced] = ContextVar("forced_kernel", default=_NOTHING)


def forced(
    choice: Tile | type[Tile], epilogue: type | None = None, splits: int = 1
) -> contextlib.AbstractContextManager[Any]:
    """Make the products inside use this tile, or any of this class, for tests and tuning.

    A product that the tile cannot serve raises ValueError. A class gives way to `simt` where only that can.
    An `epilogue` is a subclass of `FloatEpilogue` to try in its place. A tile's K is cut into `splits`.
    """
    kind, tile = (choice, None) if isinstance(choice, type) else (type(choice), choice)
    return overridden(_forced, _Forced(_FAMILIES[kind], tile, epilogue, splits))


def family_for(gpu: GPU, compute_dtype: np.dtype) -> Any:
    """Return the module of the kernel that serves the usual blocks."""
    if compute_dtype == FLOAT32 or gpu.architecture not in ARCHITECTURES:
        return simt
    return _forced.get().family or (sm90_launch if gpu.architecture in HOPPER else sm80_launch)


def family_of(gpu: GPU, x: DeviceArray | Packed, weights: Weights, compute: Compute) -> Any:
    blocking, is_transposed = weights.blocking, weights.is_transposed
    layout = transposed_layout(blocking) if is_transposed else layout_of(blocking)
    is_usual = blocking.shape[-1 - is_transposed] and layout and tokens.suits_tensor_cores(x, layout)
    return family_for(gpu, compute.dtype) if is_usual else simt


def can_fuse(gpu: GPU, x: DeviceArray | Packed, weights: Weights, compute: Compute, activation: str) -> bool:
    """Say whether the product's epilogue can apply the activation. Halves of N must not share a warp."""
    has_partners = EPILOGUES[activation].halves == 1 or weights.blocking.shape[1] % (2 * WARP_N) == 0
    return has_partners and family_of(gpu, x, weights, compute) is not simt


def can_gather(gpu: GPU, x: DeviceArray, weights: Weights, compute: Compute, rows: int) -> bool:
    """Say whether the product should fetch its own rows. With few of them, a sorted copy costs less."""
    layout = layout_of(weights.blocking)
    is_plain = compute.dtype == BFLOAT16 and layout.spans <= 1 and layout.experts > 1
    return (
        is_plain
        and rows >= _GATHERED_ROWS * layout.experts
        and x.shape[-1] % 8 == 0
        and x.size < 1 << 33
        and family_of(gpu, x, weights, compute) is sm90_launch
    )


def skips_sort(
    gpu: GPU, x: DeviceArray, ids: DeviceArray, layers: tuple[Weights, Weights], compute: Compute
) -> bool:
    """Say whether an expert layer should be two GEMVs, which read its ids themselves."""
    families = {family_of(gpu, x, layer, compute) for layer in layers}
    can_serve = compute.dtype == BFLOAT16 and all(layer.blocking.columns % 8 == 0 for layer in layers)
    return (
        can_serve
        and len(families) == 1
        and ids.shape[-1] <= gemv_launch.MOST_CHOICES
        and _prefers_gemv(families.pop(), ids.size, layers[0], compute)
    )


def _prefers_gemv(family: Any, rows: int, weights: Weights, compute: Compute) -> bool:
    """Its sums have an order of their own, so it cannot serve a batch-invariant product."""
    if family is simt or _forced.get().family:
        return family is gemv_launch
    return not compute.batch_invariant and gemv_launch.is_faster(rows, *weights.blocking.shape)


def multiply(
    queue: Queue,
    x: DeviceArray | Packed,
    weights: Weights,
    groups: View | None,
    out: DeviceArray,
    compute: Compute,
    activation: str | None = None,
    order: DeviceArray | None = None,
    choices: Choices | None = None,
) -> None:
    """Weights and groups on the host are copied to the GPU.

    An `activation` must be one that `can_fuse`. If it `can_gather`, `order` may give each row's place in `x`.
    Only a layer that `skips_sort` may have `choices`.
    """
    if not out.nbytes:
        return
    blocking, bias, prepared = weights.blocking, weights.bias, _prepared(queue, weights)
    layout, fp32_scales, (_, n, k) = layout_of(blocking), None, blocking.shape
    n, k = (k, n) if weights.is_transposed else (n, k)
    if compute.is_fp8 and k and not isinstance(x, Packed):
        x = tokens.in_fp8(queue, x, blocking.hadamard and not weights.is_transposed)
    family = family_of(queue.gpu, x, weights, compute)
    if weights.is_transposed and family is not simt and (swapped := transposed_layout(blocking)):
        layout, fp32_scales = (
            swapped,
            transposed_scales(queue, prepared, layout, swapped) if layout.span else None,
        )
    operand = _tokens_for(queue, family, x, weights, compute)._replace(order=order)
    resident = [None if part is None else contiguous(queue, queue.resident(part)) for part in (groups, bias)]
    rows, rotates_sums = out.size // out.shape[-1], weights.is_transposed and blocking.hadamard
    is_direct = (family is simt or out.dtype in FLOAT_DTYPES) and not rotates_sums
    sums = out if is_direct else queue.temporary(out.shape, FLOAT32)
    if sums is not out:
        copy(queue, out, sums)  # for the rows that no expert has
    product = Product(
        operand, prepared, layout, resident[0], resident[1], sums, rows, n, k, activation, compute, choices
    )._replace(is_transposed=weights.is_transposed, fp32_scales=fp32_scales)
    is_gemv = choices or (gemv_launch.can_serve(product) and _prefers_gemv(family, rows, weights, compute))
    launch(queue, gemv_launch if is_gemv else family, product)
    if rotates_sums:
        hadamard.rotate(queue, sums, back=True)
    if sums is not out:
        copy(queue, sums, out)


def _tokens_for(
    queue: Queue, family: Any, x: DeviceArray | Packed, weights: Weights, compute: Compute
) -> Tokens:
    blocking, codes = weights.blocking, layout_of(weights.blocking).codes
    if not isinstance(x, Packed):
        values = tokens.rotated(queue, x) if blocking.hadamard and not weights.is_transposed else x
        is_ready = family is not simt or values.dtype == BFLOAT16
        return Tokens(values if is_ready else contiguous(queue, values, compute.held_as))
    if family is simt:
        return Tokens(tokens.decoded(queue, x, FLOAT32))
    if weights.is_transposed:
        return tokens.unrounded(queue, x, BF16, codes)
    types = tokens.multiply_for(x.blocking, codes, first_use.usable_architecture(queue.gpu))
    if compute.is_fp8 and family is sm90_launch and tokens.suits_w4a8(x.blocking, codes):
        types = W4A8
    if types.architectures == DESKTOP_BLACKWELL:
        known_answers.require_product(queue, types, x.blocking.format, blocking.format, multiply)
    return tokens.unrounded(queue, x, types, codes)


def multiply_from_host(
    queue: Queue,
    x: np.ndarray,
    weights: Weights,
    offsets: np.ndarray | None,
    out: DeviceArray,
    compute: Compute,
) -> None:
    """A large `x` goes up a run of rows at a time, and each is copied while the last is multiplied."""
    run_count = ceil_div(x.nbytes, _RUN_BYTES)
    if run_count < 2 or not x.flags.c_contiguous:
        multiply(queue, queue.resident(x), weights, offsets, out, compute)
        return
    x = x.reshape(-1, x.shape[-1])
    out, step = out.reinterpret((len(x), out.shape[-1])), max(ceil_div(len(x), run_count * 256), 4) * 256
    bias = None if weights.bias is None else queue.resident(weights.bias)
    weights = weights._replace(stored=_prepared(queue, weights), bias=bias)
    runs = [(first, min(first + step, len(x))) for first in range(0, len(x), step)]
    table = (
        None if offsets is None else queue.resident(np.array([offsets.clip(*run) - run[0] for run in runs]))
    )
    staged = queue.temporary((step, x.shape[1]), x.dtype.newbyteorder("="))
    for index, (first, end) in enumerate(runs):
        queue.upload(rows := staged[: end - first,], x[first:end])
        multiply(queue, rows, weights, table and table[index,], out[first:end,], compute)


def _prepared(queue: Queue, weights: Weights) -> DeviceArray:
    if not isinstance(weights.stored, Packed):
        return weights.stored
    prepared = queue.temporary((repack.size_of(weights.blocking),), np.uint8)
    repack.repack(queue, weights.stored, prepared)
    return prepared


def launch(queue: Queue, family: Any, product: Product) -> None:
    chosen, tile, epilogue, splits = _forced.get()
    if (tile and family is not chosen) or (epilogue and family is simt):
        raise ValueError(f"{tile or epilogue} is forced, but only {family.DESCRIPTION} can do this product")
    if family is simt:
        simt.multiply_grouped(queue, product, tile)  # type: ignore[arg-type]
    else:
        family.launch(queue, plan_for(queue, product, epilogue), tile, splits)
