"""Quantising each token to FP8 once, and writing it to the row of each of its experts."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from numba import int32

from numbafp4.arithmetic.primitives import Int
from numbafp4.arithmetic.recipes import recipe_for
from numbafp4.device.ptx.memory import load_words
from numbafp4.device.specialise import device
from numbafp4.kernels.quant import casts
from numbafp4.kernels.quant.vectorized import rows
from numbafp4.kernels.quant.vectorized.codec import run_encoder
from numbafp4.kernels.quant.vectorized.quantize import RunWriter
from numbafp4.kernels.quant.vectorized.tiles import stack_of
from numbafp4.operands import Packed, fp8_tokens
from numbafp4.rounding import Rounding
from numbafp4.runtime.kernel import Address
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray


class Places(NamedTuple):
    address: Address
    top_k: int32


@dataclass(frozen=True)
class AtPlaces:
    params: ClassVar = Places

    @device
    def count(self, places: Places) -> Int:
        return places.top_k

    @device
    def row(self, places: Places, token: Int, index: Int) -> Int:
        return load_words("global", 1)(places.address + 4 * (token * places.top_k + index))[0]


def can_scatter(queue: Queue, x: DeviceArray) -> bool:
    return bool(casts.instruction_set(queue.gpu) and stack_of(x))


def in_fp8(queue: Queue, x: DeviceArray, places: DeviceArray, hadamard: bool) -> Packed:
    """`x` is contiguous."""
    blocking, stack, architecture = (
        fp8_tokens((places.size, x.shape[-1]), hadamard),
        stack_of(x),
        str(casts.instruction_set(queue.gpu)),
    )
    assert stack is not None
    format, out = blocking.format, Packed(blocking, *[queue.temporary(*part) for part in blocking.parts])
    writer = RunWriter(
        recipe_for(format, format.recipes[0]), run_encoder(format.element, 8, "nearest", architecture)
    )
    targets = AtPlaces(), Places(places, places.shape[-1])
    rows.quantize(queue, stack, x.dtype, writer, Rounding(), out, targets)
    return out
