"""Choosing a method and an engine, and cutting a product into blocks that keep to its bound."""

import functools
from collections.abc import Iterable

import numpy as np

from numbafp4.arithmetic.digits import BASE_13
from numbafp4.device.ptx.architectures import ARCHITECTURES, DESKTOP_BLACKWELL
from numbafp4.kernels.modular import plain
from numbafp4.kernels.modular.engines import Fp4, Int8, padded
from numbafp4.kernels.quant.convert import contiguous
from numbafp4.runtime.first_use import usable_architecture
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray
from numbafp4.schemes import ALPHABETS, Shape, block_for, scheme_for, spans

_BLOCK_ITEMS = 1 << 29

# An H100's microseconds: for a launch, a digit's multiply, and a k_tile of one tile.
_LAUNCH, _MULTIPLY, _K_TILE = 3.3, 1.09e-9, 0.143
# For a digit of an operand, one of the result, an entry that is taken to residues, and a residue joined.
_DIGIT_IN, _DIGIT_OUT, _TO_RESIDUES, _RESIDUE_OUT = 0.89e-6, 3.56e-6, 2.29e-6, 2.43e-6
# And for a plain multiply among many, and one that waits for the last. Wide moduli take twice as long.
_PLAIN_MULTIPLY, _PLAIN_LATENCY = 1 / 7e5, 0.15


@functools.lru_cache(maxsize=1024)
def fastest_method(shape: Shape, modulus: int) -> str:
    """Estimate each method's time. Bases 128 and 13 never take fewer products than 256 does."""
    m, n, k = shape.m, padded(shape.n, 64), padded(shape.k, 128)

    def microseconds(method: str) -> float:
        if method == "simt":
            among_many = shape.m * shape.n * _PLAIN_MULTIPLY * (1 + (modulus >= 1 << 32))
            return _LAUNCH + shape.k * max(among_many, _PLAIN_LATENCY)
        scheme = scheme_for(modulus, ALPHABETS[method], shape.k)
        splitting = (scheme.digits * m + scheme.products * n) * k * _DIGIT_IN
        splitting += scheme.is_crt * (m + n) * k * _TO_RESIDUES
        multiplying = max(scheme.products * m * n * k * _MULTIPLY, scheme.shifts * k / 128 * _K_TILE)
        per_digit = _RESIDUE_OUT if scheme.is_crt else _DIGIT_OUT * (scheme.digits > 1)
        return (4 + scheme.is_crt) * _LAUNCH + splitting + multiplying + scheme.digits * m * n * per_digit

    return min(("base256", "crt", "simt"), key=microseconds)


def multiply(
    queue: Queue, products: Iterable[tuple[DeviceArray, ...]], shape: Shape, modulus: int, method: str
) -> None:
    """Each of `products` is `a`, `b` and a contiguous `out`, with no size 0."""
    architecture = usable_architecture(queue.gpu)
    method = fastest_method(shape, modulus) if method == "auto" else method
    if method == "simt" or architecture not in ARCHITECTURES:
        for a, b, out in products:
            plain.multiply(queue, a, b, out, modulus)
        return
    scheme = scheme_for(modulus, ALPHABETS[method], shape.k)
    uses_fp4 = scheme.alphabet == BASE_13 and architecture in DESKTOP_BLACKWELL
    engine = Fp4(queue, scheme) if uses_fp4 else Int8(queue, scheme)
    block = block_for(scheme, shape, engine.accumulator, _BLOCK_ITEMS)
    for a, b, out in products:
        for columns in spans(shape.n, block.n):
            for terms in spans(shape.k, block.k):
                engine.load(b[terms, columns])
                for rows in spans(shape.m, block.m):
                    engine.multiply(a[rows, terms], out[rows, columns], adds=terms.start > 0)


def readable(queue: Queue, array: DeviceArray) -> DeviceArray:
    """Return the array as the kernels can read it. They follow any strides that go forwards."""
    if any(value % array.dtype.itemsize for value in (array.pointer, *array.byte_strides)):
        raise ValueError(
            f"a GPU array of {array.dtype} must be aligned to its {array.dtype.itemsize}-byte items"
        )
    if array.dtype.kind == "b":
        array = DeviceArray(
            array.pointer, array.shape, np.dtype(np.uint8), array.device, array, array.strides
        )
    return array if min(array.byte_strides) >= 0 else contiguous(queue, array)
