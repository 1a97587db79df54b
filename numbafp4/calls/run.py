"""Running a call: look its plan up and repeat it, or else check, plan and run it in full."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from numbafp4.calls import uploads
from numbafp4.calls.arguments import IDENTIFIERS, Argument, argument_of, assembled, is_immutable, operands_of
from numbafp4.calls.plan import Plan, backend_for, signed_seed
from numbafp4.calls.repeats import Repeat, repeat_of
from numbafp4.runtime import plan_cache
from numbafp4.runtime.context import CallContext, Operand, Result
from numbafp4.runtime.devices import usable_gpu


class _Entry(NamedTuple):
    plan: Plan
    repeat: Repeat | None = None
    bind: Any = None


def run(
    planner: Callable[..., Plan],
    arrays: dict[str, Any],
    options: tuple[Any, ...],
    out: Any,
    device: Any,
    stream: Any,
    seed: int | None = None,
) -> Any:
    """Run what `planner(*arrays, *options)` plans, and return the result where the first array is.

    The planner gets each array as an Operand, unless it is None or one of the library's own classes. It may
    look at shapes, dtypes and devices, but not at values, since its plan is kept for later calls.
    """
    torch = sys.modules.get("torch") if "torch._dynamo" in sys.modules else None
    if torch is not None and torch.compiler.is_dynamo_compiling():
        from numbafp4.torch import casts

        return casts.run(run, planner, arrays, options, out, device, stream, seed)
    values: list[Any] = []
    try:
        entry = plan_cache.current.get().get(key := _key_of(planner, arrays, options, out, device, values))
    except (TypeError, ValueError, RuntimeError):  # If an argument is wrong, the checks will say how.
        key = entry = None
    if entry is not None and entry.repeat is not None:
        result = entry.repeat(values, arrays, out, stream, seed)
        if result is not None:
            return result

    arguments = {name: argument_of(array, name) for name, array in arrays.items()}
    plan = planner(*arguments.values(), *options) if entry is None else entry.plan
    operands = [operands_of(argument, name) for name, argument in arguments.items()]
    call = _Call(
        plan, list(zip(arguments.values(), operands, strict=True)), out, stream, seed, entry is not None
    )
    is_kept = entry is not None or (key is not None and is_immutable(options))
    if is_kept and entry is None:
        plan_cache.current.get().keep(key, _Entry(plan), 1)
    if plan.worth_a_gpu and device is None and all(operand.device is None for operand in call.operands):
        return call.run_anywhere()
    with CallContext(call.operands, device, stream, plan.stays) as context:
        target = context.checked_out(out, *plan.results[0])
        if is_kept and (found := repeat_of(plan, call.arguments, target, context)):
            plan_cache.current.get().keep(key, _Entry(plan, found.repeat, found.bind), found.size)
            if (result := found.repeat(values, arrays, out, stream, seed)) is not None:
                return result
        return call.run_in(context, target)


def _key_of(planner: Any, arrays: dict[str, Any], options: tuple, out: Any, device: Any, values: list) -> Any:
    """Identifying the arrays also fills `values`."""
    # The types tell apart options that are equal but are checked differently, such as 1, 1.0 and True.
    key = [planner, device, options, *map(type, options)]
    if tuple in key:
        key.append(repr(options))
    for array in arrays.values():
        if array is None:
            key.append(None)
            values.append(None)
        else:
            key.append(IDENTIFIERS[type(array)](array, values))
    if out is not None:
        key.append(IDENTIFIERS[type(out)](out, values))
    return tuple(key)


def bound_to(planner: Any, arrays: dict[str, Any], options: tuple) -> Callable[[int], Any] | None:
    """Return a function that repeats a GPU call that has run, given only its first array's new address."""
    values: list[Any] = []
    entry = plan_cache.current.get().get(_key_of(planner, arrays, options, None, None, values))
    return entry and entry.bind and entry.bind(values[1:])


class _Call(NamedTuple):
    """A checked call, which copies between the host and the GPU whatever has to be."""

    plan: Plan
    arguments: list[tuple[Argument, list[Operand]]]
    out: Any
    stream: Any
    seed: int | None
    is_repeated: bool

    @property
    def operands(self) -> list[Operand]:
        return [operand for _, operands in self.arguments for operand in operands]

    def run_in(self, context: CallContext, out: Operand | None) -> Any:
        plan, queue = self.plan, context.work_queue
        results = [Result(context, shape, dtype, out) for shape, dtype in plan.results]
        views = [
            assembled(argument, [o.view if queue else context.on_host(o.view) for o in operands])
            for argument, operands in self.arguments
        ]
        views += [result.view for result in results]
        seed = {"seed": signed_seed(self.seed, queue)} if plan.takes_seed else {}
        host_sizes = (operand.view.nbytes for operand in context.operands if operand.device is None)
        if queue and self.is_repeated and plan.ignores_values and sum(host_sizes) <= uploads.MOST_BYTES:
            uploads.run_uploaded(plan, views, queue)
        else:
            plan.work(backend_for(queue), *views, **seed)
        return plan.wrap(*[result.deliver() for result in results])

    def run_anywhere(self) -> Any:
        """Run host operands on a GPU if one has room, and otherwise on the CPU."""
        with contextlib.suppress(MemoryError):
            if (gpu := usable_gpu()) is not None:
                return self._run_on(f"cuda:{gpu}")
        return self._run_on("cpu")

    def _run_on(self, device: str) -> Any:
        with CallContext(self.operands, device, self.stream) as context:
            return self.run_in(context, context.checked_out(self.out, *self.plan.results[0]))
