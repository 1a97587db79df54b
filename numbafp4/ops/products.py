"""Dense and grouped products with quantised weights."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32
from numbafp4.compat import SIMULATED
from numbafp4.cpu import gemm
from numbafp4.ops.backends import kernels
from numbafp4.ops.checks import float_dtype, numbers
from numbafp4.ops.groups import check_groups, host_offsets
from numbafp4.ops.weights import SIZE_LIMIT, Weights, check_weights, packed_parts
from numbafp4.quantized import PreparedWeights
from numbafp4.runtime.replay import Call
from numbafp4.runtime.site import Operand, Site, on_two_devices

# Host operands go to a GPU when each weight is used often enough to repay copying it there, and the
# whole product is large enough to repay the trip.
_GPU_ROWS_PER_EXPERT = 32
_GPU_MULTIPLIES = 1 << 32

_COMPUTE_DTYPES = (BFLOAT16, FLOAT32)
_RESULT_DTYPES = {BFLOAT16: BFLOAT16, FLOAT16: FLOAT16, FLOAT16.newbyteorder(): FLOAT16}


def linear(
    x: Any,
    w: Weights,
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
        x: Activations, `[..., K]`, of any float or integer dtype.
        w: MXFP4 weights, `[N, K]`: a QuantizedArray, or PreparedWeights.
        bias: `[N]`, added in float32.
        dtype: The result's. None is that of `x`, or float32 for integers and float64.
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
    activations, weights = numbers(x, "x"), check_weights(w, "w")
    if len(w.shape) != 2:
        raise ValueError(f"w has shape {w.shape}, but linear takes [N, K]; grouped_gemm takes [E, N, K]")
    if not activations.view.shape:
        raise ValueError(f"x is a scalar, but it must be [..., {w.shape[1]}]")
    return _multiply(call, activations, w, weights, None, bias, dtype, compute_dtype, out, device, stream)


def grouped_gemm(
    x: Any,
    w: Weights,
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
        w: MXFP4 weights, `[E, N, K]`: a QuantizedArray, or PreparedWeights.
        counts: Each expert's number of rows: E integers that add up to `x`'s rows.
        offsets: Instead of `counts`, their prefix sum: E + 1 integers from 0 to `x`'s rows.
        bias: `[E, N]`, or `[N]` for all experts.

    Counts and offsets on a GPU cannot be checked without waiting for it. They are clamped to the rows
    that exist, so wrong ones never reach outside the arrays, and rows past the last are left unwritten.
    """
    call = _call(w, (x, bias, counts, offsets), out, dtype, compute_dtype, device)
    if (result := call.repeat(stream)) is not None:
        return result
    activations, weights = numbers(x, "x"), check_weights(w, "w")
    if len(w.shape) != 3:
        raise ValueError(f"w has shape {w.shape}, but grouped_gemm takes [E, N, K]; linear takes [N, K]")
    if len(activations.view.shape) != 2:
        raise ValueError(f"x has shape {activations.view.shape}, but it must be [rows, {w.shape[2]}]")
    groups = check_groups(counts, offsets, w.shape[0])
    return _multiply(call, activations, w, weights, groups, bias, dtype, compute_dtype, out, device, stream)


def _call(w: Any, inputs: tuple[Any, ...], out: Any, *options: Any) -> Call:
    if isinstance(w, PreparedWeights):
        return Call(inputs, out, w._buffer, (w.format.name, w.shape, options))
    return Call(inputs, out, None, ())


def _multiply(
    call: Call,
    x: Operand,
    w: Weights,
    weights: list[Operand],
    groups: Operand | None,
    bias: Any,
    dtype: Any,
    compute_dtype: Any,
    out: Any,
    device: Any,
    stream: Any,
) -> Any:
    experts, n, k = (1, *w.shape)[-3:]
    leading, rows = x.view.shape[:-1], math.prod(x.view.shape[:-1])
    if x.view.shape[-1] != k:
        raise ValueError(
            f"x has shape {x.view.shape}, but w has shape {w.shape}: their last sizes must agree"
        )
    if rows > SIZE_LIMIT:
        raise ValueError(f"x has {rows} rows, but at most {SIZE_LIMIT} are allowed")
    operands = [x, *weights]
    if bias is not None:
        bias = numbers(bias, "bias")
        if bias.view.shape not in ((n,), w.shape[:-1]):
            raise ValueError(
                f"bias has shape {bias.view.shape}, but w of shape {w.shape} needs {w.shape[:-1]}"
            )
        operands.append(bias)
    if device is None and x.device is not None:
        for operand in operands:  # copying weights in every call would be slow without a sign of why
            if operand.device is None:
                raise on_two_devices(x, operand)
    if groups is not None:
        if groups.device not in (None, x.device):
            raise on_two_devices(x, groups)
        operands.append(groups)
    dtype = _RESULT_DTYPES.get(x.view.dtype, FLOAT32) if dtype is None else float_dtype(dtype)
    compute_dtype = float_dtype(compute_dtype, "compute_dtype", _COMPUTE_DTYPES)
    is_large = rows >= _GPU_ROWS_PER_EXPERT * experts and rows * n * k >= _GPU_MULTIPLIES and not SIMULATED

    with Site(operands, device, stream, worth_a_gpu=is_large) as site:
        result = site.result((*leading, n), dtype, out)
        rows_of: Any = groups and groups.view
        if groups and (groups.device is None or not site.on_gpu):
            rows_of = host_offsets(site.on_host(groups.view), groups.name, rows)
        if site.on_gpu:
            is_packed = not isinstance(w, PreparedWeights) or weights[0].device is None
            packed = packed_parts(w, weights) if is_packed else weights[0].view
            arrays = (x.view, packed, rows_of, bias and bias.view, result.view)
            kernels("gemm").multiply(site.queue, *arrays, rows, experts, n, k, compute_dtype)
            call.remember(site.queue.only_launch(), operands, result.view)
        else:
            data, scales = map(site.fetch, packed_parts(w, weights))
            gemm.multiply_grouped(
                site.fetch(x.view).reshape(rows, k),
                data,
                scales,
                np.array([0, rows]) if rows_of is None else rows_of,
                bias and np.broadcast_to(site.fetch(bias.view), (experts, n)),
                result.view.reshape(rows, n),
                compute_dtype,
            )
        return result.deliver()
