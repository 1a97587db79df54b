"""Rearranging scales for other libraries' kernels."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.swizzles import LAYOUTS, Layout
from numbafp4.blocking import check_integer
from numbafp4.ops.backends import kernels
from numbafp4.runtime.site import Operand, Site


def swizzle_scales(
    scales: Any, layout: str, *, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """One-byte scales `[..., rows, columns]` in another library's order, padded with zeros.

    Args:
        layout: `"128x4"`, for cuBLAS and CUTLASS, gives each matrix one flat axis of 128 x 4 tiles.
            `"sm90"`, for FlashInfer's Hopper kernels, gives `[..., ceil(columns / 4), 4 * rows]`.

    `out`, `device` and `stream` are as for `encode`.
    """
    source, order = _one_byte_items(scales, "scales"), _layout(layout)
    if source.view.ndim < 2:
        raise ValueError(f"scales has shape {source.view.shape}, but it must be [..., rows, columns]")
    *leading, rows, columns = source.view.shape
    with Site([source], device, stream) as site:
        result = site.result((*leading, *order.shape(rows, columns)), source.view.dtype, out)
        _rearrange(site, site.fetch(source.view), result.view, order, to_swizzled=True)
        return result.deliver()


def unswizzle_scales(
    data: Any, layout: str, shape: Any, *, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """The inverse of `swizzle_scales`, given the `shape` of the scales."""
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
    with Site([source], device, stream) as site:
        result = site.result(sizes, source.view.dtype, out)
        _rearrange(site, result.view, site.fetch(source.view), order, to_swizzled=False)
        return result.deliver()


def _layout(name: Any) -> Layout:
    if not isinstance(name, str) or name not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(repr, LAYOUTS))}, not {name!r}")
    return LAYOUTS[name]


def _one_byte_items(array: Any, name: str) -> Operand:
    operand = Operand(array, name)
    if operand.view.dtype.name not in ("uint8", "float8_e8m0fnu", "float8_e4m3fn"):
        raise TypeError(
            f"{name} has dtype {operand.view.dtype}, but it must hold one-byte scales, such as uint8"
        )
    return operand


def _rearrange(site: Site, plain: Any, swizzled: Any, layout: Layout, to_swizzled: bool) -> None:
    if site.on_gpu:
        kernels("quant.generic.swizzle").rearrange(site.queue, plain, swizzled, layout, to_swizzled)
    elif plain.size:
        *leading, rows, columns = plain.shape
        flat = swizzled.view(np.uint8).reshape(*leading, -1)
        positions = layout.position(np.arange(rows)[:, None], np.arange(columns), rows, columns)
        if to_swizzled:
            flat[...] = 0
            flat[..., positions] = plain.view(np.uint8)
        else:
            plain.view(np.uint8)[...] = flat[..., positions]
