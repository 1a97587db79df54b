"""What the runtime needs to know about a GPU kernel.

A kernel is a `@cuda.jit def kernel(spec, params)`. `spec` is a frozen dataclass of what is fixed at compile
time. `params` is a NamedTuple of what changes between calls, and its annotations say how each is passed:

    int32, int64, float32, float64     a number
    Address                            an array or None, which the kernel sees as a 64-bit address
    Annotated[Items, np.uint8]         an array or None, which the kernel indexes by item
    TensorMap                          a matrix for the copy engine; the kernel sees the map's address
    another NamedTuple                 its fields, in turn
    Annotated[Any, "epilogue.params"]  the dtype of items, or the NamedTuple, that the spec holds there
"""

import dataclasses
import functools
import operator
import pkgutil
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np

from numbafp4.arithmetic.floats import stored_as
from numbafp4.device.specialise import specialise

# A pointer inside a kernel, which indexes like the 1-D array that the simulator passes.
Items = Any
Address = Annotated[Any, None]
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
TENSOR_MAP_BYTES = 128


class TensorMap(NamedTuple):
    """A matrix of 16-bit items, `pitch` bytes a row, that the copy engine moves in swizzled boxes."""

    array: Any
    rows: int
    columns: int
    pitch: int
    box_rows: int
    box_bytes: int = 128  # of a row, or 64


@dataclass(frozen=True)
class Pointer:
    """A parameter that takes a DeviceArray, or None. Without `items` it is a bare 64-bit address."""

    items: np.dtype | None = None


class LaunchConfig(NamedTuple):
    """A spec's `launch_config` says this about the kernel's one-dimensional blocks."""

    threads: int
    shared_bytes: int = 0
    # Blocks that should fit a multiprocessor at once, which limits the registers that ptxas takes.
    resident_blocks: int = 1
    # With programmatic dependent launch it starts early, and so must call `wait_for_earlier_kernels`.
    uses_pdl: bool = False


@dataclass(frozen=True)
class Kernel:
    """A kernel function with its spec. Equal ones share their compiled code."""

    function: Any
    spec: Any

    @property
    def launch_config(self) -> LaunchConfig:
        return self.spec.launch_config

    def __reduce__(self) -> tuple:
        """Pickle the function by its name, where Numba would pickle its code."""
        function = self.function.py_func
        return _named_kernel, (f"{function.__module__}:{function.__name__}", self.spec)

    @functools.cached_property
    def name(self) -> str:
        """The key in the disk cache."""
        name = f"{self.function.py_func.__name__} {self.spec!r}"
        if " at 0x" in name:
            raise TypeError(f"a spec may hold only values and frozen records, whose repr names them: {name}")
        return name

    @property
    def is_ours(self) -> bool:
        """Say whether all its source is the library's. No key could tell when other source changes."""
        owners = [self.function.py_func, *map(type, _records_in(self.spec))]
        return all(owner.__module__.startswith("numbafp4.") for owner in owners)

    @functools.cached_property
    def _params(self) -> tuple:
        """The `params` record, with a Pointer, a dtype or TensorMap for each value."""
        annotation = typing.get_type_hints(self.function.py_func)["params"]
        return _described(annotation, self.spec)

    @functools.cached_property
    def parameters(self) -> tuple[Any, ...]:
        """The machine code takes these, in order."""
        return flattened(self._params)

    def for_numba(self) -> tuple[Callable[..., None], list[Any]]:
        """Return the function to compile, and its arguments' types."""
        return specialise(self.function.py_func, self.spec), [_numba_type(self._params)]

    def for_python(self, params: tuple, convert: Callable[[Any, Any], Any]) -> tuple[Callable, list[Any]]:
        """Return the plain function and its arguments, each as `convert(parameter, argument)` makes it."""
        return self.function.py_func, [self.spec, _converted(self._params, params, convert)]


def _named_kernel(name: str, spec: Any) -> Kernel:
    return Kernel(pkgutil.resolve_name(name), spec)


def flattened(record: tuple) -> tuple[Any, ...]:
    """Return the values of nested records, in order."""
    leaves: list[Any] = []
    for field in record:
        if isinstance(field, tuple) and type(field) is not TensorMap:
            leaves += flattened(field)
        else:
            leaves.append(field)
    return tuple(leaves)


def _records_in(value: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        yield value
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    for part in value if isinstance(value, tuple) else [getattr(value, field.name) for field in fields]:
        yield from _records_in(part)


def _described(annotation: Any, spec: Any) -> Any:
    if typing.get_origin(annotation) is Annotated:
        note = annotation.__metadata__[0]
        annotation = operator.attrgetter(note)(spec) if isinstance(note, str) else note
    if isinstance(annotation, numba.types.Number):
        return np.dtype(annotation.name)
    if annotation is TensorMap:
        return TensorMap
    if hasattr(annotation, "_fields"):
        return annotation(*[_described(field, spec) for field in annotation.__annotations__.values()])
    return Pointer() if annotation is None else Pointer(stored_as(np.dtype(annotation)))


def _numba_type(parameter: Any) -> Any:
    if isinstance(parameter, tuple):
        return numba.types.BaseTuple.from_types([_numba_type(field) for field in parameter], type(parameter))
    if isinstance(parameter, np.dtype):
        return numba.from_dtype(parameter)
    if parameter is TensorMap or parameter.items is None:
        return numba.int64
    return numba.types.CPointer(numba.from_dtype(parameter.items))


def _converted(parameter: Any, argument: Any, convert: Callable[[Any, Any], Any]) -> Any:
    if not isinstance(parameter, tuple):
        return convert(parameter, argument)
    return type(parameter)(*[_converted(*pair, convert) for pair in zip(parameter, argument, strict=True)])
