"""Repeating a plan on new arrays, for calls that copy nothing between the host and a GPU."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.calls.arguments import Argument, assembled
from numbafp4.calls.plan import CPU, Plan, gpu_backend, signed_seed
from numbafp4.quantized import PreparedWeights, QuantizedArray
from numbafp4.runtime.context import CallContext, Operand
from numbafp4.runtime.devices import open_queue, parse_stream
from numbafp4.runtime.libraries import Library
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.recording import RecordingQueue, Symbol, SymbolicAddress
from numbafp4.runtime.views import DeviceArray

# `repeat(values, arrays, out, stream, seed)` gives the call's result, or None if it has to run in full.
# `values` is what identifying the arrays left: the views on the host, and the addresses on a GPU.
Repeat = Callable[[list[Any], dict[str, Any], Any, Any, int | None], Any]
Arguments = list[tuple[Argument, list[Operand]]]

_BYTES = np.dtype(np.uint8)


class Found(NamedTuple):
    repeat: Repeat
    size: int  # in the cache
    bind: Any = None


class Recorded(NamedTuple):
    launch: Callable[[int, list[Any]], None]  # on a stream, given the symbols' values and then the scratch
    size: int
    scratch_bytes: int


def record(plan: Plan, queue: Queue, *views: Any, **seed: Symbol) -> Recorded:
    """Raise TypeError if the work depends on more than its symbols can tell."""
    recording = RecordingQueue(queue.gpu, queue, scratch_index=-1)
    plan.work(gpu_backend(recording), *views, **seed)
    return Recorded(queue.program(recording.steps), len(recording.steps), recording.scratch_bytes)


def repeat_of(plan: Plan, arguments: Arguments, out: Operand | None, context: CallContext) -> Found | None:
    """Return the short way to repeat a call that has passed every check, if it has one."""
    queue, devices = context.work_queue, {operand.device for operand in context.operands}
    if queue is None:
        return Found(_on_cpu(plan, context.library), 0) if devices == {None} and out is None else None
    if None not in devices and not context.is_synchronised:
        with contextlib.suppress(TypeError):  # The work cannot be recorded, or will raise this again.
            replay = _Replay(plan, arguments, out, context.library, queue)
            return Found(replay.repeat, replay.size, replay.bind)
    return None


def _on_cpu(plan: Plan, library: Library) -> Repeat:
    work = plan.bind_to_cpu() if plan.bind_to_cpu else functools.partial(plan.work, CPU)
    wrap, from_numpy, wanted = plan.wrap, library.from_numpy, plan.results

    def repeat(views: list[Any], arrays: dict[str, Any], out: None, stream: Any, seed: int | None) -> Any:
        if stream is not None:
            parse_stream(stream)
        results = [np.empty(shape, dtype) for shape, dtype in wanted]
        if plan.takes_seed:
            work(*views, *results, seed=signed_seed(seed, None))
        else:
            work(*views, *results)
        return wrap(*map(from_numpy, results))

    if plan.takes_seed or len(wanted) > 1:
        return repeat
    ((shape, dtype),) = wanted

    def repeat_for_one(views: list[Any], _: Any, out: None, stream: Any, seed: int | None) -> Any:
        """Most plans have one result, and lists of them would be a tenth of a small call's time."""
        if stream is not None:
            parse_stream(stream)
        work(*views, result := np.empty(shape, dtype))
        return wrap(from_numpy(result))

    return repeat_for_one


_HOME_ARRAYS: dict[type, Any] = {
    QuantizedArray: operator.attrgetter("data"),
    PreparedWeights: operator.attrgetter("_buffer.array"),
}


