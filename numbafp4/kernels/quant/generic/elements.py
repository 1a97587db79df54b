"""Encoding and decoding, a value at a time."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numba import int64

from numbafp4.arithmetic.elements import RANDOM_BITS, decoder, encoder
from numbafp4.arithmetic.floats import exact_reader, writer
from numbafp4.arithmetic.philox import random_field
from numbafp4.arithmetic.primitives import Float, Int, i32
from numbafp4.compat import import_cuda
from numbafp4.device.ptx import convert
from numbafp4.device.specialise import device
from numbafp4.formats import ElementFormat
from numbafp4.kernels.grid import Strided, launch_strided
from numbafp4.rounding import SKIP_SHIFT, Rounding
from numbafp4.runtime.kernel import Items
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

cuda = import_cuda()


class Randomness(NamedTuple):
    bits: Annotated[Items, "rounder.bits_dtype"]
    seed: int64
    offset: int64
    skip: Annotated[Items, np.int64] = None
    has_skip: int64 = False

    @classmethod
    def of(cls, rounding: Rounding) -> "Randomness":
        return cls(rounding.bits, rounding.seed, rounding.offset, rounding.skip, rounding.skip is not None)


@dataclass(frozen=True)
class Rounder:
    element: ElementFormat
    mode: str
    saturate: bool
    has_bits: bool  # the caller's own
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
    def bits_dtype(self) -> type[np.integer]:
        return np.uint16 if self.mode == "stochastic" else np.uint8

    @device
    def encode(self, x: Float, position: Int, random: Randomness) -> Int:
        element, width, place = self.element, RANDOM_BITS[self.mode], random.offset + position
        if width and random.has_skip:
            place += random.skip[0] << SKIP_SHIFT
        if self.in_hardware:  # with the word and place that the vectorized kernels give it, so chunks agree
            quad = convert.encode_stochastic(element)((x, x, x, x), random_field(place >> 2, 32, random.seed))
            return i32(quad >> (place & 3) * convert.spacing(element) & (1 << element.bits) - 1)
        encode = encoder(element, self.mode, self.saturate)
        if self.has_bits:
            return encode(x, i32(random.bits[position]))
        return encode(x, random_field(place, width, random.seed) if width else 0)


class EncodeParams(NamedTuple):
    x: Annotated[Items, "dtype"]
    codes: Annotated[Items, np.uint8]
    first: int64
    end: int64
    random: Randomness


@dataclass(frozen=True)
class Encode(Strided):
    dtype: np.dtype
    rounder: Rounder


@cuda.jit
def encode_values(spec: Encode, params: EncodeParams) -> None:
    for at in range(params.first + cuda.grid(1), params.end, cuda.gridsize(1)):
        params.codes[at] = spec.rounder.encode(exact_reader(spec.dtype)(params.x[at]), at, params.random)


class DecodeParams(NamedTuple):
    codes: Annotated[Items, np.uint8]
    out: Annotated[Items, "dtype"]
    first: int64
    end: int64


@dataclass(frozen=True)
class Decode(Strided):
    dtype: np.dtype
    element: ElementFormat


@cuda.jit
def decode_codes(spec: Decode, params: DecodeParams) -> None:
    for at in range(params.first + cuda.grid(1), params.end, cuda.gridsize(1)):
        params.out[at] = writer(spec.dtype)(decoder(spec.element)(params.codes[at]))


def encode(
    queue: Queue, x: DeviceArray, rounder: Rounder, rounding: Rounding, codes: DeviceArray, first: int
) -> None:
    """Encode the values from `first` on."""
    params = EncodeParams(x, codes, first, x.size, Randomness.of(rounding))
    launch_strided(queue, encode_values, Encode(x.dtype, rounder), x.size - first, params)


def decode(queue: Queue, codes: DeviceArray, element: ElementFormat, out: DeviceArray, first: int) -> None:
    """Decode the codes from `first` on."""
    params = DecodeParams(codes, out, first, codes.size)
    launch_strided(queue, decode_codes, Decode(out.dtype, element), codes.size - first, params)
