"""`moe` on GPT-OSS's layers, beside its two GEMMs alone and triton_kernels' layer, in microseconds."""

import argparse
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import numbafp4 as nf
from benchmarks.gemm_cases import Call, copies_needed, decoded, offsets_of, random_weights
from benchmarks.gemm_peers import triton_weights
from benchmarks.gpu_timing import microseconds
from benchmarks.report import print_row, write_json
from benchmarks.routing import MODELS, TOKENS, Layer, expert_ids

_VARIANTS: dict[str, dict[str, Any]] = {
    "moe": {},
    "invariant": {"batch_invariant": True},
    "e4m3": {"compute_dtype": "e4m3"},
}


def expected_layer(
    x: torch.Tensor, weights: list[nf.QuantizedArray], biases: list[torch.Tensor], ids: Any, shares: Any
) -> torch.Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for e in ids.unique().tolist():
        tokens, slots = (ids == e).nonzero(as_tuple=True)
        hidden = x[tokens].float() @ decoded(weights[0][e]).T + biases[0][e]
        gate, up = hidden[:, ::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
        activated = (gate * torch.sigmoid(1.702 * gate) * (up + 1)).bfloat16().float()
        y[tokens] += shares[tokens, slots, None] * (activated @ decoded(weights[1][e]).T + biases[1][e])
    return y


def triton_layer(
    weights: list[Any], biases: list[torch.Tensor], x: torch.Tensor, ids: Any, shares: Any
) -> Call:
    """Its products gather, activate and scatter. Its sorting is left out of the time, and ours is not."""
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.tensor import make_ragged_tensor_metadata

    slots, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=len(biases[0])).int()
    places, gammas = slots.argsort().int(), shares.flatten()[slots]
    routing = ogs.RoutingData(
        gammas, counts, len(counts), ids.shape[1], make_ragged_tensor_metadata(counts, len(slots))
    )
    gather, scatter = ogs.GatherIndx(slots.int(), places), ogs.ScatterIndx(places, slots.int())
    activation = ogs.FusedActivation(
        ogs.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"), reduction_n=2), (1.702, 7.0)
    )
    ((first, first_scales), (second, second_scales)), biases = weights, [bias.float() for bias in biases]

    def call() -> torch.Tensor:
        hidden = ogs.matmul_ogs(
            x, first, biases[0], routing, gather, None, first_scales, fused_activation=activation
        )
        return ogs.matmul_ogs(hidden, second, biases[1], routing, None, scatter, second_scales, gammas=gammas)

    return call


def measure_model(first: Layer, second: Layer) -> Iterator[dict[str, Any]]:
    weights = [random_weights(layer) for layer in (first, second)]
    biases = [torch.randn(layer.experts, layer.n, device="cuda").bfloat16() for layer in (first, second)]
    copies = [list(map(nf.prepare, weights)) for _ in range(copies_needed(second, second.top_k))]
    options: dict[str, Any] = {"activation": "gpt-oss", "gate_up_bias": biases[0], "down_bias": biases[1]}
    theirs = [
        list(map(triton_weights, weights)) for _ in copies if importlib.util.find_spec("triton_kernels")
    ]
    for tokens in TOKENS:
        x = torch.randn(tokens, first.k, device="cuda").bfloat16()
        ids = torch.tensor(expert_ids(first, tokens), device="cuda")
        shares, out = torch.rand(ids.shape, device="cuda").softmax(1), torch.full_like(x, torch.nan)
        # One large call flushes L2 by itself, and two would make a burst so long that the clocks fall.
        count = copies_needed(second, len(ids.unique())) if tokens < 4096 else 1
        contenders: dict[str, list[Call]] = {
            name: [
                functools.partial(nf.moe, x, *pair, ids, shares, **options, **extra, out=out)
                for pair in copies[:count]
            ]
            for name, extra in _VARIANTS.items()
        }
        contenders["triton_kernels"] = [triton_layer(pair, biases, x, ids, shares) for pair in theirs[:count]]
        expected, times, products = expected_layer(x, weights, biases, ids, shares), {}, []
        for name, calls in ((name, calls) for name, calls in contenders.items() if calls):
            bound = (2**-3 if name == "e4m3" else 2**-6) * expected.abs().amax(1, keepdim=True)
            if not ((calls[0]() - expected).abs() <= bound).all():
                raise AssertionError(f"{name} gave a wrong result")
            times[name] = microseconds(calls)
        rows = x.repeat(first.top_k, 1)
        offsets = offsets_of(ids.flatten().bincount(minlength=first.experts))
        for i, layer in enumerate((first, second)):
            multiply = functools.partial(
                nf.grouped_gemm, offsets=offsets, bias=biases[i], out=rows.new_empty(len(rows), layer.n)
            )
            products.append(
                microseconds([functools.partial(multiply, rows, pair[i]) for pair in copies[:count]])
            )
        print_row(
            first.experts,
            tokens,
            *map(times.get, contenders),
            sum(products),
            times["moe"] / sum(products),
            width=14,
        )
        yield {"experts": first.experts, "tokens": tokens, "microseconds": times, "products": products}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/moe.json"))
    options = parser.parse_args()
    torch.manual_seed(0)
    print_row("E", "T", *_VARIANTS, "triton_kernels", "its two GEMMs", "moe over those", width=14)
    layers = MODELS["gpt-oss"]
    cases = [case for pair in zip(layers[::2], layers[1::2], strict=True) for case in measure_model(*pair)]
    write_json(options.json, {"gpu": torch.cuda.get_device_name(), "cases": cases})


if __name__ == "__main__":
    main()
