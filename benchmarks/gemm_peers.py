"""The libraries that products of MXFP4 weights are compared with, each with its own default tuning.

A contender takes the packed weights and returns `bind(x, counts, out)`, which gives a function that
does the product and returns its result. Preparing weights and routing metadata is not timed.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import numbafp4 as nf
from benchmarks.gemm_cases import Call, decoded, offsets_of

Binder = Callable[[Any, torch.Tensor, torch.Tensor], Call]


def numbafp4(q: nf.QuantizedArray, row_counts: list[int], **options: Any) -> Binder:
    w = nf.prepare(q)

    def bind(x: Any, counts: torch.Tensor, out: torch.Tensor) -> Call:
        if q.ndim == 2:
            return functools.partial(nf.linear, x, w, dtype=out.dtype, out=out, **options)
        return functools.partial(
            nf.grouped_gemm, x, w, offsets=offsets_of(counts), dtype=out.dtype, out=out, **options
        )

    return bind


def humming(q: nf.QuantizedArray, row_counts: list[int], in_fp8: bool = False) -> Binder:
    """Weights of two dimensions make a dense layer, which ignores the counts."""
    from humming.config import GemmType
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    n, k = q.shape[-2:]
    experts, kind = (q.shape[0], GemmType.GROUPED_CONTIGUOUS) if q.ndim == 3 else (None, GemmType.DENSE)
    with torch.device("cuda"):
        layer = HummingLayer(
            shape_n=n,
            shape_k=k,
            num_experts=experts,
            weight_config={"quant_method": "mxfp4"},
            pad_n_to_multiple=256,  # other paddings cost it 20%
            pad_k_to_multiple=128 if in_fp8 else 64,
            input_config={"dtype": "float8e4m3"} if in_fp8 else None,
            torch_dtype=torch.bfloat16,
        )
    layer.load_from_tensors({"weight": q.data.clone(), "weight_scale": q.scales.clone()})
    layer.transform()
    # Its own choices, less those for row counts that never occur, which it would also compile.
    choices = get_heuristics_config(layer.humming_config, gemm_type=kind)
    tuning = json.dumps(
        [entry for entry in choices if any(entry[0] <= rows <= entry[1] for rows in row_counts)]
    )
    compute = json.dumps({"gemm_type": kind.value})

    def bind(x: Any, counts: torch.Tensor, out: torch.Tensor) -> Call:
        inputs, scales = (x.data.view(torch.float8_e4m3fn), x.scales) if in_fp8 else (x, None)
        options = {"expert_layout": offsets_of(counts) if experts else None, "input_scale": scales}
        return functools.partial(layer, inputs, out, compute_config=compute, tuning_config=tuning, **options)

    return bind


def triton_weights(q: nf.QuantizedArray) -> tuple[Any, Any]:
    """Return them in triton_kernels' own layout, and the record that holds their scales."""
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    value_layout, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=4)
    w = convert_layout(wrap_torch_tensor(q.data.clone().mT, dtype=FP4), value_layout, **value_options)
    scales = convert_layout(wrap_torch_tensor(q.scales.clone().mT), scale_layout, **scale_options)
    return w, PrecisionConfig(weight_scale=scales)


def triton_kernels(q: nf.QuantizedArray, row_counts: list[int]) -> Binder:
    from triton_kernels.matmul_ogs import RoutingData, matmul_ogs
    from triton_kernels.tensor import make_ragged_tensor_metadata

    w, precision = triton_weights(q)

    def bind(x: torch.Tensor, counts: torch.Tensor, out: torch.Tensor) -> Call:
        counts, top_k = counts.int(), min(row_counts)
        routing = RoutingData(None, counts, len(counts), top_k, make_ragged_tensor_metadata(counts, len(x)))
        return lambda: matmul_ogs(x, w, None, routing, precision_config=precision, y=out)

    return bind


def torch_grouped_mm(q: nf.QuantizedArray, row_counts: list[int]) -> Binder:
    """Multiply by weights that were decoded to bfloat16 beforehand."""
    w = torch.empty(q.shape, dtype=torch.bfloat16, device="cuda")
    for expert in range(len(w)):
        w[expert] = decoded(q[expert])

    def bind(x: torch.Tensor, counts: torch.Tensor, out: torch.Tensor) -> Call:
        ends = counts.cumsum(0).int()
        return lambda: torch._grouped_mm(x, w.mT, offs=ends)

    return bind


def cublas(q: nf.QuantizedArray, row_counts: list[int]) -> Binder:
    """Multiply by one matrix that was decoded to bfloat16 beforehand."""
    w = decoded(q).bfloat16()
    return lambda x, counts, out: functools.partial(torch.mm, x, w.T, out=out)


class Contender(NamedTuple):
    prepare: Callable[[nf.QuantizedArray, list[int]], Binder]
    is_rival: bool = False  # the speed-up is over the fastest of these
    bits: float = 4.25  # of a weight, as it holds them
    format: str = "mxfp4"


_OURS = {
    "numbafp4": Contender(numbafp4),
    "invariant": Contender(functools.partial(numbafp4, batch_invariant=True)),
}
GROUPED = _OURS | {
    "Humming": Contender(humming, is_rival=True),
    "triton_kernels": Contender(triton_kernels, is_rival=True),
    "_grouped_mm": Contender(torch_grouped_mm, bits=16),
}
DENSE = _OURS | {
    "nvfp4": Contender(numbafp4, format="nvfp4"),
    "Humming": Contender(humming, is_rival=True),
    "cuBLAS": Contender(cublas, is_rival=True, bits=16),
}
IN_FP8 = {
    "numbafp4": Contender(functools.partial(numbafp4, compute_dtype="e4m3")),
    "Humming": Contender(functools.partial(humming, in_fp8=True), is_rival=True),
}