class _Replay:
    """The launches of a plan's work, recorded once with symbols for a list of values.

    The list holds the operands' addresses, then those of the results, then the seed and the scratch.
    """

    def __init__(
        self, plan: Plan, arguments: Arguments, out: Operand | None, library: Library, queue: Queue
    ) -> None:
        from numbafp4.runtime.first_use import usable_architecture  # The CPU needs no GPU code loaded.

        self._plan, self._library, self._gpu = plan, library, queue.gpu
        self._usable_architecture, self._architecture = usable_architecture, usable_architecture(queue.gpu)
        self._out_library = out.library if out else None
        self._home_array = next(
            (get for kind, get in _HOME_ARRAYS.items() if isinstance(arguments[0][0], kind)), None
        )
        self._extents: list[tuple[int, int, int]] = []  # of each operand, from its address
        views, count = [], 0
        for argument, operands in arguments:
            parts = [self._operand(count + i, operand.view) for i, operand in enumerate(operands)]
            views.append(assembled(argument, parts))
            count += len(parts) or 1
        for shape, dtype in plan.results:
            address = SymbolicAddress(count, out.view.pointer if out else 0)  # type: ignore[union-attr]
            views.append(DeviceArray(address, shape, dtype, self._gpu.ordinal, None))  # type: ignore[arg-type]
            count += 1
        seed = {"seed": Symbol(count)} if plan.takes_seed else {}
        self._launch, self.size, self._scratch_bytes = record(plan, queue, *views, **seed)

        self._out_bytes = out.view.nbytes if out else 0
        self._wanted = [] if out else plan.results
        self._makers: list[Any] = [library.allocator(*each, self._gpu.ordinal) for each in self._wanted]
        self._make_scratch = self._scratch_bytes and library.allocator(
            (self._scratch_bytes,), _BYTES, self._gpu.ordinal
        )
        self._needs_queue = None in (*self._makers, self._make_scratch)

    def _operand(self, index: int, view: Any) -> Any:
        low, high = view.bounds()
        self._extents.append((index, low - view.pointer, high - view.pointer))
        return view.at(SymbolicAddress(index, view.pointer))

    def repeat(self, values: list[Any], arrays: dict[str, Any], out: Any, stream: Any, seed: Any) -> Any:
        plan, library, gpu = self._plan, self._library, self._gpu
        if self._usable_architecture(gpu) != self._architecture:  # The environment can change it.
            return None
        if out is not None and self._refuses(out, values):
            return None
        if stream is None:
            home = next(iter(arrays.values()))
            handle = library.current_stream(self._home_array(home) if self._home_array else home, gpu.ordinal)
        else:
            handle = parse_stream(stream)

        if stream is not None or self._needs_queue or (plan.takes_seed and seed is None):
            with open_queue(gpu.ordinal, handle) as queue:
                seeds = [signed_seed(seed, queue)] if plan.takes_seed else []
                results = [library.empty(shape, dtype, queue) for shape, dtype in self._wanted]
                scratch = queue.temporary((self._scratch_bytes,), _BYTES)
                self._launch(handle, [*values, *map(library.address, results), *seeds, scratch.pointer])
        else:
            results = list(map(operator.call, self._makers))
            values += map(library.address, results)
            if plan.takes_seed:
                values.append(signed_seed(seed, None))
            if self._make_scratch:
                scratch = self._make_scratch()
                values.append(library.address(scratch))
            self._launch(handle, values)
        if self._out_library is None:
            return plan.wrap(*results)
        self._out_library.mark_written(out)
        return out

    def bind(self, others: list[Any]) -> Callable[[int], Any] | None:
        """Fix the addresses of all operands but the first, for a plan with one plain result and no seed."""
        from numbafp4.device.ptx.architectures import BLACKWELL

        if self._needs_queue or self._gpu.architecture in BLACKWELL:  # where the environment has a say
            return None
        launch, (make,), make_scratch = self._launch, self._makers, self._make_scratch
        address, current_stream, ordinal = (
            self._library.address,
            self._library.current_stream,
            self._gpu.ordinal,
        )

        def repeat(first: int) -> Any:
            result, scratch = make(), make_scratch and make_scratch()
            launch(
                current_stream(result, ordinal),
                [first, *others, address(result), make_scratch and address(scratch)],
            )
            return result

        return repeat

    def _refuses(self, out: Any, values: list[Any]) -> bool:
        """Make the two checks of `out` that its plan's key does not settle."""
        start, end = values[-1], values[-1] + self._out_bytes
        for index, low, high in self._extents:
            if values[index] + low < end and start < values[index] + high:
                return True
        return getattr(out, "requires_grad", False)
