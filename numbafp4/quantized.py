"""Quantised arrays, and weights prepared for products."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from numbafp4.blocking import Blocking, axis_restored, check_axis, check_block
from numbafp4.formats import (
    Block,
    BlockFormat,
    block_format,
    from_stored,
    packing_group,
    to_stored,
)
from numbafp4.formats.checks import check_flag
from numbafp4.operands import Packed
from numbafp4.parts import as_bytes, bands_of, checked_global_scale, is_numba, kept, stored_shape
from numbafp4.runtime.context import Operand, from_host, on_two_devices, to_host
from numbafp4.runtime.devices import parse_device
from numbafp4.runtime.libraries import library_of
from numbafp4.runtime.recording import ALIGNMENT
from numbafp4.runtime.views import DeviceArray, View, device_name


class _Immutable:
    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable: {name} cannot be set")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable: {name} cannot be deleted")


class QuantizedArray(_Immutable):
    """Packed codes with their scales. `quantize` makes one; the constructor wraps existing bytes, uncopied.

    Args:
        format: A block format, such as `"mxfp4"`, or a BlockFormat.
        data: Packed codes as uint8, with the block axis last.
        scales: One-byte scale codes, or float32 for the `fp8` formats, with the block axis last.
        global_scale: For NVFP4 alone: a float32 multiplier for each matrix. With one more axis, it
            has one for each of a matrix's equal *bands* of rows, such as a gate and an up projection.
        shape: The shape of the values. None means that rows of `data` have no padding.
        axis: The axis of `shape` that blocks run along.
        block: As for `quantize`. None is the format's own; it is never inferred from `scales`.
        hadamard: Whether the values were rotated before they were quantised.

    The parts are arrays of NumPy, PyTorch, CuPy, Numba or JAX, all on one device. Indexing, `T`, `reshape`
    and `numbafp4.concatenate` give what they would of the decoded values, or raise if that cannot be stored.
    """

    format: BlockFormat
    data: Any
    scales: Any
    global_scale: Any
    shape: tuple[int, ...]
    axis: int
    block: Block
    hadamard: bool
    _blocking: Blocking

    def __init__(
        self,
        format: Any,
        data: Any,
        scales: Any,
        global_scale: Any = None,
        *,
        shape: Any = None,
        axis: int = -1,
        block: Any = None,
        hadamard: bool = False,
    ) -> None:
        format = block_format(format)
        codes = as_bytes(Operand(data, "data"), format.element)
        factors = as_bytes(Operand(scales, "scales"), format.scale)
        if not codes.view.shape:
            raise ValueError("data must have at least one axis")
        axis = check_axis(axis, len(codes.view.shape))
        stored = stored_shape(format.element, codes.view.shape, shape, axis)
        blocking = Blocking(format, stored, check_block(block, format), check_flag(hadamard, "hadamard"))
        shape = tuple(stored[i] for i in axis_restored(axis, len(stored)))
        for part, expected in ((codes, blocking.data_shape), (factors, blocking.scales_shape)):
            if part.view.shape != expected:
                raise ValueError(
                    f"{part.name} has shape {part.view.shape}, but {format.name} values of shape {shape} "
                    f"with axis={axis} and block={blocking.block!r} need {expected}"
                )
        if factors.device != codes.device:
            raise on_two_devices(codes, factors)
        if (bands := bands_of(global_scale, stored)) > 1:
            blocking = dataclasses.replace(blocking, bands=bands)
        vars(self).update(
            format=format,
            data=kept(codes),
            scales=kept(factors),
            global_scale=checked_global_scale(global_scale, blocking, codes),
            shape=shape,
            axis=axis,
            block=blocking.block,
            hadamard=blocking.hadamard,
            _blocking=blocking,
        )

    @classmethod
    def _maker(cls, blocking: Blocking, axis: int) -> Callable[..., "QuantizedArray"]:
        """Return the function that wraps new parts, which are known to fit and so are not checked."""
        shape = tuple(blocking.shape[i] for i in axis_restored(axis, len(blocking.shape)))
        fields = {name: getattr(blocking, name) for name in ("format", "block", "hadamard")}
        fields.update(shape=shape, axis=axis, _blocking=blocking)

        def make(data: Any, scales: Any, global_scale: Any = None) -> QuantizedArray:
            if type(data) is np.ndarray:
                for part in (data, scales) if global_scale is None else (data, scales, global_scale):
                    part.setflags(write=False)
            q = object.__new__(cls)
            q.__dict__.update(fields, data=data, scales=scales, global_scale=global_scale)
            return q

        return make

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return device_name(Operand(self.data, "data").device)

    @property
    def nbytes(self) -> int:
        """The bytes of the data, the scales and the global scale."""
        return sum(part.view.nbytes for part in self._operands("q"))

    def codes(self) -> Any:
        """Return one uint8 code per value, with the block axis last. GPU arrays pass through the host."""
        data, element = Operand(self.data, "data"), self.format.element
        per_group, size = packing_group(element)
        packed = to_host(data)
        codes = np.empty((*packed.shape[:-1], packed.shape[-1] // size * per_group), np.uint8)
        for index in range(per_group):
            byte, shift = divmod(index * element.bits, 8)
            code = packed[..., byte::size] >> shift
            if shift + element.bits > 8:
                code |= packed[..., byte + 1 :: size] << 8 - shift
            codes[..., index::per_group] = code & (1 << element.bits) - 1
        return from_host(
            np.ascontiguousarray(codes[..., : self._blocking.columns]), data.device, data.library
        )

    def to(self, device: Any) -> "QuantizedArray":
        """Return the same array on `"cpu"`, `"cuda"` or `"cuda:N"`.

        NumPy parts become Numba device arrays.
        """
        parts = self._operands("q")
        target = parse_device(device, nearby=parts[0].device)
        if target == parts[0].device:
            return self
        return self._with([from_host(to_host(part), target, part.library) for part in parts], self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["QuantizedArray"]:
        return (self[i] for i in range(len(self)))

    def dequantize(self, **options: Any) -> Any:
        """Do `numbafp4.dequantize`."""
        return _operations().dequantize(self, **options)

    def __getitem__(self, key: Any) -> "QuantizedArray":
        """Take integers and slices, or an array of rows. A slice along the blocks starts at an edge."""
        return _operations().index(self, key)

    @property
    def T(self) -> "QuantizedArray":
        """The axes in reverse. For a matrix, only `axis` changes and nothing is copied."""
        return _operations().transposed(self, tuple(range(self.ndim))[::-1])

    @property
    def mT(self) -> "QuantizedArray":
        """The last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT needs two axes or more, not shape {self.shape}")
        return _operations().transposed(self, (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def reshape(self, *shape: Any) -> "QuantizedArray":
        """Regroup the leading axes. The blocks must lie along the last, which keeps its size."""
        return _operations().reshaped(self, shape[0] if len(shape) == 1 else shape)

    def __matmul__(self, other: Any) -> Any:
        return _operations().matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _operations().matmul(other, self)

    # So NumPy leaves `x @ q` to this class.
    __array_ufunc__ = None

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(
            "a QuantizedArray is not an array of numbers: call dequantize on it, "
            "or use numbafp4's concatenate and stack"
        )

    def __reduce__(self) -> tuple:
        # Stored pickles name this class and its constructor's public arguments, and nothing else.
        parts = [to_host(part) if is_numba(part) else part.array for part in self._operands("q")]
        options = {"shape": self.shape, "axis": self.axis, "block": self.block, "hadamard": self.hadamard}
        return object.__new__, (type(self),), (to_stored(self.format), parts, options)

    def __setstate__(self, state: tuple) -> None:
        format, parts, options = state
        QuantizedArray.__init__(self, from_stored(format), *parts, **options)

    def __repr__(self) -> str:
        rotated = ", hadamard=True" if self.hadamard else ""
        return (
            f"QuantizedArray({self.format.name!r}, shape={self.shape}, axis={self.axis}, "
            f"block={self.block!r}{rotated}, device={self.device!r})"
        )

    def _operands(self, name: str) -> list[Operand]:
        parts = {"data": self.data, "scales": self.scales, "global_scale": self.global_scale}
        return [Operand(array, f"{name}.{part}") for part, array in parts.items() if array is not None]

    def _assembled(self, views: list[View]) -> Packed:
        return Packed(self._blocking, *views)

    def _identify(self, values: list[Any]) -> Hashable:
        """Do as `Library.identify` does. Parts on the host add one value, and parts on a GPU one each."""
        if known := self.__dict__.get("_known"):
            values.append(known[0])
            return known[1]
        first, key = len(values), [self._blocking.key, self.axis]
        for part in (self.data, self.scales, self.global_scale):
            if part is not None:
                key.append(library_of(part).identify(part, values))
        if type(values[-1]) is np.ndarray:
            parts, values[first:] = values[first:], [self._assembled(values[first:])]
            if all(a is b for a, b in zip(parts, (self.data, self.scales, self.global_scale), strict=False)):
                # NumPy parts are views of our own, which nothing can move or resize.
                self.__dict__["_known"] = values[-1], (self._blocking.key, self.axis)
                return self._blocking.key, self.axis
        return tuple(key)

    def _with(self, parts: list[Any], shape: tuple[int, ...], block: Block | None = None) -> "QuantizedArray":
        axis = self.axis - self.ndim
        return QuantizedArray(
            self.format, *parts, shape=shape, axis=axis, block=block or self.block, hadamard=self.hadamard
        )


class PreparedWeights(_Immutable):
    """Weights in the layout that one device's products read. `prepare` makes them.

    The layout is private and may change between releases, so they cannot be pickled: store the
    QuantizedArray, and prepare it after loading.
    """

    format: BlockFormat
    shape: tuple[int, ...]
    _blocking: Blocking  # with an axis of experts
    _buffer: Operand

    def __init__(self, *arguments: object, **options: object) -> None:
        raise TypeError("PreparedWeights are made by prepare()")

    @classmethod
    def _wrap(cls, shape: tuple[int, ...], blocking: Blocking, buffer: Any) -> "PreparedWeights":
        prepared = object.__new__(cls)
        vars(prepared).update(
            format=blocking.format, shape=shape, _blocking=blocking, _buffer=Operand(buffer, "w")
        )
        return prepared

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return device_name(self._buffer.device)

    @property
    def nbytes(self) -> int:
        return self._buffer.view.nbytes

    def _operands(self, name: str) -> list[Operand]:
        return [self._buffer]

    def _assembled(self, views: list[View]) -> Packed | DeviceArray:
        if isinstance(views[0], DeviceArray):
            return views[0]
        packed = Packed.inside(views[0], self._blocking)
        return packed if len(self.shape) == 3 else Packed(self._blocking, *[p[0, ...] for p in packed.parts])

    def _identify(self, values: list[Any]) -> Hashable:
        value, key = self._known
        values.append(value)
        return key

    @functools.cached_property
    def _known(self) -> tuple[Any, Hashable]:
        view, key = self._buffer.view, (self._blocking.key, self.shape, self._buffer.library)
        if isinstance(view, DeviceArray):
            return view.pointer, (*key, view.device, view.pointer % ALIGNMENT)
        return self._assembled([view]), key

    def __copy__(self) -> "PreparedWeights":
        return self

    def __deepcopy__(self, memo: object) -> "PreparedWeights":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "PreparedWeights cannot be pickled: store the QuantizedArray, and prepare it after loading"
        )

    def __repr__(self) -> str:
        return f"PreparedWeights({self.format.name!r}, shape={self.shape}, device={self.device!r})"


def _operations() -> Any:
    """They are built on this module, so they cannot be imported with it."""
    from numbafp4.ops import arrays

    return arrays
