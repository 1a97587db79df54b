"""Experimental: narrow-float instructions in your own Numba kernels, with the hidden formats patched in.

No Blackwell GPU has run these. They are the bare instructions, and nothing checks their results as it does
the library's own, so run `numbafp4 selftest` first and compare your kernel with `numbafp4.encode` or
`numbafp4.linear`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from numbafp4 import compat
from numbafp4.device.ptx import convert, mma
from numbafp4.device.ptx.architectures import ARCHITECTURES
from numbafp4.device.specialise import inline
from numbafp4.formats import E0M3, E4M3, E8M0, NATIVE_ELEMENTS, element_format
from numbafp4.formats.checks import check_integer
from numbafp4.runtime import toolchain
from numbafp4.runtime.context import CallContext, Operand
from numbafp4.runtime.kernel import INT64, Kernel, LaunchConfig
from numbafp4.runtime.views import DeviceArray, is_contiguous

__all__ = ["PatchedKernel", "encoder", "kernel", "multiplier"]


def encoder(format: Any) -> Callable[[tuple], Any]:
    """Make `word = encode((a, b, c, d))`, the hardware's convert of four float32, to nearest, saturating.

    The int32 has their codes lowest first, 4 bits apart for 4-bit formats and 8 for the others.
    """
    element = element_format(format)
    if element not in NATIVE_ELEMENTS:
        raise ValueError(f"format must be a signed element that hardware converts to, not {element.name}")
    return convert.encode_nearest(element)


def multiplier(a: Any, b: Any, *, scale: Any = None, block: int | None = None) -> Callable[..., tuple]:
    """Make `sums = multiply(sums, a, b)`, or with a `scale` `multiply(sums, a, b, a_scales, b_scales)`.

    It is one warp-wide `mma.sync` for 16 x 8 sums. `sums` is a tuple of four float32, `a` of four int32 and
    `b` of two, and each word of scales an int32. docs/blackwell.md has their layout.

    Args:
        a: The element format of the 16 rows.
        b: That of the 8 columns.
        scale: None, `"e8m0"`, or for two 4-bit formats `"e4m3"`.
        block: The K under each scale: 32, or for two 4-bit formats 16. None is the larger that they allow.
    """
    elements = element_format(a), element_format(b)
    scales = None if scale is None else element_format(scale)
    if any(element not in NATIVE_ELEMENTS for element in elements) or scales not in (None, E8M0, E4M3):
        raise ValueError(
            f"operands must be signed formats that tensor cores have, and scale None, e8m0 or e4m3, "
            f"not {a!r}, {b!r} and {scale!r}"
        )
    types = mma.Multiply(elements[0].name, elements[1].name, scales.name if scales else None)
    if not types.is_packed and (E0M3 in elements or types.scale == "e4m3"):
        raise ValueError(
            f"e0m3 operands and e4m3 scales need two 4-bit formats and a scale, not {a!r} and {b!r}"
        )
    if types.scale is None:
        if block is not None:
            raise ValueError(f"block is {block!r}, but there is no scale")
        return _unscaled(types)
    blocks = [32] * (E0M3 not in elements and types.scale == "e8m0") + [16] * types.is_packed
    block = blocks[0] if block is None else check_integer(block, "block")
    if block not in blocks:
        raise ValueError(f"block must be {' or '.join(map(str, blocks))} for these formats, not {block}")
    return mma.multiply(types._replace(block=block))


@functools.cache
def _unscaled(types: mma.Multiply) -> Callable[..., tuple]:
    @inline
    def multiply(sums: tuple, a: tuple, b: tuple) -> tuple:
        return mma.multiply(types)(sums, a, b, 0, 0)

    return multiply


@dataclass(frozen=True)
class _Signature:
    types: tuple[Any, ...]
    launch_config: LaunchConfig


class _UserKernel(Kernel):
    """A plain function of arrays and numbers, passed as Numba itself would pass them."""

    is_ours = False

    @functools.cached_property
    def name(self) -> str:
        return self.function.__name__

    @functools.cached_property
    def parameters(self) -> tuple[Any, ...]:
        slots: list[np.dtype] = []
        for kind in self.spec.types:
            is_array = isinstance(kind, numba.types.Array)
            slots += [INT64] * (5 + 2 * kind.ndim) if is_array else [np.dtype(kind.name)]
        return tuple(slots)

    def for_numba(self) -> tuple[Callable[..., None], list[Any]]:
        return self.function, list(self.spec.types)


class PatchedKernel:
    """`kernel` makes this. `patched[blocks, threads](*arguments)` launches it; a stream may come third.

    Arguments are arrays and real numbers. GPU arrays are used in place; host arrays go there and back.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        if not callable(function):
            raise TypeError(f"kernel takes a function, not {function!r}")
        self._function = getattr(function, "py_func", function)

    def __getitem__(self, grid: tuple) -> Callable[..., None]:
        if not isinstance(grid, tuple) or len(grid) not in (2, 3):
            raise TypeError(f"a launch takes [blocks, threads] or [blocks, threads, stream], not {grid!r}")
        return functools.partial(self._launch, _size(grid[0], "blocks", 2**31 - 1), *(*grid[1:], None)[:2])

    def cubin(self, *arguments: Any, threads: int, architecture: str) -> bytes:
        """Return the patched code for arguments like these. It needs no GPU."""
        if architecture not in ARCHITECTURES:
            raise ValueError(f"architecture must be one of {', '.join(ARCHITECTURES)}, not {architecture!r}")
        return toolchain.build(self._kernel(_checked(arguments), threads), architecture)

    def _kernel(self, arguments: list[Any], threads: Any) -> Kernel:
        if compat.SIMULATED:
            raise RuntimeError("Numba's simulator cannot run or compile a patched kernel")
        toolchain.find_toolchain()
        config = LaunchConfig(_size(threads, "threads", 1024))
        return _UserKernel(self._function, _Signature(tuple(map(_numba_type, arguments)), config))

    def _launch(self, blocks: int, threads: Any, stream: Any, *arguments: Any) -> None:
        checked = _checked(arguments)
        arrays = [argument for argument in checked if isinstance(argument, Operand)]
        if not arrays or any(array.library.is_immutable for array in arrays):
            raise TypeError("a patched kernel needs at least one array, and cannot take JAX's immutable ones")
        with CallContext(arrays, "cuda", stream) as context:
            described = self._kernel(checked, threads)
            resident = {array: context.fetch(array.view) for array in arrays}
            fields = [_fields(resident[a]) if isinstance(a, Operand) else [a.item()] for a in checked]
            context.queue.launch(described, blocks, tuple(field for group in fields for field in group))
            for array in arrays:
                if isinstance(array.view, np.ndarray) and array.view.flags.writeable:
                    array.view[...] = context.queue.download(resident[array])
                array.library.mark_written(array.array)


