"""Views of a compiled function's arguments that keep no count of references.

Numba counts with atomic operations, often inside loops, and threads that share an array contend for them.
The caller keeps an argument alive until the call returns. Any other array could be freed under its view.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic


@intrinsic
def borrowed(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        view.meminfo, view.parent = view.meminfo.type(None), view.parent.type(None)
        return view._getvalue()

    return array(array), generate


@intrinsic
def as_items(_: Any, array: Any, dtype: Any) -> Any:
    """Return a pointer to the memory of a contiguous array, for vectors of `dtype` to load and store."""
    pointer = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        start = context.make_array(array)(context, builder, values[0]).data
        return builder.bitcast(start, context.get_value_type(pointer))

    return pointer(array, dtype), generate
