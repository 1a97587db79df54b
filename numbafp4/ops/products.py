"""Dense and grouped products with quantised weights."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from numbafp4.cpu import gemm
from numbafp4.operands import Packed
from numbafp4.ops.backends import kernels
from numbafp4.ops.checks import numbers
from numbafp4.ops.groups import check_groups, host_offsets
from numbafp4.ops.placement import product_dtypes, product_site
from numbafp4.ops.weights import Projection
from numbafp4.quantized import PreparedWeights, QuantizedArray
from numbafp4.runtime.replay import Call
from numbafp4.runtime.site import Operand


def linear(
    x: Any,
    w: QuantizedArray | PreparedWeights,
    bias: Any = None,
    *,
    dtype: Any = None,
    compute_dtype: Any = ml_dtypes.bfloat16,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """`x @ w.T + bias`, with `x` first rounded to bfloat16, which costs a relative error of about 2e-3.

    Weights are never rounded, and sums are float32. Infinity and NaN propagate.

    Args:
        x: Activations, `[..., K]`, of any float or integer dtype. If `w` has `hadamard=True` they are
            rotated before they are rounded. Or a QuantizedArray, which is not rounded, and must agree with
            `w` in `hadamard`.
        w: Weights in any block format, `[N, K]`: a QuantizedArray, or PreparedWeights.
        bias: `[N]`, added in float32.
        dtype: The result's. None is that of `x`, or float32 for integers, float64 and a QuantizedArray.
        compute_dtype: What `x` is rounded to: bfloat16, or float32, which gives up the tensor cores.
        out: A contiguous array to hold the result, on `x`'s device.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. None is where the operands are, except that a large
            product of host arrays goes to a GPU if there is one.
        stream: The CUDA stream to work in; None is the current one of the operands' library.

    Returns:
        `[..., N]`, where `x` was and as the same kind of array.
    """
    call = _call(w, (x, bias), out, dtype, compute_dtype, device)
    if (result := call.repeat(stream)) is not None:
        return result
    layer = Projection(w, "w", bias)
    if len(w.shape) != 2:
        raise ValueError(f"w has shape {w.shape}, but linear takes [N, K]; grouped_gemm takes [E, N, K]")
    return _multiply(call, x, layer, None, dtype, compute_dtype, out, device, stream)


def grouped_gemm(
    x: Any,
    w: QuantizedArray | PreparedWeights,
    *,
    counts: Any = None,
    offsets: Any = None,
    bias: Any = None,
    dtype: Any = None,
    compute_dtype: Any = ml_dtypes.bfloat16,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """`x[rows of e] @ w[e].T + bias[e]` for each expert, with `x` first rounded to bfloat16.

    That rounding costs a relative error of about 2e-3. The other arguments are those of `linear`.

    Args:
        x: Activations, `[rows, K]`, with each expert's rows together and the experts in order.
        w: Weights in any block format, `[E, N, K]`: a QuantizedArray, or PreparedWeights.
        counts: Each expert's number of rows: E integers that add up to `x`'s rows.
        offsets: Instead of `counts`, their prefix sum: E + 1 integers from 0 to `x`'s rows.
        bias: `[E, N]`, or `[N]` for all experts.

    Counts and offsets on a GPU cannot be checked without waiting for it. They are clamped to the rows
    that exist, so wrong ones never reach outside the arrays, and rows past the last are left unwritten.
    """
    call = _call(w, (x, bias, counts, offsets), out, dtype, compute_dtype, device)
    if (result := call.repeat(stream)) is not None:
        return result
    layer = Projection(w, "w", bias)
    if len(w.shape) != 3:
        raise ValueError(f"w has shape {w.shape}, but grouped_gemm takes [E, N, K]; linear takes [N, K]")
    groups = check_groups(counts, offsets, w.shape[0])
    return _multiply(call, x, layer, groups, dtype, compute_dtype, out, device, stream)


def _call(w: Any, inputs: tuple[Any, ...], out: Any, *options: Any) -> Call:
    if isinstance(w, PreparedWeights):
        return Call(
            inputs, out, w._buffer, (w.format.name, w.shape, w._blocking.block, w._blocking.hadamard, options)
        )
    return Call(inputs, out, None, ())


def _check_activations(x: Any, layer: Projection, is_grouped: bool) -> tuple[list[Operand], tuple[int, ...]]:
    """Their arrays, and their shape."""
    if isinstance(x, QuantizedArray):
        operands, shape = x._operands("x"), x.shape
        if x.axis != x.ndim - 1:
            raise ValueError(f"x is blocked along axis {x.axis}, but it must be blocked along K, the last")
        if x.hadamard != layer.blocking.hadamard:
            raise ValueError(f"x has hadamard={x.hadamard}, but w has hadamard={layer.blocking.hadamard}")
    else:
        operands = [numbers(x, "x")]
        shape = operands[0].view.shape
    k = layer.shape[-1]
    if is_grouped and len(shape) != 2:
        raise ValueError(f"x has shape {shape}, but it must be [rows, {k}]")
    if not shape:
        raise ValueError(f"x is a scalar, but it must be [..., {k}]")
    if shape[-1] != k:
        raise ValueError(f"x has shape {shape}, but w has shape {layer.shape}: their last sizes must agree")
    return operands, shape


def _multiply(
    call: Call,
    x: Any,
    layer: Projection,
    groups: Operand | None,
    dtype: Any,
    compute_dtype: Any,
    out: Any,
    device: Any,
    stream: Any,
) -> Any:
    parts, shape = _check_activations(x, layer, groups is not None)
    rows, n = math.prod(shape[:-1]), layer.shape[-2]
    dtype, compute_dtype = product_dtypes(parts[0], dtype, compute_dtype)
    with product_site(parts, [layer], [groups] if groups else [], rows, device, stream) as site:
        result, weights = site.result((*shape[:-1], n), dtype, out), layer.at(site)
        rows_of: Any = groups and groups.view
        if groups and (groups.device is None or not site.on_gpu):
            rows_of = host_offsets(site.on_host(groups.view), groups.name, rows)
        if site.on_gpu and len(parts) == 1 and parts[0].device is None:
            kernels("gemm.dispatch").multiply_from_host(
                site.queue, parts[0].view, weights, rows_of, result.view, compute_dtype
            )
            return result.deliver()
        views = [site.fetch(part.view) for part in parts]
        activations = Packed(x._blocking, *views) if isinstance(x, QuantizedArray) else views[0]
        if site.on_gpu:
            kernels("gemm.dispatch").multiply(
                site.queue, activations, weights, rows_of, result.view, compute_dtype
            )
            call.remember(site.queue.only_launch(), site.operands, result.view)
        else:
            offsets = np.array([0, rows]) if rows_of is None else rows_of
            gemm.multiply_grouped(activations, weights, offsets, result.view.reshape(rows, n), compute_dtype)
        return result.deliver()
