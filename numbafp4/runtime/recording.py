"""Recording what a backend would queue, before the addresses and the seed are known.

Those stand in the recording as symbols. A symbol allows only what gives the same answer in every call of a
plan, and anything else raises TypeError. So a recording cannot hold a stale address or seed.
"""

import contextlib
import operator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from numbafp4.runtime.kernel import Kernel, flattened
from numbafp4.runtime.plan_cache import CAPACITY
from numbafp4.runtime.queue import GPU, Queue
from numbafp4.runtime.views import DeviceArray

# Calls share a plan if their addresses agree modulo this, and no kernel asks for more.
ALIGNMENT = 16
# As the driver would align each temporary.
_SCRATCH_ALIGNMENT = 256


class Symbol:
    """The `index`th of the values that a replay is given, plus `offset`. It can only be passed on."""

    __slots__ = ("index", "offset")

    def __init__(self, index: int, offset: int = 0) -> None:
        self.index, self.offset = index, offset

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("a recorded call cannot depend on an address or a seed")

    __bool__ = __eq__ = _refuse


class Alignment:
    """The lowest bits of an address, which are all that is known of it."""

    def __init__(self, low_bits: int) -> None:
        self.low_bits = low_bits % ALIGNMENT

    def __mod__(self, divisor: int) -> int:
        if ALIGNMENT % divisor:
            raise TypeError(f"a recorded call knows addresses modulo {ALIGNMENT}, not {divisor}")
        return self.low_bits % divisor

    def __or__(self, other: Any) -> "Alignment":
        return Alignment(self.low_bits | other % ALIGNMENT)

    __ror__ = __or__
    __bool__ = __eq__ = Symbol._refuse


class SymbolicAddress(Symbol, Alignment):
    """An address that can be moved along its array, and asked for its alignment."""

    def __init__(self, index: int, low_bits: int = 0, offset: int = 0) -> None:
        self.index, self.offset, self.low_bits = index, offset, low_bits % ALIGNMENT

    def __add__(self, size: int) -> "SymbolicAddress":
        size = operator.index(size)
        return SymbolicAddress(self.index, self.low_bits + size, self.offset + size)

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, SymbolicAddress) and other.index == self.index:
            return self.offset - other.offset
        return self + -other


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    params: tuple
    cluster: int

    def replay(self, queue: Queue, values: list[int]) -> None:
        queue.launch(self.kernel, self.blocks, resolved(self.params, values), self.cluster)


class Fill(NamedTuple):
    array: DeviceArray
    byte: int

    def replay(self, queue: Queue, values: list[int]) -> None:
        queue.fill(resolved(self.array, values), self.byte)


class RecordingQueue(Queue):
    """Keeps launches and fills as `steps`, and runs nothing. It needs no GPU, only a description of one.

    Temporaries are parts of one block of `scratch_bytes`, whose address is value number `scratch_index`.
    First-use checks run on the `real` queue, and are skipped without one.
    """

    stream = 0

    def __init__(self, gpu: GPU, real: Queue | None = None, scratch_index: int = 0) -> None:
        self.gpu, self._real, self.can_run = gpu, real, real is not None
        self.steps: list[Launch | Fill] = []
        self.scratch_bytes, self._scratch = 0, SymbolicAddress(scratch_index)

    @property
    def kernels(self) -> list[Kernel]:
        """Those that were launched, in order."""
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    def close(self) -> None:
        pass

    def launch(self, kernel: Kernel, blocks: int, params: tuple, cluster: int = 1) -> None:
        if len(self.steps) >= CAPACITY:
            raise TypeError("the call has too many launches to keep")
        if blocks:
            for argument in flattened(params):
                if type(argument) is not int:
                    _check_symbolic(getattr(argument, "array", argument))
            self.steps.append(Launch(kernel, blocks, params, cluster))

    def temporary(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        array = DeviceArray(0, shape, np.dtype(dtype), self.gpu.ordinal, None)
        if array.nbytes:
            array.pointer = self._scratch + self.scratch_bytes  # type: ignore[assignment]
            self.scratch_bytes += array.nbytes + -array.nbytes % _SCRATCH_ALIGNMENT
        return array

    def fill(self, array: DeviceArray, byte: int) -> None:
        if array.nbytes:
            _check_symbolic(array)
            self.steps.append(Fill(array, byte))

    def aside(self) -> contextlib.AbstractContextManager[Queue]:
        assert self._real is not None
        return self._real.aside()

    def synchronize(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a recorded call cannot wait for the GPU, ask about it, or copy to or from the host")

    is_capturing = _upload = _download = synchronize


def _check_symbolic(argument: Any) -> None:
    is_real = isinstance(argument, DeviceArray) and argument.nbytes and isinstance(argument.pointer, int)
    if is_real or type(argument) is Alignment:
        raise TypeError("a recorded call can use only its own operands, results and temporaries")


def resolved(argument: Any, values: list[int]) -> Any:
    """Return a launch's argument with values in place of its symbols."""
    if isinstance(argument, Symbol):
        return values[argument.index] + argument.offset
    if isinstance(argument, DeviceArray):
        return argument.at(resolved(argument.pointer, values))
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(resolved(field, values) for field in argument)
    return argument
