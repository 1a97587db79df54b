"""Dense and grouped products with quantised weights."""

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np

from numbafp4.backend import AnyBackend
from numbafp4.calls.plan import Plan
from numbafp4.calls.run import run
from numbafp4.cpu.gemm import dense_product
from numbafp4.formats.checks import check_flag
from numbafp4.operands import Weights
from numbafp4.ops.checks import numbers, warn_of_lost_gradient
from numbafp4.ops.groups import check_groups, host_offsets
from numbafp4.ops.placement import check_compute, check_placement, result_dtype
from numbafp4.ops.weights import Projection
from numbafp4.quantized import PreparedWeights, QuantizedArray
from numbafp4.runtime.context import Operand
from numbafp4.runtime.views import View


def linear(
    x: Any,
    w: QuantizedArray | PreparedWeights,
    bias: Any = None,
    *,
    transposed: bool = False,
    dtype: Any = None,
    compute_dtype: Any = ml_dtypes.bfloat16,
    batch_invariant: bool = False,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """Return `x @ w.T + bias`, with `x` first rounded to bfloat16, at a relative error of about 2e-3.

    Weights are never rounded, and sums are float32. Infinity and NaN propagate.

    Args:
        x: Activations, `[..., K]`, of any float or integer dtype. If `w` has `hadamard=True` they are
            rotated before they are rounded. Or a QuantizedArray, which is not rounded, and must agree with
            `w` in `hadamard`.
        w: Weights in any block format, `[N, K]`: a QuantizedArray, or PreparedWeights.
        bias: `[N]`, added in float32.
        transposed: Whether to return `x @ w`, for an `x` of `[..., N]`, as a gradient needs. It reads the
            same prepared weights, and takes no bias.
        dtype: The result's. None is that of `x`, or float32 for integers, float64 and a QuantizedArray.
        compute_dtype: What `x` is rounded to: bfloat16; float32, which gives up the tensor cores; or
            `"e4m3"`, as by `quantize(x, "fp8", block="row")`, at a relative error of about 3e-2. That runs
            MXFP4 weights on Hopper's FP8 tensor cores, whose sums keep fewer bits.
        batch_invariant: Whether a row's bits must not depend on the other rows or their number.
        out: A contiguous array to hold the result, on `x`'s device.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. None is where the operands are, except that a large
            product of host arrays goes to a GPU if there is one.
        stream: The CUDA stream to work in; None is the current one of the operands' library.

    Returns:
        `[..., N]`, where `x` was and as the same kind of array.
    """
    warn_of_lost_gradient("linear", x, bias)
    arrays = {"x": x, "w": w, "bias": bias}
    return run(
        _plan_linear, arrays, (transposed, dtype, compute_dtype, batch_invariant, device), out, device, stream
    )


def _plan_linear(
    x: Any, w: Any, bias: Any, transposed: Any, dtype: Any, compute_dtype: Any, invariant: Any, device: Any
) -> Plan:
    layer, transposed = Projection(w, "w", bias), _check_transposed(transposed, bias)
    if len(w.shape) != 2:
        raise ValueError(f"w has shape {w.shape}, but linear takes [N, K]; grouped_gemm takes [E, N, K]")
    (home, shape), blocking = _check_activations(x, layer, transposed, is_grouped=False), layer.blocking
    dtype, compute = result_dtype(home.view.dtype, dtype), check_compute(compute_dtype, invariant)

    def work(backend: AnyBackend, x: Any, w: Any, bias: Any, out: View) -> None:
        backend.multiply(x, Weights(blocking, w, bias, transposed), None, compute, out)

    is_large = check_placement(home, [layer], [], math.prod(shape[:-1]), compute, device)
    result = (*shape[:-1], w.shape[transposed])
    is_plain = (
        isinstance(x, Operand) and len(result) == 2 and all(result) and not (transposed or compute.is_fp8)
    )
    bind = functools.partial(dense_product, blocking, compute) if is_plain else None
    return Plan([(result, dtype)], work, worth_a_gpu=is_large, ignores_values=True, bind_to_cpu=bind)


def grouped_gemm(
    x: Any,
    w: QuantizedArray | PreparedWeights,
    *,
    counts: Any = None,
    offsets: Any = None,
    bias: Any = None,
    transposed: bool = False,
    dtype: Any = None,
    compute_dtype: Any = ml_dtypes.bfloat16,
    batch_invariant: bool = False,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """Return `x[rows of e] @ w[e].T + bias[e]` for each expert, with `x` first rounded to bfloat16.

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
    warn_of_lost_gradient("grouped_gemm", x, bias)
    arrays = {"x": x, "w": w, "bias": bias, "counts": counts, "offsets": offsets}
    return run(
        _plan_grouped_gemm,
        arrays,
        (transposed, dtype, compute_dtype, batch_invariant, device),
        out,
        device,
        stream,
    )


def _plan_grouped_gemm(
    x: Any,
    w: Any,
    bias: Any,
    counts: Any,
    offsets: Any,
    transposed: Any,
    dtype: Any,
    compute_dtype: Any,
    invariant: Any,
    device: Any,
) -> Plan:
    layer, transposed = Projection(w, "w", bias), _check_transposed(transposed, bias)
    if len(w.shape) != 3:
        raise ValueError(f"w has shape {w.shape}, but grouped_gemm takes [E, N, K]; linear takes [N, K]")
    routing = check_groups(counts, offsets, w.shape[0])
    (home, (rows, _)), blocking = _check_activations(x, layer, transposed, is_grouped=True), layer.blocking
    dtype, compute = result_dtype(home.view.dtype, dtype), check_compute(compute_dtype, invariant)

    def work(backend: AnyBackend, x: Any, w: Any, bias: Any, counts: Any, offsets: Any, out: View) -> None:
        groups, name = (offsets, "offsets") if counts is None else (counts, "counts")
        groups = host_offsets(groups, name, rows) if isinstance(groups, np.ndarray) else groups
        backend.multiply(x, Weights(blocking, w, bias, transposed), groups, compute, out)

    is_large = check_placement(home, [layer], [routing], rows, compute, device)
    return Plan([((rows, w.shape[1 + transposed]), dtype)], work, worth_a_gpu=is_large)


def _check_transposed(transposed: Any, bias: Any) -> bool:
    if check_flag(transposed, "transposed") and bias is not None:
        raise TypeError("a transposed product takes no bias")
    return bool(transposed)


def _check_activations(
    x: Any, layer: Projection, transposed: bool, is_grouped: bool
) -> tuple[Operand, tuple[int, ...]]:
    """Return their first array, and their shape."""
    if isinstance(x, QuantizedArray):
        home, shape = x._operands("x")[0], x.shape
        if x.axis != x.ndim - 1:
            raise ValueError(f"x is blocked along axis {x.axis}, but it must be blocked along K, the last")
        if x.hadamard and transposed:
            raise ValueError(
                "x has hadamard=True, but w is not rotated along the axis that transposed=True sums"
            )
        if x.hadamard != layer.blocking.hadamard and not transposed:
            raise ValueError(f"x has hadamard={x.hadamard}, but w has hadamard={layer.blocking.hadamard}")
    else:
        home = numbers(x, "x")
        shape = home.view.shape
    k = layer.shape[-1 - transposed]
    if is_grouped and len(shape) != 2:
        raise ValueError(f"x has shape {shape}, but it must be [rows, {k}]")
    if not shape:
        raise ValueError(f"x is a scalar, but it must be [..., {k}]")
    if shape[-1] != k:
        rule = f"transposed=True needs [..., {k}]" if transposed else "their last sizes must agree"
        raise ValueError(f"x has shape {shape}, but w has shape {layer.shape}: {rule}")
    return home, shape
