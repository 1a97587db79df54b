"""Repeating a call's one launch, without checking and planning it again.

What a call checks and launches depends only on its options and on its arrays' shapes, strides, dtypes
and alignment, apart from whether `out` overlaps an input. So a call that agrees in all of those with one
that succeeded needs only that test, and its own addresses. This halves the host's time.
"""

from typing import Any, NamedTuple

import numpy as np

from numbafp4.runtime import plan_cache
from numbafp4.runtime.devices import open_queue, parse_stream
from numbafp4.runtime.kernel import TensorMap
from numbafp4.runtime.libraries import library_of
from numbafp4.runtime.queue import Launch
from numbafp4.runtime.site import Operand
from numbafp4.runtime.views import DeviceArray

# No kernel asks for more alignment than this.
_ALIGNMENT = 16


class _Record(NamedTuple):
    launch: Launch  # without its arrays, which it must not keep alive
    holes: list[tuple[int, int]]  # an argument, and the array whose address goes there
    extents: list[tuple[int, int]]  # of each input, from its address
    shape: tuple[int, ...]
    dtype: np.dtype
    nbytes: int


class Call:
    """`inputs` are the caller's arrays or None, and the result goes where the first is. `held` is ours."""

    __slots__ = ("_held", "_inputs", "_key", "_out", "_pointers")

    def __init__(
        self, inputs: tuple[Any, ...], out: Any, held: Operand | None, options: tuple[Any, ...]
    ) -> None:
        self._inputs, self._out, self._held = inputs, out, held
        self._key: tuple | None = None
        if held is None or not isinstance(held.view, DeviceArray):
            return
        self._pointers, key = [held.view.pointer], [held.device, options]
        for array in (*inputs, out):
            if array is None:
                key.append(None)
            elif identity := library_of(array).identify(array):
                self._pointers.append(identity[0])
                key.append((identity[0] % _ALIGNMENT, identity[1]))
            else:
                return
        self._key = tuple(key)

    def repeat(self, stream: Any) -> Any:
        """The result, or None if the call must take the long way."""
        try:
            record = plan_cache.current.get().get(self._key)
        except TypeError:  # an option that cannot be hashed is wrong, and the long way says how
            return None
        if record is None:
            return None
        pointers, out, home = self._pointers, self._out, self._inputs[0]
        if out is not None:
            start, end = pointers[-1], pointers[-1] + record.nbytes
            for pointer, (low, high) in zip(pointers, record.extents, strict=False):
                if pointer + low < end and start < pointer + high:
                    return None
        library, (gpu, arguments, launch) = library_of(home), record.launch
        handle = library.current_stream(home, gpu) if stream is None else parse_stream(stream)
        if out is None:
            with open_queue(gpu, handle) as queue:
                out = library.empty(record.shape, record.dtype, queue)
            pointers.append(library.identify(out)[0])  # type: ignore[index]
        else:
            library_of(out).mark_written(out)
        values = list(arguments)
        for argument, array in record.holes:
            value = values[argument]
            values[argument] = (pointers[array], *value) if value else pointers[array]
        launch(handle, values)
        return out

    def remember(self, launch: Launch | None, operands: list[Operand], result: DeviceArray) -> None:
        """After the call has succeeded, if `launch` was all that it did."""
        if launch is None or self._key is None or self._held is None:
            return
        # An array that is passed twice has two views, so that each keeps its own hole.
        unclaimed, views = [operand for operand in operands if operand is not self._held], [self._held.view]
        for array in (array for array in self._inputs if array is not None):
            views.append(unclaimed.pop(next(i for i, o in enumerate(unclaimed) if o.array is array)).view)
        inputs = [view for view in views if isinstance(view, DeviceArray)]
        places = {id(view): place for place, view in enumerate([*inputs, result])}
        arguments: list[Any] = [argument or 0 for argument in launch.arguments]
        holes = []
        for index, argument in enumerate(arguments):
            is_map = isinstance(argument, TensorMap)
            if is_map or isinstance(argument, DeviceArray):
                if (place := places.get(id(argument.array if is_map else argument))) is None:
                    return
                holes.append((index, place))
                arguments[index] = argument[1:] if is_map else 0
        extents = [(view.bounds()[0] - view.pointer, view.bounds()[1] - view.pointer) for view in inputs]
        bare = launch._replace(arguments=tuple(arguments))
        plan_cache.current.get().keep(
            self._key, _Record(bare, holes, extents, result.shape, result.dtype, result.nbytes), 1
        )
