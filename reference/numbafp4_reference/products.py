"""Products in float64, on weights that are already decoded."""

from typing import Any

import ml_dtypes
import numpy as np

from numbafp4_reference.blocks import dequantize, quantize


def _rounded(x: Any, compute_dtype: Any) -> np.ndarray:
    """`"e4m3"` has a scale for each row."""
    x = np.asarray(x).astype(np.float32)
    if isinstance(compute_dtype, str) and compute_dtype == "e4m3":
        return dequantize(quantize(x, "fp8", block="row"))
    return x.astype(compute_dtype)


@np.errstate(all="ignore")
def linear(
    x: Any, weights: np.ndarray, bias: Any = None, *, compute_dtype: Any = ml_dtypes.bfloat16
) -> np.ndarray:
    product = _rounded(x, compute_dtype).astype(np.float64) @ weights.astype(np.float64).T
    return product if bias is None else product + np.asarray(bias).astype(np.float32)


def grouped_gemm(
    x: Any, weights: Any, counts: Any, bias: Any = None, *, compute_dtype: Any = ml_dtypes.bfloat16
) -> np.ndarray:
    """`bias` is `[E, N]` or `[N]`."""
    groups = np.split(np.asarray(x), np.cumsum(counts, dtype=np.int64)[:-1])
    biases = [bias] * len(groups) if np.ndim(bias) < 2 else bias
    experts = zip(groups, weights, biases, strict=True)
    return np.concatenate([linear(rows, w, b, compute_dtype=compute_dtype) for rows, w, b in experts])


def error_bound(magnitudes: np.ndarray, exact: np.ndarray, k: int, dtype: Any) -> np.ndarray:
    """Bound a right result's distance from `exact`. `magnitudes` is the product of absolute values.

    A sum of `k` products and a bias has at most `k + 1` roundings on any path, in any order. Tensor
    cores truncate, so each may cost a whole last place of float32. The result is then rounded to `dtype`.
    """
    summing = np.expm1((k + 1) * 2.0**-23) * magnitudes
    output = ml_dtypes.finfo(dtype)
    return summing + float(output.eps) / 2 * (np.abs(exact) + summing) + float(output.smallest_subnormal)


@np.errstate(all="ignore")
def moe(
    x: np.ndarray,
    gate_up: np.ndarray,
    down: np.ndarray,
    expert_ids: Any,
    expert_weights: Any,
    *,
    activation: str,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    compute_dtype: Any = ml_dtypes.bfloat16,
) -> np.ndarray:
    """Take a token and an expert at a time.

    `x` is `[tokens, K]`, and the biases have a row for each expert.
    """
    y = np.zeros((len(x), down.shape[1]))
    for (token, choice), expert in np.ndenumerate(expert_ids):
        if expert == -1:
            continue
        first, second = (None if bias is None else bias[expert] for bias in (gate_up_bias, down_bias))
        hidden = linear(x[token], gate_up[expert], first, compute_dtype=compute_dtype)
        if activation == "gpt-oss":
            gate, up = np.minimum(hidden[0::2], 7), np.clip(hidden[1::2], -7, 7)
            activated = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
        elif activation == "geglu":
            gate, up = np.split(hidden, 2)
            activated = gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2 * up
        elif activation == "relu2":
            activated = np.maximum(hidden, 0) ** 2
        else:
            gate, up = np.split(hidden, 2)
            activated = gate / (1 + np.exp(-gate)) * up
        share = np.float32(expert_weights[token][choice])
        y[token] += share * linear(activated, down[expert], second, compute_dtype=compute_dtype)
    return y
