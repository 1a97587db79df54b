"""The expert layer's gradients, for its tokens and their routing weights. Its first product is done again."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.activations import activation, inputs_of, pairing, slopes
from numbafp4.arithmetic.floats import FLOAT32, reader, writer
from numbafp4.compat import import_cuda
from numbafp4.kernels.gemm import dispatch
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.kernels.moe import mixing, routing
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.operands import TERMS, Compute, Weights
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


class Params(NamedTuple):
    slots: routing.Slots
    shares: Annotated[Items, np.float32]
    hidden: Annotated[Items, np.float32]
    pulled: Annotated[Items, np.float32]  # `dy` times the second weights
    dy: Annotated[Items, "dtype"]
    bias: Annotated[Items, np.float32]
    d_hidden: Annotated[Items, "dtype"]
    terms: Annotated[Items, np.float32]
    width: int64
    gate_step: int64
    up_distance: int64
    bias_width: int64  # 0 with no bias
    bias_pitch: int64


@dataclass(frozen=True)
class PullBack(Strided):
    name: str
    dtype: np.dtype
    id_dtype: np.dtype

    @property
    def inputs(self) -> int:
        return inputs_of(self.name)


@cuda.jit
def pull_back_activation(spec: PullBack, params: Params) -> None:
    """A slot has TERMS threads, and each leaves its part of the routing weight's gradient."""
    slots, width, write = params.slots, params.width, writer(spec.dtype)
    for index in range(cuda.grid(1), slots.total * TERMS, cuda.gridsize(1)):
        slot, lane = divmod(index, TERMS)
        row, total = np.int64(slots.places[slot]), np.float32(0)
        for column in range(lane, width if row >= 0 else 0, TERMS):
            at, pulled = (
                spec.inputs * row * width + column * params.gate_step,
                params.pulled[row * width + column],
            )
            gate, up = params.hidden[at], params.hidden[at + params.up_distance]
            total += pulled * activation(spec.name, mixing.sigmoid)(gate, up)
            by_gate, by_up = slopes(spec.name, mixing.sigmoid)(gate, up)
            params.d_hidden[at] = write(pulled * params.shares[slot] * by_gate)
            params.d_hidden[at + params.up_distance] = write(pulled * params.shares[slot] * by_up)
        for column in range(lane, params.bias_width if row >= 0 else 0, TERMS):
            bias = params.bias[np.int64(slots.ids[slot]) * params.bias_pitch + column]
            total += reader(spec.dtype)(params.dy[row * params.bias_width + column]) * bias
        params.terms[index] = total


def pull_back(
    queue: Queue,
    inputs: tuple[DeviceArray, ...],
    layers: tuple[Weights, Weights],
    name: str,
    compute: Compute,
    outs: tuple[DeviceArray, DeviceArray],
) -> None:
    """Do `Backend.pull_back_experts`."""
    (x, ids, shares, dy), (first, second), (dx, terms) = inputs, layers, outs
    (experts, n, width), rows, precise = second.blocking.shape, ids.size, compute.for_gradients
    slots, held = routing.count_slots(queue, contiguous(queue, ids), experts), precise.held_as
    x = contiguous(queue, x, None if compute.is_fp8 or first.blocking.hadamard else held)
    tokens, dy_rows = (routing.sorted_tokens(queue, slots, each) for each in (x, contiguous(queue, dy, held)))
    hidden, pulled = (queue.temporary((rows, size), FLOAT32) for size in (first.blocking.shape[1], width))
    d_hidden, d_tokens = (queue.temporary(like.shape, held) for like in (hidden, tokens))
    dispatch.multiply(queue, tokens, first, slots.offsets, hidden, compute)
    dispatch.multiply(queue, dy_rows, second.transposed, slots.offsets, pulled, precise)

    bias = second.bias and contiguous(queue, second.bias, FLOAT32)
    arrays = contiguous(queue, shares, FLOAT32), hidden, pulled, dy_rows, bias, d_hidden, terms
    sizes = width, *pairing(name, width), n if bias else 0, n if bias and bias.ndim == 2 else 0
    launch_strided(
        queue,
        pull_back_activation,
        PullBack(name, held, ids.dtype),
        terms.size,
        Params(slots, *arrays, *sizes),
    )

    dispatch.multiply(queue, d_hidden, first.transposed, slots.offsets, d_tokens, precise)
    queue.fill(ones := queue.temporary(ids.shape, np.uint8), 1)
    mixing.combine(queue, d_tokens, slots.places, ones, dx)
