"""What a QuantizedArray does as an array. Nothing here rounds, and GPU arrays may pass through the host."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.blocking import HADAMARD_SIZE, Blocking, axis_last, check_axis
from numbafp4.formats import packed_length, packing_group
from numbafp4.formats.checks import check_integer
from numbafp4.ops.blocks import dequantize
from numbafp4.ops.checks import numbers, type_name
from numbafp4.ops.elements import pack
from numbafp4.ops.products import linear
from numbafp4.ops.rows import Gathering, along_first_axis
from numbafp4.quantized import QuantizedArray
from numbafp4.runtime.context import Operand, from_host, on_two_devices, to_host
from numbafp4.runtime.libraries import NUMPY

_WHOLE = slice(None)


def index(q: QuantizedArray, key: Any) -> QuantizedArray:
    if isinstance(key, list) or getattr(key, "ndim", 0) > 0:
        if (
            q.axis != q.ndim - 1
            or q.ndim < 2
            or (rows := to_host(Operand(key, "index"))).dtype.kind not in "iub"
        ):
            raise TypeError("an array of indices must hold integers, and picks rows whose block axis is last")
        return _gathered([q], _row_numbers(q)[rows])
    keys = _key_for_each_axis(key if isinstance(key, tuple) else (key,), q.shape)
    columns, result = keys.pop(q.axis), _with_axis(q, q.ndim - 1)
    if not isinstance(columns, slice):
        raise ValueError(
            f"one place along the blocks, axis {q.axis}, is not a block: slice it, or dequantize first"
        )
    if any(later != _WHOLE for later in keys[1:]):
        result = _gathered([result], _row_numbers(q)[(*keys, ...)])
    elif keys:
        result = along_first_axis(result, range(len(result))[keys[0]])
    if (picked := range(q.shape[q.axis])[columns]) != range(q.shape[q.axis]):
        result = placed_like(_columns(on_host(result), picked), q)
    return _with_axis(result, sum(isinstance(earlier, slice) for earlier in keys[: q.axis]))


def _key_for_each_axis(given: tuple, shape: tuple[int, ...]) -> list[Any]:
    gaps = [i for i, key in enumerate(given) if key is ...]
    if len(gaps) > 1 or len(given) - len(gaps) > len(shape):
        raise IndexError(f"too many indices for shape {shape}")
    keys, gap = [key for key in given if key is not ...], min(gaps, default=len(given))
    keys[gap:gap] = [_WHOLE] * (len(shape) - len(keys))
    for axis, (key, size) in enumerate(zip(keys, shape, strict=True)):
        if not isinstance(key, slice):
            keys[axis] = check_integer(key, "index", f"the index must be an integer or a slice, not {key!r}")
            if not -size <= keys[axis] < size:
                raise IndexError(f"index {key} is out of range for an axis of {size}")
    return keys


def _columns(q: QuantizedArray, picked: range) -> QuantizedArray:
    old, element, picked = q._blocking, q.format.element, picked or range(0)
    first, inside = divmod(picked.start, old.block_columns)
    if (picked.step != 1 and len(picked) > 1) or (inside and inside + len(picked) > old.block_columns):
        raise ValueError(
            f"a slice along the blocks must start at a multiple of {old.block_columns} and have no step, "
            "or else its values would need other scales: dequantize first"
        )
    start, stop = picked.start, picked.start + len(picked)
    if q.hadamard and (start | stop) % HADAMARD_SIZE:
        raise ValueError(f"with hadamard=True, a slice cannot cut a rotated run of {HADAMARD_SIZE} values")
    if (start | stop) % packing_group(element)[0]:
        data = pack(q.codes()[..., start:stop], element)
    else:
        data = q.data[..., packed_length(element, start) : packed_length(element, stop)]
    new = dataclasses.replace(old, shape=(*old.shape[:-1], len(picked)))
    return _made(new, data, q.scales[..., first : first + new.blocks_across], q.global_scale)


def transposed(q: QuantizedArray, axes: tuple[int, ...]) -> QuantizedArray:
    order = [axis - (axis > q.axis) for axis in axes if axis != q.axis]
    result = q if order == sorted(order) else _gathered([q], _row_numbers(q).transpose(order))
    return _with_axis(result, axes.index(q.axis))


def reshaped(q: QuantizedArray, shape: Any) -> QuantizedArray:
    shape = np.broadcast_to(False, q.shape).reshape(shape).shape
    if q.axis != q.ndim - 1 or shape[-1:] != q.shape[-1:]:
        raise ValueError(
            f"reshape cannot take {q.shape} with axis={q.axis} to {shape}: the blocks must lie along the "
            "last axis, which must keep its size, or else values would need other scales"
        )
    return _gathered([q], _row_numbers(q).reshape(shape[:-1]))


def concatenate(qs: Iterable[QuantizedArray], axis: int = 0) -> QuantizedArray:
    """Join arrays along an axis that they have, without requantising. Each keeps its own global scale.

    They must agree in format, block axis and other sizes, and be on one device. Along the block axis, all
    but the last must be whole blocks, and they must have the same global scale.
    """
    if isinstance(qs, QuantizedArray) or not isinstance(qs, Iterable) or not (qs := list(qs)):
        raise ValueError("qs must be a sequence of one QuantizedArray or more")
    for i, q in enumerate(qs):
        if not isinstance(q, QuantizedArray):
            raise TypeError(f"qs[{i}] must be a QuantizedArray, not {type_name(q)}")
        for name in ("format", "ndim", "axis", "hadamard"):
            if getattr(q, name) != getattr(qs[0], name):
                raise ValueError(
                    f"qs[{i}] has {name} {getattr(q, name)}, but qs[0] has {getattr(qs[0], name)}"
                )
        if np.delete(np.subtract(q.shape, qs[0].shape), check_axis(axis, q.ndim)).any():
            raise ValueError(f"qs[{i}] has shape {q.shape}, which does not join {qs[0].shape} on axis {axis}")
        if q.device != qs[0].device:
            raise on_two_devices(qs[0]._operands("qs[0]")[0], q._operands(f"qs[{i}]")[0])
    first, axis = qs[0], check_axis(axis, qs[0].ndim)
    if axis == first.axis:
        return _with_axis(placed_like(_joined_along_blocks([on_host(q) for q in qs]), first), axis)
    starts = np.cumsum([0, *(_row_numbers(q).size for q in qs)])
    rows = [start + _row_numbers(q) for start, q in zip(starts, qs, strict=False)]
    joined = np.concatenate(rows, axis_last(first.axis, first.ndim).index(axis))
    return _with_axis(_gathered(qs, joined), first.axis)


def _joined_along_blocks(qs: list[QuantizedArray]) -> QuantizedArray:
    first, blockings = qs[0]._blocking, [q._blocking for q in qs]
    height, width = first.block_rows, first.block_columns
    are_whole = all(b.block_columns == width and b.columns % width == 0 for b in blockings[:-1])
    last = blockings[-1]
    fits = last.block_columns == width or (last.blocks_across == 1 and last.columns <= width)
    if not (are_whole and fits) or any(b.rows_per_scale != first.rows_per_scale for b in blockings):
        raise ValueError(
            f"along the block axis, all but the last must be whole blocks like qs[0]'s, of {width}"
        )
    if first.format.has_global_scale and not all(
        np.array_equal(q.global_scale, qs[0].global_scale) for q in qs
    ):
        raise ValueError(
            "a row has one global scale, and these differ: to join them along the block axis, "
            "quantise them with the same amax"
        )
    codes = np.concatenate([q.codes() for q in qs], -1)
    new = dataclasses.replace(first, shape=codes.shape, block=(height, width) if height > 1 else width)
    scales = np.concatenate([q.scales for q in qs if q._blocking.columns] or [qs[0].scales[..., :0]], -1)
    return _made(new, pack(codes, first.format), scales, qs[0].global_scale)


def matmul(a: Any, b: Any) -> Any:
    """One side is a quantised matrix. The other is not rounded, so only bfloat16 gets the tensor cores."""
    if isinstance(b, QuantizedArray) and b.ndim == 2:
        if not isinstance(a, QuantizedArray):
            return _times(a, b)
        is_direct = a.axis == a.ndim - 1 and b.axis == 0 and a.hadamard == b.hadamard
        return linear(a, b.T) if is_direct else _times(dequantize(a), b)
    if not (isinstance(a, QuantizedArray) and a.ndim == 2):
        raise ValueError(
            "@ needs a QuantizedArray of two axes: for a stack use grouped_gemm, or dequantize first"
        )
    x = numbers(dequantize(b) if isinstance(b, QuantizedArray) else b, "the right side")
    if x.view.ndim < 2:
        return _times(x.array, a.T)
    columns: Any = x.view if x.library is NUMPY else x.array
    return _times(columns.swapaxes(-1, -2), a.T).swapaxes(-1, -2)


def _times(x: Any, q: QuantizedArray) -> Any:
    view = numbers(x, "the other side").view
    if view.shape[-1:] != q.shape[:1]:
        raise ValueError(f"@ sums over {q.shape[0]} values of the QuantizedArray, but not of the other side")
    # Rotating a bfloat16 `x` gives it more bits.
    compute_dtype = BFLOAT16 if view.dtype == BFLOAT16 and not q.hadamard else FLOAT32
    return linear(x, _with_axis(q, 1), transposed=q.axis == 1, compute_dtype=compute_dtype)


def _row_numbers(q: QuantizedArray) -> np.ndarray:
    leading = q._blocking.shape[:-1]
    return np.arange(math.prod(leading)).reshape(leading)


def _gathered(qs: Sequence[QuantizedArray], rows: np.ndarray) -> QuantizedArray:
    """Return those rows of the parts, with the block axis last."""
    sources = [on_host(q) for q in qs]
    result = Gathering(sources, np.atleast_1d(rows)).take(sources)
    return placed_like(result if rows.ndim else along_first_axis(result, 0), qs[0])


def _made(blocking: Blocking, *parts: Any) -> QuantizedArray:
    return QuantizedArray._maker(blocking, len(blocking.shape) - 1)(*parts)


def _with_axis(q: QuantizedArray, axis: int) -> QuantizedArray:
    """The parts always have the block axis last, so it can go anywhere among the others."""
    return QuantizedArray._maker(q._blocking, axis)(q.data, q.scales, q.global_scale)


def on_host(q: QuantizedArray) -> QuantizedArray:
    """Return it with NumPy parts."""
    return QuantizedArray._maker(q._blocking, q.axis)(*[to_host(part).view() for part in q._operands("q")])


def placed_like(q: QuantizedArray, model: QuantizedArray | Operand) -> QuantizedArray:
    """Move NumPy parts, whose block axis is last, to the model's device and library."""
    home = model._operands("q")[0] if isinstance(model, QuantizedArray) else model
    if home.library is NUMPY:
        return q
    return _made(
        q._blocking, *[from_host(np.array(p.view), home.device, home.library) for p in q._operands("q")]
    )
