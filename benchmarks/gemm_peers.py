"""The libraries that the grouped GEMM is compared with, each with its own default tuning.

A contender takes the packed weights and returns `bind(x, counts, out)`, which gives a function that
does the product and returns its result. Preparing weights and routing metadata is not timed.
"""

import json
from collections.abc import Callable

import torch

import numbafp4 as nf
from benchmarks.gemm_cases import Call, decoded, offsets_of

Binder = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Call]


def numbafp4(q: nf.QuantizedArray, row_counts: list[int]) -> Binder:
    w = nf.prepare(q)

    def bind(x: torch.Tensor, counts: torch.Tensor, out: torch.Tensor) -> Call:
        offsets = offsets_of(counts)
        return lambda: nf.grouped_gemm(x, w, offsets=offsets, out=out)

    return bind


def humming(q: nf.QuantizedArray, row_counts: list[int]) -> Binder:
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
            pad_k_to_multiple=64,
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

    def bind(x: torch.Tensor, counts: torch.Tensor, out: torch.Tensor) -> Call:
        offsets = offsets_of(counts) if experts else None
        return lambda: layer(
            x, outputs=out, expert_layout=offsets, compute_config=compute, tuning_config=tuning
        )

    return bind


def triton_kernels(q: nf.QuantizedArray, row_counts: list[int]) -> Binder:
    from triton_kernels.matmul_ogs import PrecisionConfig, RoutingData, matmul_ogs
    from triton_kernels.tensor import FP4, convert_layout, make_ragged_tensor_metadata, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    value_layout, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=4)
    w = convert_layout(wrap_torch_tensor(q.data.clone().mT, dtype=FP4), value_layout, **value_options)
    precision = PrecisionConfig(
        weight_scale=convert_layout(wrap_torch_tensor(q.scales.clone().mT), scale_layout, **scale_options)
    )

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


CONTENDERS = {
    "numbafp4": numbafp4,
    "Humming": humming,
    "triton_kernels": triton_kernels,
    "_grouped_mm": torch_grouped_mm,
}
# The speed-up is over the faster of those that also read MXFP4.
RIVALS = ("Humming", "triton_kernels")
