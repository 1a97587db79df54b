"""Quantised arrays, and weights prepared for products."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from numbafp4.blocking import (
    Blocking,
    as_bands,
    axis_last,
    axis_restored,
    check_axis,
    check_block,
    check_flag,
    check_integer,
)
from numbafp4.formats import Block, BlockFormat, ElementFormat, block_format, get_format, packing_group
from numbafp4.operands import Packed
from numbafp4.runtime.context import Operand, from_host, on_two_devices, to_host
from numbafp4.runtime.devices import parse_device
from numbafp4.runtime.libraries import NUMPY, library_of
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
        format: A block format, such as `"mxfp4"`.
        data: Packed codes as uint8, with the block axis last.
        scales: One-byte scale codes, or float32 for the `fp8` formats, with the block axis last.
        global_scale: For NVFP4 alone: a float32 multiplier for each matrix. With one more axis, it
            has one for each of a matrix's equal *bands* of rows, such as a gate and an up projection.
        shape: The shape of the values. None means that rows of `data` have no padding.
        axis: The axis of `shape` that blocks run along.
        block: As for `quantize`. None is the format's own; it is never inferred from `scales`.
        hadamard: Whether the values were rotated before they were quantised.

    The parts are arrays of NumPy, PyTorch, CuPy, Numba or JAX, all on one device.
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
        codes = _as_bytes(Operand(data, "data"), format.element)
        factors = _as_bytes(Operand(scales, "scales"), format.scale)
        if not codes.view.shape:
            raise ValueError("data must have at least one axis")
        axis = check_axis(axis, len(codes.view.shape))
        stored = _stored_shape(format.element, codes.view.shape, shape, axis)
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
        if (bands := _bands_of(global_scale, stored)) > 1 and axis == len(stored) - 1:
            blocking = dataclasses.replace(blocking, bands=bands)
        vars(self).update(
            format=format,
            data=_kept(codes),
            scales=_kept(factors),
            global_scale=_global_scale(global_scale, blocking, codes),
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

    def __getitem__(self, key: int | slice) -> "QuantizedArray":
        """Take an integer or a slice on the first axis. It decodes to `dequantize(q)[key]`."""
        if self.ndim < 2 or self.axis != self.ndim - 1:
            raise ValueError(
                f"indexing needs two axes or more and the block axis last, "
                f"not shape {self.shape} and axis {self.axis}"
            )
        if not isinstance(key, slice):
            key = check_integer(key, "index", f"the index must be an integer or a slice, not {key!r}")
            if not -len(self) <= key < len(self):
                raise IndexError(f"index {key} is out of range for an axis of {len(self)}")
        picked = range(len(self))[key]
        shape = (len(picked), *self.shape[1:]) if isinstance(picked, range) else self.shape[1:]
        data, scales, *global_scale = self._operands("q")
        if self.ndim > 2:
            return self._with([_take(part, picked) for part in (data, scales, *global_scale)], shape)
        block, scale_rows = _sliced_block(self._blocking, picked)
        outer = self.global_scale
        if self._blocking.bands > 1:
            each = to_host(global_scale[0]).repeat(self._blocking.band_rows)[
                np.atleast_1d(picked).astype(int)
            ]
            outer = from_host(as_bands(each), data.device, data.library) if len(each) else 1.0
        parts = [_take(data, picked), _take(scales, scale_rows), outer]
        return self._with(parts, shape, block)

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("a QuantizedArray is not an array of numbers: call dequantize on it")

    def __reduce__(self) -> tuple:
        # Stored pickles name this class and its constructor's public arguments, and nothing else.
        parts = [to_host(part) if _is_numba(part) else part.array for part in self._operands("q")]
        options = {"shape": self.shape, "axis": self.axis, "block": self.block, "hadamard": self.hadamard}
        return object.__new__, (type(self),), (self.format.name, parts, options)

    def __setstate__(self, state: tuple) -> None:
        format, parts, options = state
        QuantizedArray.__init__(self, format, *parts, **options)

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


def _is_numba(part: Operand) -> bool:
    """Numba's device arrays cannot be pickled, so they are stored as NumPy arrays."""
    return part.library.name == "Numba"


def _as_bytes(part: Operand, element: ElementFormat | None) -> Operand:
    """Return a part as uint8, from that or its format's own dtype. With no `element` it is float32."""
    dtype = part.view.dtype
    expected = np.dtype(np.float32 if element is None else np.uint8)
    if dtype.newbyteorder("=") == expected:
        return part
    if element is not None and packed_element(dtype) == element:
        return Operand(part.library.as_bytes(part.array), part.name)
    raise TypeError(f"{part.name} has dtype {dtype}, but it must be {expected}")


