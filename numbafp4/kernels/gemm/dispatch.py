"""Choosing the kernel family and tile for a grouped product on a GPU."""

import contextlib
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.blocking import Blocking
from numbafp4.device.ptx.architectures import ARCHITECTURES, DESKTOP_BLACKWELL, HOPPER
from numbafp4.device.ptx.mma import BF16
from numbafp4.kernels import known_answers
from numbafp4.kernels.gemm import gemv_launch, repack, simt, sm80_launch, sm90_launch, tokens
from numbafp4.kernels.gemm.e5m2_decoder import W4A8
from numbafp4.kernels.gemm.epilogues import FLOAT_DTYPES
from numbafp4.kernels.gemm.gemv_tiles import GemvTile
from numbafp4.kernels.gemm.layout import WARP_N, Layout, layout_of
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
Activations = DeviceArray | Packed | Tokens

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


def family_of(gpu: GPU, x: Activations, weights: Weights, compute: Compute) -> Any:
    blocking, is_transposed = weights.blocking, weights.is_transposed
    layout = transposed_layout(blocking) if is_transposed else layout_of(blocking)
    is_usual = blocking.shape[-1 - is_transposed] and layout and tokens.suits_tensor_cores(x, layout)
    return family_for(gpu, compute.dtype) if is_usual else simt


def decodes_tokens(gpu: GPU, x: Blocking, weights: Weights) -> bool:
    """Say whether tensor cores would take these quantised tokens as bfloat16."""
    types = tokens.multiply_for(x, layout_of(weights.blocking).codes, first_use.usable_architecture(gpu))
    return types == BF16 and family_of(gpu, Packed(x, None, None), weights, Compute()) is not simt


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
    x: Activations,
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
    blocking, prepared, is_transposed = weights.blocking, _prepared(queue, weights), weights.is_transposed
    n, k = blocking.shape[:0:-1] if is_transposed else blocking.shape[1:]
    if compute.is_fp8 and k and isinstance(x, DeviceArray):
        x = tokens.in_fp8(queue, x, blocking.hadamard and not is_transposed)
    family, rotates_sums = family_of(queue.gpu, x, weights, compute), is_transposed and blocking.hadamard
    operand = _tokens_for(queue, family, x, weights, compute)._replace(order=order)
    groups, bias = (
        None if part is None else contiguous(queue, queue.resident(part)) for part in (groups, weights.bias)
    )
    is_direct = (family is simt or out.dtype in FLOAT_DTYPES) and not rotates_sums
    sums, rows = out if is_direct else queue.temporary(out.shape, FLOAT32), out.size // out.shape[-1]
    if sums is not out:
        copy(queue, out, sums)  # for the rows that no expert has
    product = Product(
        operand, prepared, layout_of(blocking), groups, bias, sums, rows, n, k, activation, compute, choices
    )
    if is_transposed:
        product = _transposed(queue, product, None if family is simt else transposed_layout(blocking))
    is_gemv = choices or (gemv_launch.can_serve(product) and _prefers_gemv(family, rows, weights, compute))
    launch(queue, gemv_launch if is_gemv else family, product)
    if rotates_sums:
        hadamard.rotate(queue, sums, back=True)
    if sums is not out:
        copy(queue, sums, out)


def _transposed(queue: Queue, product: Product, swapped: Layout | None) -> Product:
    """`simt` reads the stored layout, and the other kernels a `swapped` one."""
    if swapped is None:
        return product._replace(is_transposed=True)
    scales = transposed_scales(queue, product.weights, product.layout, swapped) if swapped.span else None
    return product._replace(is_transposed=True, layout=swapped, fp32_scales=scales)


def _tokens_for(queue: Queue, family: Any, x: Activations, weights: Weights, compute: Compute) -> Tokens:
    blocking, codes = weights.blocking, layout_of(weights.blocking).codes
    if isinstance(x, Tokens):
        return x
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
