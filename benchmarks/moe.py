"""`moe` on GPT-OSS's layers, beside its two grouped GEMMs alone. Times are in microseconds."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import numbafp4 as nf
from benchmarks.gemm_cases import copies_needed, decoded, offsets_of, random_weights
from benchmarks.gpu_timing import microseconds
from benchmarks.report import print_row, write_json
from benchmarks.routing import MODELS, TOKENS, Layer, expert_ids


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


def measure_model(first: Layer, second: Layer) -> Iterator[dict[str, Any]]:
    weights = [random_weights(layer) for layer in (first, second)]
    biases = [torch.randn(layer.experts, layer.n, device="cuda").bfloat16() for layer in (first, second)]
    copies = [list(map(nf.prepare, weights)) for _ in range(copies_needed(second, second.top_k))]
    options: dict[str, Any] = {"activation": "gpt-oss", "gate_up_bias": biases[0], "down_bias": biases[1]}
    for tokens in TOKENS:
        x = torch.randn(tokens, first.k, device="cuda").bfloat16()
        ids = torch.tensor(expert_ids(first, tokens), device="cuda")
        shares, out = torch.rand(ids.shape, device="cuda").softmax(1), torch.full_like(x, torch.nan)
        # One large call flushes L2 by itself, and two would make a burst so long that the clocks fall.
        used = copies[: copies_needed(second, len(ids.unique())) if tokens < 4096 else 1]
        calls = [functools.partial(nf.moe, x, *pair, ids, shares, **options, out=out) for pair in used]
        expected = expected_layer(x, weights, biases, ids, shares)
        if not ((calls[0]() - expected).abs() <= 2**-6 * expected.abs().amax(1, keepdim=True)).all():
            raise AssertionError("moe gave a wrong result")
        whole, products = microseconds(calls), []
        rows = x.repeat(first.top_k, 1)
        offsets = offsets_of(ids.flatten().bincount(minlength=first.experts))
        for i, layer in enumerate((first, second)):
            multiply = functools.partial(
                nf.grouped_gemm, offsets=offsets, bias=biases[i], out=rows.new_empty(len(rows), layer.n)
            )
            products.append(microseconds([functools.partial(multiply, rows, pair[i]) for pair in used]))
        print_row(first.experts, tokens, whole, *products, whole / sum(products), whole - sum(products))
        yield {"experts": first.experts, "tokens": tokens, "moe": whole, "products": products}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/moe.json"))
    options = parser.parse_args()
    torch.manual_seed(0)
    print_row("E", "T", "moe", "first GEMM", "second GEMM", "ratio", "difference")
    layers = MODELS["gpt-oss"]
    cases = [case for pair in zip(layers[::2], layers[1::2], strict=True) for case in measure_model(*pair)]
    write_json(options.json, {"gpu": torch.cuda.get_device_name(), "cases": cases})


if __name__ == "__main__":
    main()
