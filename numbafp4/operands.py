"""The checked operands of products, as the backends take them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT8, FLOAT32
from numbafp4.blocking import Blocking
from numbafp4.formats import BLOCK_FORMATS
from numbafp4.runtime.views import DeviceArray, is_contiguous
from numbafp4.schemes import Shape

# The gradient of a routing weight is left as this many terms, so that no threads have to meet.
TERMS = 128


class Packed(NamedTuple):
    """Views of a QuantizedArray's parts."""

    blocking: Blocking
    data: Any
    scales: Any
    global_scale: Any = None

    @property
    def parts(self) -> list[Any]:
        return [part for part in self[1:] if part is not None]

    def by_bands(self) -> "Packed":
        """Return the same contiguous parts, with each band as a matrix of its own."""
        old = self.blocking
        shape = (*old.global_scale_shape, old.band_rows, old.columns)
        new = Blocking(old.format, shape, old.block_columns, old.hadamard)
        data, scales = _reshaped(self.data, new.data_shape), _reshaped(self.scales, new.scales_shape)
        return Packed(new, data, scales, self.global_scale)

    @classmethod
    def inside(cls, buffer: np.ndarray, blocking: Blocking) -> "Packed":
        """Return the parts that lie in a host buffer. They are stored last first, to keep floats aligned."""
        parts, end = [], len(buffer)
        for shape, dtype in blocking.parts:
            start = end - math.prod(shape) * dtype.itemsize
            parts.append(buffer[start:end].view(dtype).reshape(shape))
            end = start
        return cls(blocking, *parts)


class Weights(NamedTuple):
    """`[E, N, K]`, as packed parts or as a GPU prepared them, with any bias of `[E, N]` or `[N]`."""

    blocking: Blocking
    stored: Packed | DeviceArray
    bias: Any
    is_transposed: bool = False  # the product is `x @ weights`, and has no bias

    @property
    def transposed(self) -> "Weights":
        return self._replace(bias=None, is_transposed=True)

    def with_expert_axis(self) -> "Weights":
        """Return them with that axis in every part. The parts of one matrix come without it."""
        if not isinstance(self.stored, Packed) or self.stored.data.ndim == 3:
            return self
        return self._replace(stored=Packed(self.blocking, *[part[None,] for part in self.stored.parts]))


class Compute(NamedTuple):
    """A product's arithmetic: what `x` is rounded to, and whether other rows may change the order of sums."""

    dtype: np.dtype = BFLOAT16
    batch_invariant: bool = False

    @property
    def is_fp8(self) -> bool:
        return self.dtype == FLOAT8

    @property
    def for_gradients(self) -> "Compute":
        """Gradients are not rounded to FP8."""
        return self._replace(dtype=self.held_as)

    @property
    def held_as(self) -> np.dtype:
        """The dtype of values between two kernels."""
        return FLOAT32 if self.dtype == FLOAT32 else BFLOAT16


def fp8_tokens(shape: tuple[int, ...], hadamard: bool) -> Blocking:
    """Return how `x` is quantised for a product in FP8: with a scale for each token."""
    return Blocking(BLOCK_FORMATS["fp8"], shape, "row", hadamard)


class Workload(NamedTuple):
    """Products with any number of rows, whose code is to be compiled before they run."""

    layers: tuple[Blocking, ...]  # `[E, N, K]`: one for a product, and two for an expert layer
    activation: str | None
    x: np.dtype | Blocking
    compute: Compute
    out_dtype: np.dtype
    is_prepared: bool


def stacked_products(
    a: Any, b: Any, out: Any, stack: tuple[int, ...], shape: Shape
) -> tuple[Iterator[tuple], Shape]:
    """Return each product's three matrices, and their shape. A stack with one `b` is joined if it can be."""
    a, b = a[None, :] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if b.ndim == 2 and is_contiguous(a):
        stack, shape = (), shape._replace(m=a.size // shape.k)
        a = _reshaped(a, (shape.m, shape.k))
    out = _reshaped(out, (*stack, shape.m, shape.n))

    def matrix(array: Any, index: tuple[int, ...]) -> Any:
        own = index[len(index) + 2 - array.ndim :]
        return array[tuple(i % size for i, size in zip(own, array.shape, strict=False))]

    return (tuple(matrix(array, index) for array in (a, b, out)) for index in np.ndindex(stack)), shape


def _reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    return array.reinterpret(shape) if isinstance(array, DeviceArray) else array.reshape(shape)
