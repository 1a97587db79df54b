"""`transposed=True` beside the forward product of the same prepared weights, in microseconds."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import numbafp4 as nf
from benchmarks.gemm_cases import check, copies_needed, decoded, offsets_of, random_weights
from benchmarks.gpu_timing import microseconds
from benchmarks.report import print_ratios, print_row, write_json
from benchmarks.routing import MODELS, Layer, expert_counts

TOKENS = (1024, 4096, 16384)


def measure(layer: Layer) -> Iterator[dict[str, Any]]:
    q = random_weights(layer)
    copies = [nf.prepare(q) for _ in range(copies_needed(layer, layer.experts))]
    for tokens in TOKENS:
        offsets = offsets_of(torch.tensor(expert_counts(layer, tokens), device="cuda"))
        x, dy = (
            torch.randn(tokens * layer.top_k, size, device="cuda").bfloat16() for size in (layer.k, layer.n)
        )
        multiply, y, dx = functools.partial(nf.grouped_gemm, offsets=offsets), dy.clone(), x.clone()
        forward = [functools.partial(multiply, x, w, out=y) for w in copies]
        backward = [functools.partial(multiply, dy, w, transposed=True, out=dx) for w in copies]
        last = slice(int(offsets[-2]), None)
        check("numbafp4", backward[0]()[last], dy[last].float() @ decoded(q[-1]))
        times = {"forward": microseconds(forward), "transposed": microseconds(backward)}
        print_row(*layer[:3], tokens, *times.values(), ratio := times["transposed"] / times["forward"])
        yield {**layer._asdict(), "tokens": tokens, "microseconds": times, "ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/transposed.json"))
    options = parser.parse_args()
    torch.manual_seed(0)
    print_row("E", "N", "K", "T", "forward", "transposed", "ratio")
    cases = [case for layer in MODELS["gpt-oss"] for case in measure(layer)]
    print_ratios("time over the forward product's", [case["ratio"] for case in cases])
    write_json(options.json, {"gpu": torch.cuda.get_device_name(), "cases": cases})


if __name__ == "__main__":
    main()
