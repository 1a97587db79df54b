"""Encoding and decoding, a value at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.elements import RANDOM_BITS, decoder, encoder
from numbafp4.arithmetic.floats import exact_reader, writer
from numbafp4.arithmetic.philox import random_field
from numbafp4.arithmetic.primitives import Float, Int, i32
from numbafp4.compat import import_cuda
from numbafp4.device.ptx import convert
from numbafp4.device.specialise import inline
from numbafp4.formats import ElementFormat
from numbafp4.kernels.grid import THREADS, blocks_for
from numbafp4.rounding import Rounding
from numbafp4.runtime.kernel import INT64, Items, OldKernel, Parameter, pointer_to
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()

_BYTES = pointer_to(np.uint8)


class Rounder(NamedTuple):
    """How a kernel rounds. It takes `parameters` last, and passes them to `encode` as a tuple."""

    element: ElementFormat
    mode: str
    saturate: bool
    has_bits: bool
    in_hardware: bool

    @classmethod
    def of(
        cls, element: ElementFormat, rounding: Rounding, saturate: bool, architecture: str | None
    ) -> "Rounder":
        has_bits = rounding.bits is not None
        is_drawn = rounding.mode == "stochastic_fast" and not has_bits
        in_hardware = is_drawn and convert.has_stochastic_convert(element, architecture)
        return cls(element, rounding.mode, saturate, has_bits, in_hardware)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """For the given bits, the seed and the offset."""
        return pointer_to(np.uint16 if self.mode == "stochastic" else np.uint8), INT64, INT64


@functools.cache
def value_encoder(rounder: Rounder) -> Callable[[Float, Int, Any], Int]:
    """`encode(x, position, (bits, seed, offset))`."""
    element, mode, saturate, has_bits, in_hardware = rounder
    encode, width = encoder(element, mode, saturate), RANDOM_BITS[mode]
    if has_bits:
        return inline(lambda x, position, random: encode(x, i32(random[0][position])))
    if not width:
        return inline(lambda x, position, random: encode(x, 0))
    if not in_hardware:
        return inline(
            lambda x, position, random: encode(x, random_field(random[2] + position, width, random[1]))
        )
    encode_quad, spacing, mask = (
        convert.encode_stochastic(element),
        convert.spacing(element),
        2**element.bits - 1,
    )

    @inline
    def in_its_quad(x: Float, position: Int, random: Any) -> Int:
        """With the word and the place that the streaming kernels give it, so that chunks round alike."""
        position += random[2]
        quad = encode_quad((x, x, x, x), random_field(position >> 2, 32, random[1]))
        return i32((quad >> (position & 3) * spacing) & mask)

    return in_its_quad


@functools.cache
def encode_kernel(dtype: np.dtype, rounder: Rounder) -> OldKernel:
    read, encode = exact_reader(dtype), value_encoder(rounder)

    def encode_values(
        x: Items, codes: Items, first: int, count: int, bits: Items, seed: int, offset: int
    ) -> None:
        for position in range(first + cuda.grid(1), count, cuda.gridsize(1)):
            codes[position] = encode(read(x[position]), position, (bits, seed, offset))

    parameters = (pointer_to(dtype), _BYTES, INT64, INT64, *rounder.parameters)
    return OldKernel(f"encode values {dtype} {rounder}", encode_values, parameters, THREADS)


@functools.cache
def decode_kernel(element: ElementFormat, dtype: np.dtype) -> OldKernel:
    decode, write = decoder(element), writer(dtype)

    def decode_codes(codes: Items, out: Items, first: int, count: int) -> None:
        for position in range(first + cuda.grid(1), count, cuda.gridsize(1)):
            out[position] = write(decode(codes[position]))

    return OldKernel(
        f"decode {element} {dtype}", decode_codes, (_BYTES, pointer_to(dtype), INT64, INT64), THREADS
    )


def encode(
    queue: Queue, x: DeviceArray, rounder: Rounder, rounding: Rounding, codes: DeviceArray, first: int
) -> None:
    """The values from `first` on."""
    random = (rounding.bits, rounding.seed, rounding.offset)
    blocks = blocks_for(x.size - first, queue.gpu)
    queue.launch(encode_kernel(x.dtype, rounder), blocks, x, codes, first, x.size, *random)


def decode(queue: Queue, codes: DeviceArray, element: ElementFormat, out: DeviceArray, first: int) -> None:
    """The codes from `first` on."""
    blocks = blocks_for(codes.size - first, queue.gpu)
    queue.launch(decode_kernel(element, out.dtype), blocks, codes, out, first, codes.size)
