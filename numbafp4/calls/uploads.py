"""Repeating a plan on small host arrays, whose copies take less time than choosing their kernels does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbafp4.calls.plan import Plan, gpu_backend
from numbafp4.calls.repeats import record
from numbafp4.operands import Packed
from numbafp4.runtime import plan_cache
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.recording import SymbolicAddress
from numbafp4.runtime.views import DeviceArray

# With more on the host, the backend gains more by copying in pieces.
MOST_BYTES = 64 << 20


def run_uploaded(plan: Plan, views: list[Any], queue: Queue) -> None:
    """Copy to the GPU what is on the host, and start the launches that were recorded for such arrays.

    The plan must ignore values, and take no seed.
    """
    from numbafp4.runtime.first_use import usable_architecture  # The CPU needs no GPU code loaded.

    views = [_mapped(queue.resident, view) for view in views]
    arrays: list[DeviceArray] = []

    def symbolic(array: DeviceArray) -> DeviceArray:
        arrays.append(array)
        return array.at(SymbolicAddress(len(arrays) - 1, array.pointer))

    symbols = [_mapped(symbolic, view) for view in views]
    cache, key = plan_cache.current.get(), (plan.work, queue.gpu, usable_architecture(queue.gpu))
    if (found := cache.get(key)) is None:
        try:
            found = record(plan, queue, *symbols)
        except TypeError:  # The work cannot be recorded, or will raise this again.
            found = ()
        cache.keep(key, found, found.size if found else 1)
    if not found:
        plan.work(gpu_backend(queue), *views)
        return
    scratch = queue.temporary((found.scratch_bytes,), np.uint8)
    found.launch(queue.stream, [array.pointer for array in (*arrays, scratch)])


def _mapped(function: Callable[[Any], DeviceArray], view: Any) -> Any:
    if isinstance(view, Packed):
        return Packed(view.blocking, *map(function, view.parts))
    return None if view is None else function(view)