def kernel(function: Callable[..., None]) -> PatchedKernel:
    """Use this decorator in place of `@cuda.jit`, whose linker would undo the patches.

    Grids have one dimension.
    """
    return PatchedKernel(function)


def _size(value: Any, name: str, most: int) -> int:
    if not 1 <= check_integer(value, name) <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {value}")
    return int(value)


def _checked(arguments: tuple[Any, ...]) -> list[Any]:
    """Return arrays as operands, and numbers as NumPy scalars."""
    checked: list[Any] = []
    for index, argument in enumerate(arguments):
        if isinstance(argument, np.float32 | np.int32):
            checked.append(argument)
        elif isinstance(argument, int | np.integer | np.bool_):
            checked.append(np.int64(int(argument)))
        elif isinstance(argument, float | np.floating):
            checked.append(np.float64(argument))
        elif hasattr(argument, "shape"):
            checked.append(operand := Operand(argument, f"argument {index}"))
            if operand.view.dtype.kind not in "biuf" or not operand.view.dtype.isnative:
                raise TypeError(
                    f"{operand.name} has dtype {operand.view.dtype}: view it as unsigned integers"
                )
        else:
            raise TypeError(
                f"argument {index} must be an array or a real number, not {type(argument).__name__}"
            )
    return checked


def _numba_type(argument: Any) -> Any:
    if not isinstance(argument, Operand):
        return numba.from_dtype(argument.dtype)
    view = argument.view
    layout = "C" if argument.device is None or is_contiguous(view) else "A"
    return numba.types.Array(numba.from_dtype(view.dtype), view.ndim, layout)


def _fields(array: DeviceArray) -> list[int]:
    return compat.array_fields(array.pointer, array.shape, array.byte_strides, array.dtype.itemsize)


if compat.numba_cuda_version():
    compat.import_cuda()  # so that users' kernels compile on NumPy 2.5 as well