def packed_element(dtype: np.dtype) -> ElementFormat | None:
    """The format whose packed bytes an array of this dtype holds, if there is one."""
    if dtype.names:
        return get_format(dtype.names[0]) if dtype.names == ("float4_e2m1fn_x2",) else None  # type: ignore[return-value]
    if dtype.name in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"):
        return get_format(dtype)  # type: ignore[return-value]
    return None


def _kept(part: Operand) -> Any:
    if part.library is not NUMPY:
        return part.array
    assert isinstance(part.view, np.ndarray)
    frozen = part.view.view() if part.view.dtype.isnative else part.view.astype(np.float32)
    frozen.flags.writeable = False
    return frozen


def _stored_shape(
    element: ElementFormat, data_shape: tuple[int, ...], shape: Any, axis: int
) -> tuple[int, ...]:
    """Return the values' shape with the block axis last."""
    if shape is None:
        codes, size = packing_group(element)
        if data_shape[-1] % size:
            raise ValueError(
                f"data has rows of {data_shape[-1]} bytes, but {element.name} packs in groups of {size}"
            )
        return (*data_shape[:-1], data_shape[-1] // size * codes)
    sizes = [check_integer(size, "each size in shape") for size in (shape if np.iterable(shape) else [shape])]
    if len(sizes) != len(data_shape) or min(sizes) < 0:
        raise ValueError(
            f"shape is {shape!r}, but it must have a size for each of data's {len(data_shape)} axes"
        )
    return tuple(sizes[i] for i in axis_last(axis, len(sizes)))


def _bands_of(global_scale: Any, shape: tuple[int, ...]) -> int:
    own = list(np.shape(global_scale))
    has_bands = 0 < len(own) == len(shape) - 1 and 0 < own[-1] <= shape[-2]
    return own[-1] if has_bands and shape[-2] % own[-1] == 0 else 1


def _global_scale(value: Any, blocking: Blocking, data: Operand) -> Any:
    format, expected = blocking.format, blocking.global_scale_shape
    if not format.has_global_scale:
        if value is not None:
            raise ValueError(f"global_scale must be None for {format.name}: only NVFP4 has one")
        return None
    if value is None:
        raise ValueError(
            f"{format.name} needs a global_scale: the multiplier of each matrix, 1.0 if it has none"
        )
    if library_of(value) is NUMPY and not isinstance(value, np.ndarray):
        numbers = np.asarray(value)
        if numbers.dtype.kind not in "fiu":
            raise TypeError(f"global_scale must be a number for each matrix, not {value!r}")
        numbers = np.full(expected, numbers, np.float32) if numbers.ndim == 0 else numbers.astype(np.float32)
        value = from_host(numbers, data.device, data.library)
    part = _as_bytes(Operand(value, "global_scale"), None)
    if part.view.shape != expected:
        raise ValueError(f"global_scale has shape {part.view.shape}, but one for each matrix is {expected}")
    if part.device != data.device:
        raise on_two_devices(data, part)
    return _kept(part)


def _sliced_block(blocking: Blocking, picked: int | range) -> tuple[Block, Any]:
    """Return the block of some rows of a matrix, and the rows of its scales that they need."""
    block, height = blocking.block, blocking.rows_per_scale
    if not isinstance(block, tuple) and block != "tensor":
        return block, picked
    if isinstance(picked, range) and picked.step == 1 and picked:
        ends_on_edge = picked.stop == blocking.rows or picked.stop % blocking.block_rows == 0
        if picked.start % blocking.block_rows == 0 and ends_on_edge:
            return block, range(picked.start // height, math.ceil(picked.stop / height))
    # The slice cuts blocks, so each row becomes blocks of its own.
    rows = (
        picked // height
        if isinstance(picked, int)
        else picked
        if height == 1
        else np.array(picked, int) // height
    )
    return (block[1] if isinstance(block, tuple) else "row"), rows


def _take(part: Operand, picked: int | range | np.ndarray) -> Any:
    """A view if every library can make it, and otherwise a copy by way of the host."""
    if isinstance(picked, range) and picked and (picked.step > 0 or part.library is NUMPY):
        key: Any = slice(picked.start, picked.stop if picked.stop >= 0 else None, picked.step)
    else:
        key = picked if isinstance(picked, int) else np.array(picked, int)
    gives_scalar = isinstance(key, int) and len(part.view.shape) == 1
    if isinstance(key, np.ndarray) or (_is_numba(part) and (gives_scalar or not part.view.nbytes)):
        return from_host(np.asarray(to_host(part)[key]), part.device, part.library)
    return part.array[key, ...] if part.library is NUMPY else part.array[key]
