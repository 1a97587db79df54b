"""What the runtime needs to know about a GPU kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import stored_as

# A pointer parameter inside a kernel, which indexes like the 1-D array that the simulator passes.
Items = Any


@dataclass(frozen=True)
class Pointer:
    """A parameter that takes a DeviceArray, or None. Without `items` it is a bare 64-bit address."""

    items: np.dtype | None = None


def pointer_to(dtype: Any) -> Pointer:
    return Pointer(stored_as(np.dtype(dtype)))


# A Pointer, or the dtype of a number.
Parameter = Any


class TensorMap(NamedTuple):
    """An argument: a matrix of 16-bit items, `pitch` bytes a row, for the copy engine to read in boxes."""

    array: Any
    rows: int
    columns: int
    pitch: int
    box_rows: int


ADDRESS = Pointer()
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel for a one-dimensional grid. `name` keys the cache, so it spells out every specialisation."""

    name: str
    function: Callable[..., None]
    parameters: tuple[Parameter, ...]
    threads: int
    shared_bytes: int = 0
    # Blocks that should fit a multiprocessor at once, which limits the registers that ptxas takes.
    resident_blocks: int = 1
    takes_tensor_map: bool = False
    # Starts while the kernel before it drains, and so must call `wait_for_earlier_kernels`.
    overlaps: bool = False
    # Neighbouring blocks that run together, and can reach each other's shared memory.
    cluster: int = 1
    # Numba's types for a user's kernel, which `parameters` has flattened. Its source is not ours, so no
    # key could tell when it changes, and it is never kept on disk.
    signature: tuple[Any, ...] | None = None
