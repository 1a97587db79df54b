"""Rearranging scales for other libraries' kernels."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.swizzles import LAYOUTS, Layout
from numbafp4.calls.plan import Plan
from numbafp4.calls.run import run
from numbafp4.formats.checks import check_integer
from numbafp4.ops.checks import operand_of
from numbafp4.runtime.context import Operand


def swizzle_scales(
    scales: Any, layout: str, *, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """Return one-byte scales `[..., rows, columns]` in another library's order, padded with zeros.

    Args:
        layout: `"128x4"`, for cuBLAS and CUTLASS, gives each matrix one flat axis of 128 x 4 tiles.
            `"sm90"`, for FlashInfer's Hopper kernels, gives `[..., ceil(columns / 4), 4 * rows]`.

    `out`, `device` and `stream` are as for `encode`.
    """
    return run(_plan_swizzle, {"scales": scales}, (layout,), out, device, stream)


def _plan_swizzle(scales: Any, layout: Any) -> Plan:
    source, order = _one_byte_items(scales, "scales"), _layout(layout)
    if source.view.ndim < 2:
        raise ValueError(f"scales has shape {source.view.shape}, but it must be [..., rows, columns]")
    *leading, rows, columns = source.view.shape
    result = (*leading, *order.shape(rows, columns)), source.view.dtype
    return Plan([result], lambda backend, scales, out: backend.swizzle(scales, order, out))


def unswizzle_scales(
    data: Any, layout: str, shape: Any, *, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """Undo `swizzle_scales`, given the `shape` of the scales."""
    return run(_plan_unswizzle, {"data": data}, (layout, shape), out, device, stream)


def _plan_unswizzle(data: Any, layout: Any, shape: Any) -> Plan:
    source, order = _one_byte_items(data, "data"), _layout(layout)
    sizes = tuple(
        check_integer(size, "each size in shape") for size in (shape if np.iterable(shape) else [shape])
    )
    if len(sizes) < 2 or min(sizes) < 0:
        raise ValueError(f"shape is {shape!r}, but it must be that of the scales: (..., rows, columns)")
    if source.view.shape != (expected := (*sizes[:-2], *order.shape(*sizes[-2:]))):
        raise ValueError(
            f"data has shape {source.view.shape}, but {layout!r} scales of shape {sizes} have {expected}"
        )
    return Plan([(sizes, source.view.dtype)], lambda backend, data, out: backend.unswizzle(data, order, out))


def _layout(name: Any) -> Layout:
    if not isinstance(name, str) or name not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(repr, LAYOUTS))}, not {name!r}")
    return LAYOUTS[name]


def _one_byte_items(array: Any, name: str) -> Operand:
    operand = operand_of(array, name)
    if operand.view.dtype.name not in ("uint8", "float8_e8m0fnu", "float8_e4m3fn"):
        raise TypeError(
            f"{name} has dtype {operand.view.dtype}, but it must hold one-byte scales, such as uint8"
        )
    return operand
