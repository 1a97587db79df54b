"""The expert layer's activation, where no epilogue applies it, and its weighted sum."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.activations import activation, inputs_of, pairing
from numbafp4.arithmetic.floats import reader, writer
from numbafp4.arithmetic.primitives import Float, Int, add, ceil_div, divide, multiply
from numbafp4.compat import SIMULATED, import_cuda
from numbafp4.device.specialise import device, inline, registers, unrolled
from numbafp4.kernels.grid import THREADS, Overlap, Overlapping, blocks_for, udiv
from numbafp4.runtime.kernel import Items, Kernel, LaunchConfig
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_ONE = np.float32(1)
# Python's raises where a GPU's overflows.
_exp = np.exp if SIMULATED else math.exp
# A thread reads this many words of this many slots at once, so that it has many loads in flight.
_WORDS, _SLOTS = 3, 4


class ActivateParams(NamedTuple):
    hidden: Annotated[Items, np.float32]
    out: Annotated[Items, "out_dtype"]
    rows: int64
    width: int64
    gate_step: int64
    up_distance: int64


@dataclass(frozen=True)
class Activate:
    name: str
    out_dtype: np.dtype
    launch_config = LaunchConfig(THREADS)

    @property
    def inputs(self) -> int:
        return inputs_of(self.name)


@inline
def sigmoid(x: Float) -> Float:
    return divide(_ONE, add(_ONE, _exp(-x)))


@cuda.jit
def activate_rows(spec: Activate, params: ActivateParams) -> None:
    hidden, out, rows, width, gate_step, up_distance = params
    for row in range(cuda.blockIdx.x, rows, cuda.gridDim.x):
        for column in range(cuda.threadIdx.x, width, THREADS):
            gate = spec.inputs * row * width + column * gate_step
            value = activation(spec.name, sigmoid)(hidden[gate], hidden[gate + up_distance])
            out[row * width + column] = writer(spec.out_dtype)(value)


def activate(queue: Queue, hidden: DeviceArray, name: str, out: DeviceArray) -> None:
    rows, width = out.shape
    kernel, blocks = Kernel(activate_rows, Activate(name, out.dtype)), blocks_for(rows * THREADS, queue.gpu)
    queue.launch(kernel, blocks, ActivateParams(hidden, out, rows, width, *pairing(name, width)))


@dataclass(frozen=True)
class Word:
    """A thread loads or stores this at once: a single item, or four of 16 bits."""

    item_dtype: np.dtype
    items: int

    @property
    def dtype(self) -> np.dtype:
        return self.item_dtype if self.items == 1 else np.dtype(np.int64)

    @device
    def item(self, word: Any, index: Int) -> Float:
        return reader(self.item_dtype)(word if self.items == 1 else np.uint16(word >> 16 * index & 0xFFFF))

    @device
    def pack(self, values: Items, first: Int) -> Any:
        write = writer(self.item_dtype)
        if self.items == 1:
            return write(values[first])
        word = np.int64(0)
        for i in unrolled(self.items):
            word |= np.int64(write(values[first + i])) << 16 * i
        return word


class CombineParams(NamedTuple):
    outputs: Annotated[Items, "source.dtype"]
    places: Annotated[Items, np.int32]
    shares: Annotated[Items, "share_dtype"]
    out: Annotated[Items, "target.dtype"]
    top_k: int64
    row_words: int64
    row_blocks: int64


@dataclass(frozen=True)
class Combine(Overlapping):
    source: Word
    share_dtype: np.dtype
    target: Word


@inline
def _fetch(params: CombineParams, slot: Int, end: Int, column: Int) -> tuple:
    """Return whether a slot counts, its share and its words. Clamped indices spare the loads a branch."""
    outputs, places, shares, _, _, row_words, _ = params
    clamped = min(slot, end - 1)
    row = np.int64(places[clamped])
    start = max(row, 0) * row_words
    words = tuple(outputs[start + min(column + i * THREADS, row_words - 1)] for i in unrolled(_WORDS))
    return (row >= 0) & (slot < end), shares[clamped], words


@cuda.jit
def combine_experts(spec: Combine, params: CombineParams) -> None:
    """Sum a token's outputs by their shares, in the order of its slots. A thread takes a few words."""
    spec.overlap.wait()
    items = spec.source.items
    token = udiv(cuda.blockIdx.x, params.row_blocks)
    column = (cuda.blockIdx.x - token * params.row_blocks) * _WORDS * THREADS + cuda.threadIdx.x
    acc, end = registers(_WORDS * items, np.float32), (token + 1) * params.top_k
    for i in unrolled(_WORDS * items):
        acc[i] = 0
    for first in range(end - params.top_k, end, _SLOTS):
        fetched = tuple(_fetch(params, first + slot, end, column) for slot in unrolled(_SLOTS))
        for slot in unrolled(_SLOTS):
            counts, share, words = fetched[slot]
            if counts:
                for i in unrolled(_WORDS * items):
                    value = spec.source.item(words[i // items], i % items)
                    acc[i] = add(acc[i], multiply(reader(spec.share_dtype)(share), value))
    for i in unrolled(_WORDS):
        if column + i * THREADS < params.row_words:
            params.out[token * params.row_words + column + i * THREADS] = spec.target.pack(acc, i * items)


def combine(
    queue: Queue, outputs: DeviceArray, places: DeviceArray, shares: DeviceArray, out: DeviceArray
) -> None:
    n, top_k = out.shape[-1], places.shape[-1]
    items = 4 if outputs.dtype.itemsize == out.dtype.itemsize == 2 and not (out.pointer | 2 * n) % 8 else 1
    spec = Combine(
        Overlap.on(queue.gpu.architecture), Word(outputs.dtype, items), shares.dtype, Word(out.dtype, items)
    )
    row_blocks = ceil_div(n, items * _WORDS * THREADS)
    params = CombineParams(outputs, places, shares, out, top_k, n // items, row_blocks)
    queue.launch(Kernel(combine_experts, spec), out.size // n * row_blocks, params)
