"""The parameters that every tensor-core kernel takes, and the host's side of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.arithmetic.primitives import Int
from numbafp4.kernels.gemm.layout import ATOM_K, K_TILE_BYTES
from numbafp4.kernels.gemm.product import Product
from numbafp4.kernels.quant import convert
from numbafp4.kernels.tensor import epilogue, residues
from numbafp4.kernels.tensor.epilogue import BIAS_DTYPES, Output
from numbafp4.kernels.tensor.scaling import Factors
from numbafp4.kernels.tensor.schedule import Groups, item_code, panel_height
from numbafp4.kernels.tensor.variant import Variant
from numbafp4.runtime.kernel import ADDRESS, INT32
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray

_X_ALIGNMENT = 16

PARAMETERS = (*[ADDRESS] * 5, *[INT32] * 14)


class Problem(NamedTuple):
    weights: Int
    strips: Int
    slabs: Int  # that are stored along K
    lines: Int
    panel: Int
    groups: Groups
    factors: Factors
    output: Output


class Rows(NamedTuple):
    """`x` as kernels can copy it: `size` bytes of each row, `pitch` bytes apart, all aligned."""

    array: DeviceArray
    size: int
    pitch: int


class Job(NamedTuple):
    variant: Variant
    x: Rows
    sizes: tuple[int, int, int, int]  # rows, experts, strips and lines
    arguments: tuple[Any, ...]


def epilogue_of(variant: Variant) -> Any:
    """The module with its `aim`, `finisher` and `group_storer`."""
    return residues if variant.types.is_integer else epilogue


def entry_point(body: Callable[[Problem, Int, Int, Int], None]) -> Callable[..., None]:
    """The kernel function for `body(problem, a, b, c)`, whose first three parameters are the family's own."""

    def grouped_gemm(
        a: Int,
        b: Int,
        c: Int,
        weights: Int,
        groups: Int,
        bias: Int,
        out: Int,
        x_factors: Int,
        group_item: Int,
        has_counts: Int,
        bias_dtype: Int,
        bias_pitch: Int,
        rows: Int,
        experts: Int,
        n: Int,
        strips: Int,
        slabs: Int,
        lines: Int,
        panel: Int,
        atom_bytes: Int,
        w_spans: Int,
        x_step: Int,
    ) -> None:
        factors = Factors(weights, experts * slabs * atom_bytes, strips, w_spans, x_factors, x_step)
        described = Groups(groups, group_item, has_counts, experts, rows)
        output = Output(out, n, bias, bias_dtype, bias_pitch)
        body(Problem(weights, strips, slabs, lines, panel, described, factors, output), a, b, c)

    return grouped_gemm


def job_for(queue: Queue, product: Product) -> Job:
    """With `x` and the bias converted if need be. The output has a dtype that its epilogue writes."""
    x, weights, layout, groups, bias, sums, rows, n, k, activation = product
    has_bias = bias is not None and not x.types.is_integer
    if bias and has_bias and bias.dtype not in BIAS_DTYPES:
        bias = convert.contiguous(queue, bias, FLOAT32)
    paired = bool(activation) or sums.dtype.itemsize == 4 or (n % 2 == 0 and sums.pointer % 4 == 0)
    x_varies = x.factors is not None and x.factors.shape[0] > 1
    by_token, vary = x.factors is not None, x_varies or layout.spans > 1
    joins = by_token and vary and layout.codes.has_fp32_scales and layout.is_level
    variant = Variant(layout.codes, sums.dtype, paired, activation, x.types, by_token, vary, joins)
    lines = -(-k // (ATOM_K * variant.slabs_per_line))
    arguments = (
        *(weights, groups, bias, sums, x.factors),
        *(groups and item_code(groups.dtype), product.has_counts),
        *(bias and has_bias and BIAS_DTYPES.index(bias.dtype), product.bias_pitch),
        *(rows, layout.experts, n, layout.n_blocks, layout.k_atoms, lines),
        panel_height(rows // layout.experts, layout.n_blocks * variant.line_bytes),
        *(layout.codes.atom_bytes, layout.spans, x.factors.shape[1] if x.factors and x_varies else 0),
    )
    if x.types.scale:
        aligned = Rows(x.values, lines * K_TILE_BYTES, x.values.shape[-1])
    else:
        aligned = _aligned_rows(queue, x.values, BFLOAT16 if variant.decodes else x.values.dtype, rows, k)
    return Job(variant, aligned, (rows, layout.experts, layout.n_blocks, lines), arguments)


def _aligned_rows(queue: Queue, x: DeviceArray, dtype: np.dtype, rows: int, k: int) -> Rows:
    """Their size is even, since the copy engine is told of 16-bit items."""
    size = k * dtype.itemsize
    if x.dtype == dtype and size % 2 == 0:
        pitch, step = (size, dtype.itemsize) if x.strides is None else x.strides if x.ndim == 2 else (0, 0)
        if step == dtype.itemsize and pitch >= size and not (x.pointer | pitch) % _X_ALIGNMENT:
            return Rows(x, size, pitch)
    pitch = size + -size % _X_ALIGNMENT
    padded = queue.temporary((rows, pitch // dtype.itemsize), dtype)
    if size % 2:
        queue.fill(padded, 0)
    convert.copy(queue, x, padded)
    return Rows(padded, size + size % 2, pitch)
