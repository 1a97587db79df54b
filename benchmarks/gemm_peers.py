"""The libraries that the grouped GEMM is compared with, each with its own default tuning.

A contender takes the packed weights and returns `bind(x, counts, out)`, which gives a function that
does the product and returns its result. Preparing weights and routing metadata is not timed.
"""

import json
from collections.abc import Callable

import torch

import numbafp4 as nf

Call = Callable[[], torch.Tensor]
Binder = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Call]


def decoded(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """One expert's weights in float32, decoded by PyTorch alone."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=data.device)
    codes = torch.stack([data & 0xF, data >> 4], dim=-1).flatten(-2).int()
    return torch.cat([values, -values])[codes] * torch.exp2(scales - 127.0).repeat_interleave(32, dim=-1)


def _offsets(counts: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def numbafp4(data: torch.Tensor, scales: torch.Tensor, row_counts: list[int]) -> Binder:
    w = nf.prepare(nf.QuantizedArray("mxfp4", data, scales))

    def bind(x: torch.Tensor, counts: torch.Tensor, out: torch.Tensor) -> Call:
        offsets = _offsets(counts)
        return lambda: nf.grouped_gemm(x, w, offsets=offsets, out=out)

    return bind


def humming(data: torch.Tensor, scales: torch.Tensor, row_counts: list[int]) -> Binder:
    from humming.config import GemmType
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    experts, n, half_k = data.shape
    with torch.device("cuda"):
        layer = HummingLayer(
            shape_n=n,
            shape_k=2 * half_k,
            num_experts=experts,
            weight_config={"quant_method": "mxfp4"},
            pad_n_to_multiple=256,  # other paddings cost it 20%
            pad_k_to_multiple=64,
            torch_dtype=torch.bfloat16,
        )
    layer.load_from_tensors({"weight": data, "weight_scale": scales})
    layer.transform()
    # Its own choices, less those for row counts that never occur, which it would also compile.
    choices = get_heuristics_config(layer.humming_config, gemm_type=GemmType.GROUPED_CONTIGUOUS)
    tuning = json.dumps(
        [entry for entry in choices if any(entry[0] <= rows <= entry[1] for rows in row_counts)]
    )
    compute = json.dumps({"gemm_type": "grouped_contiguous"})

    def bind(x: torch.Tensor, counts: torch.Tensor, out: torch.Tensor) -> Call:
        offsets = _offsets(counts)
        return lambda: layer(
            x, outputs=out, expert_layout=offsets, compute_config=compute, tuning_config=tuning
        )

    return bind


def triton_kernels(data: torch.Tensor, scales: torch.Tensor, row_counts: list[int]) -> Binder:
    from triton_kernels.matmul_ogs import PrecisionConfig, RoutingData, matmul_ogs
    from triton_kernels.tensor import FP4, convert_layout, make_ragged_tensor_metadata, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    value_layout, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=4)
    w = convert_layout(wrap_torch_tensor(data.mT, dtype=FP4), value_layout, **value_options)
    precision = PrecisionConfig(
        weight_scale=convert_layout(wrap_torch_tensor(scales.mT), scale_layout, **scale_options)
    )

    def bind(x: torch.Tensor, counts: torch.Tensor, out: torch.Tensor) -> Call:
        counts, top_k = counts.int(), min(row_counts)
        routing = RoutingData(None, counts, len(counts), top_k, make_ragged_tensor_metadata(counts, len(x)))
        return lambda: matmul_ogs(x, w, None, routing, precision_config=precision, y=out)

    return bind


def torch_grouped_mm(data: torch.Tensor, scales: torch.Tensor, row_counts: list[int]) -> Binder:
    """On weights decoded to bfloat16 beforehand."""
    w = torch.empty((*data.shape[:2], 2 * data.shape[2]), dtype=torch.bfloat16, device=data.device)
    for expert in range(len(w)):
        w[expert] = decoded(data[expert], scales[expert])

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
