"""GPTQ: choosing codes for the least error in a layer's output, and not in its weights."""

import dataclasses
import math
from typing import Any

import numpy as np

from numbafp4.arithmetic.scales import multiplier_for
from numbafp4.cpu.blocks import rotate
from numbafp4.cpu.feedback import round_with_feedback
from numbafp4.formats.checks import check_flag
from numbafp4.ops.arrays import placed_like
from numbafp4.ops.blocks import quantize
from numbafp4.ops.checks import numbers
from numbafp4.ops.elements import pack
from numbafp4.quantized import QuantizedArray
from numbafp4.runtime.context import to_host

# `gptq` has these options and `quantize` does not.
HESSIAN_OPTIONS = ("damping", "shrinkage")
_OPTIONS = ("block", "amax", "scales", "global_scale")
# A Hessian that was summed in few bits may be slightly indefinite. Each new try has ten times the damping.
_LEAST_DAMPING, _MOST_DAMPING = 1e-6, 1.0


def gptq(
    w: Any,
    hessian: Any,
    format: Any,
    *,
    recipe: str | None = "search",
    damping: float = 0.01,
    shrinkage: float = 0.2,
    hadamard: bool = False,
    **options: Any,
) -> QuantizedArray:
    """Quantise weights so that `x @ w.T` changes the least, for inputs like those that made the Hessian.

    The scales are chosen first. Then columns are rounded in turn, the most used first, and the later ones
    make up for each one's error. The work is done on the CPU, and its last bits depend on NumPy's BLAS.

    Args:
        w: Finite weights, `[..., N, K]`.
        hessian: `x.T @ x` for sample inputs `[tokens, K]`, times any positive number. It is `[K, K]`, or one
            for each matrix. It may be singular; a matrix whose Hessian is zero is rounded to nearest.
        format: A block format.
        recipe: The rule for scales. `"search"` is weighted by the Hessian's diagonal.
        damping: The share of the diagonal's mean that is added to it, for inputs that the samples lack.
        shrinkage: The share of each number on the diagonal that is added to it. This weakens the
            correlations, which a few thousand tokens overstate. The paper's algorithm has 0.
        hadamard, options: `block`, `amax`, `scales` and `global_scale`, as for `quantize`.

    Returns:
        A QuantizedArray whose parts are where `w` was, and the same kind of array.
    """
    home, weights, hessians = numbers(w, "w"), _finite(w, "w"), _finite(hessian, "hessian")
    _check(weights.shape, hessians.shape, options, damping=damping, shrinkage=shrinkage)
    *leading, _, k = weights.shape
    if check_flag(hadamard, "hadamard"):
        quantize(weights[..., :1, :], format, hadamard=True, block=options.get("block"))  # for its checks
        weights, hessians = _rotated(weights), _rotated(_rotated(hessians).mT)
    hessians = np.broadcast_to(hessians, (*leading, k, k))
    diagonals = _normalised(hessians.diagonal(axis1=-2, axis2=-1)) + max(damping, _LEAST_DAMPING)
    if recipe == "search" and options.get("scales") is None:
        options["importance"] = diagonals[..., None, :]
    first = quantize(weights, format, recipe=recipe, device="cpu", **options)
    codes = np.zeros(weights.shape, np.uint8)
    for matrix in np.ndindex(*leading) if weights.size else ():
        order = np.argsort(-diagonals[matrix], kind="stable")
        feedback = _feedback(hessians[matrix][np.ix_(order, order)], damping, shrinkage)
        columns, multipliers = (
            np.ascontiguousarray(a) for a in (weights[matrix].T[order], _multipliers(first, matrix, order))
        )
        codes[matrix][:, order] = round_with_feedback(columns, multipliers, feedback, first.format.element).T
    make = QuantizedArray._maker(dataclasses.replace(first._blocking, hadamard=bool(hadamard)), first.axis)
    return placed_like(make(pack(codes, first.format), first.scales, first.global_scale), home)


def _finite(array: Any, name: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = to_host(numbers(array, name)).astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN, infinity or values beyond float32")
    return values


def _check(shape: tuple[int, ...], hessian: tuple[int, ...], options: dict[str, Any], **shares: Any) -> None:
    if unknown := [name for name in options if name not in _OPTIONS]:
        known = ", ".join(("recipe", *shares, "hadamard", *_OPTIONS))
        raise TypeError(f"gptq has no option {unknown[0]!r}; it has {known}")
    if len(shape) < 2:
        raise ValueError(f"w has shape {shape}, but it must be [..., N, K]")
    if hessian not in (square := (shape[-1],) * 2, shape[:-2] + square):
        raise ValueError(
            f"hessian has shape {hessian}, but for w of {shape} it must be {square}, or one for each matrix"
        )
    for name, share in shares.items():
        if not 0 <= share < math.inf:
            raise ValueError(f"{name} is {share}, but it must be finite and not negative")


def _rotated(values: np.ndarray) -> np.ndarray:
    copy = values.copy()
    rotate(copy.reshape(-1))
    return copy


def _normalised(diagonals: np.ndarray) -> np.ndarray:
    """Give each a mean of one, unless it is zero."""
    if (diagonals < 0).any():
        raise ValueError("hessian has a negative number on its diagonal, so it is not x.T @ x")
    means = diagonals.sum(-1, np.float64, keepdims=True) / max(diagonals.shape[-1], 1)
    return diagonals / np.where(means > 0, means, 1)


def _multipliers(q: QuantizedArray, matrix: tuple[int, ...], order: np.ndarray) -> np.ndarray:
    """Return what each code is multiplied by, transposed and with the columns in that order."""
    blocking, scales = q._blocking, q.scales[matrix]
    stored = scales if q.format.scale else scales.view(np.int32)
    each = multiplier_for(q.format)(stored, 1 if q.global_scale is None else q.global_scale[matrix])
    return each.repeat(blocking.rows_per_scale, 0)[: blocking.rows].T[order // blocking.block_columns]


def _feedback(hessian: np.ndarray, damping: float, shrinkage: float) -> np.ndarray:
    """Return the unit lower triangle L of `hessian = L.T @ D @ L`. GPTQ's inverse gives the same codes."""
    reversed_ = hessian[::-1, ::-1].astype(np.float64)
    reversed_ = (reversed_ + reversed_.T) / (2 * reversed_.diagonal().mean() or 1)
    diagonal, damping = reversed_.diagonal() * (1 + shrinkage), max(damping, _LEAST_DAMPING)
    while True:
        np.fill_diagonal(reversed_, diagonal + damping)
        try:
            factor = np.linalg.cholesky(reversed_)
        except np.linalg.LinAlgError:
            if (damping := 10 * damping) > _MOST_DAMPING:
                raise ValueError("hessian is far from positive semidefinite, so it is not x.T @ x") from None
        else:
            return (factor / factor.diagonal()).T[::-1, ::-1].astype(np.float32, order="C")
