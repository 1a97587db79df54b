"""What the CPU and the GPU each do for the public functions."""

from typing import Any, Protocol, TypeVar

import numpy as np

from numbafp4.arithmetic.swizzles import Layout
from numbafp4.blocking import Blocking
from numbafp4.formats import ElementFormat
from numbafp4.operands import Compute, Packed, Weights
from numbafp4.rounding import Method, Rounding
from numbafp4.schemes import Shape

Input = TypeVar("Input", contravariant=True)
Output = TypeVar("Output")


class Backend(Protocol[Input, Output]):
    """Each method takes checked operands of any strides, and fills a contiguous `out` on its own device.

    The CPU is given NumPy arrays. A GPU is given each input where it is, and uploads those on the host.
    """

    def temporary(self, shape: tuple[int, ...], dtype: np.dtype) -> Output:
        """Return an array that lasts as long as the call."""

    def copy(self, source: Input, out: Output) -> None: ...

    def encode(
        self, x: Input, element: ElementFormat, rounding: Rounding, saturate: bool, out: Output
    ) -> None: ...

    def decode(self, codes: Input, element: ElementFormat, out: Output) -> None: ...

    def pack(self, codes: Input, element: ElementFormat, out: Output) -> None: ...

    def unpack(self, data: Input, element: ElementFormat, out: Output) -> None: ...

    def swizzle(self, scales: Input, layout: Layout, out: Output) -> None: ...

    def unswizzle(self, data: Input, layout: Layout, out: Output) -> None: ...

    def quantize(self, x: Input, axis: int, method: Method, out: Packed) -> None:
        """Quantise in blocks along `axis`."""

    def dequantize(self, q: Packed, axis: int, out: Output) -> None:
        """Decode into an array whose blocks run along `axis`."""

    def fake_quantize(self, x: Input, axis: int, method: Method, blocking: Blocking, out: Output) -> None:
        """Do both."""

    @staticmethod
    def prepared_size(blocking: Blocking) -> int:
        """Return the bytes that `prepare` fills."""

    def prepare(self, weights: Weights, out: Output) -> None: ...

    def read_back(self, stored: Packed | Input, out: Packed) -> None:
        """Undo `prepare`. The blocking of `out` has an axis of experts, which its parts may lack."""

    def multiply(
        self, x: Input | Packed, weights: Weights, groups: Input | None, compute: Compute, out: Output
    ) -> None:
        """Multiply `[..., K]` by each row's expert, or by the only one if there are no `groups`.

        Groups on the host are checked int64 offsets. On a GPU they may be counts, and of any integer dtype.
        """

    def multiply_quantizing(
        self, x: Input, method: Method, blocking: Blocking, weights: Weights, out: Output
    ) -> None:
        """Quantise a matrix, and multiply it by one expert."""

    def run_experts(
        self,
        x: Input,
        ids: Input,
        shares: Input,
        layers: tuple[Weights, Weights],
        activation: str,
        compute: Compute,
        out: Output,
    ) -> None:
        """Run a whole mixture-of-experts layer."""

    def pull_back_experts(
        self,
        inputs: tuple[Input, ...],
        layers: tuple[Weights, Weights],
        activation: str,
        compute: Compute,
        outs: tuple[Output, Output],
    ) -> None:
        """From `x`, the ids, their weights and `dy`, fill in `dx` and the `TERMS` of each weight's gradient.

        No array is empty, and each has two axes.
        """

    def multiply_modular(
        self, a: Input, b: Input, stack: tuple[int, ...], shape: Shape, modulus: int, method: str, out: Output
    ) -> None:
        """Multiply a `stack` of matrices of one `shape`, which broadcast as in `numpy.matmul`."""


AnyBackend = Backend[Any, Any]


def quantized(backend: AnyBackend, x: Any, axis: int, method: Method, blocking: Blocking) -> Packed:
    """Return `x` quantised, in parts that last as long as the call."""
    packed = Packed(blocking, *[backend.temporary(*part) for part in blocking.parts])
    quantize_into(backend, x, axis, method, packed)
    return packed


def quantize_into(backend: AnyBackend, x: Any, axis: int, method: Method, out: Packed) -> None:
    """A backend finds the caller's own scales in `out`."""
    if (own := method.scales) is not None:
        if (format := out.blocking.format.scale) and own.dtype.itemsize > 1:
            backend.encode(own, format, Rounding(), True, out.scales)
        else:
            backend.copy(own.view(np.uint8) if format else own, out.scales)
    backend.quantize(x, axis, method, out)
