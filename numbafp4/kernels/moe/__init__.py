"""The expert layer on a GPU: sort, two products and a weighted sum, all in stream order.

A few tokens take only two launches: GEMVs that need no sort, the second of which does the sum.
"""

from numbafp4.arithmetic.floats import FLOAT32
from numbafp4.kernels.gemm import dispatch
from numbafp4.kernels.gemm.epilogues import FLOAT_DTYPES
from numbafp4.kernels.gemm.product import Choices
from numbafp4.kernels.moe import mixing, routing, scatter
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.operands import Compute, Packed, Weights
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray


def run_layer(
    queue: Queue,
    x: DeviceArray,
    ids: DeviceArray,
    shares: DeviceArray,
    first: Weights,
    second: Weights,
    activation: str,
    out: DeviceArray,
    compute: Compute,
) -> None:
    if not ids.size or not out.size:
        queue.fill(out, 0)
        return
    (experts, n, width), rows = second.blocking.shape, ids.size
    # Values that will be rotated are rounded only after that.
    x_dtype, hidden_dtype = (
        FLOAT32 if layer.blocking.hadamard else compute.held_as for layer in (first, second)
    )
    is_fused = dispatch.can_fuse(queue.gpu, x, first, compute, activation)
    if is_fused and dispatch.skips_sort(queue.gpu, x, ids, (first, second), compute):
        activated, top_k = queue.temporary((rows, width), hidden_dtype), ids.shape[-1]
        shares = contiguous(queue, shares, None if shares.dtype in FLOAT_DTYPES else FLOAT32)
        dispatch.multiply(queue, x, first, ids, activated, compute, activation, choices=Choices(top_k))
        dispatch.multiply(queue, activated, second, ids, out, compute, choices=Choices(top_k, shares))
        return
    # Allocated first: in a graph, an allocation between two kernels keeps them from overlapping.
    activated, outputs = (
        queue.temporary((rows, width), hidden_dtype),
        queue.temporary((rows, n), compute.held_as),
    )
    x, ids = contiguous(queue, x, None if compute.is_fp8 else x_dtype), contiguous(queue, ids)
    shares, slots = contiguous(queue, shares), routing.count_slots(queue, ids, experts)
    (tokens, order), offsets = _route(queue, x, slots, first, compute), slots.offsets
    if dispatch.can_fuse(queue.gpu, tokens, first, compute, activation):
        dispatch.multiply(queue, tokens, first, offsets, activated, compute, activation, order)
    else:
        hidden = queue.temporary((rows, first.blocking.shape[1]), FLOAT32)
        dispatch.multiply(queue, tokens, first, offsets, hidden, compute, None, order)
        mixing.activate(queue, hidden, activation, activated)
    dispatch.multiply(queue, activated, second, offsets, outputs, compute)
    mixing.combine(queue, outputs, slots.places, shares, out)


def _route(
    queue: Queue, x: DeviceArray, slots: routing.Slots, first: Weights, compute: Compute
) -> tuple[DeviceArray | Packed, DeviceArray | None]:
    """Return the first product's `x`, and each row's token if the product is to gather them itself."""
    if compute.is_fp8 and scatter.can_scatter(queue, x):
        routing.token_order(queue, slots)
        return scatter.in_fp8(queue, x, slots.places, first.blocking.hadamard), None
    if dispatch.can_gather(queue.gpu, x, first, compute, slots.total):
        return x, routing.token_order(queue, slots)
    return routing.sorted_tokens(queue, slots, x), None
