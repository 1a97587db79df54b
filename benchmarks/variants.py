"""The grouped GEMM with other weight formats, and on the `mma.sync` family, beside MXFP4's own kernel."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.gemm_cases import Case, copies_needed, random_weights
from benchmarks.gemm_peers import numbafp4
from benchmarks.gpu_timing import microseconds
from benchmarks.report import geometric_mean, print_row, write_json
from benchmarks.routing import MODELS, TOKENS, Layer
from numbafp4.kernels.gemm import dispatch

# Each column's format, and the family that it is held to.
_COLUMNS = {
    "mxfp4": ("mxfp4", None),
    "nvfp4": ("nvfp4", None),
    "fp8": ("fp8", None),
    "mma.sync": ("mxfp4", dispatch.Sm80Tile),
}
_WIDTHS = (4, 6, 6, 6)


def measure_layer(layer: Layer) -> Iterator[dict[str, Any]]:
    weights = {format: random_weights(layer, format) for format, _ in _COLUMNS.values()}
    copies = range(copies_needed(layer, layer.top_k))
    binders = {format: [numbafp4(q, []) for _ in copies] for format, q in weights.items()}
    for tokens in TOKENS:
        cases, times = {format: Case(layer, tokens, "uniform", q) for format, q in weights.items()}, {}
        for name, (format, family) in _COLUMNS.items():
            case = cases[format]
            used = binders[format][: copies_needed(layer, case.busy_experts)]
            calls = [bind(case.x, case.counts, case.out) for bind in used]
            with dispatch.forced(family) if family else contextlib.nullcontext():
                case.check(name, calls[0])
                times[name] = microseconds(calls)
        moved = weights["fp8"].nbytes * case.busy_experts / layer.experts + case.x.nbytes + case.out.nbytes
        rates = {
            "fp8 TB/s": moved / times["fp8"] / 1e6,
            "mma.sync TFLOP/s": 2 * case.out.numel() * layer.k / times["mma.sync"] / 1e6,
        }
        print_row(*layer[:3], tokens, *times.values(), *rates.values(), widths=_WIDTHS)
        yield {**layer._asdict(), "tokens": tokens, "microseconds": times, **rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/variants.json"))
    options = parser.parse_args()

    torch.manual_seed(0)
    print_row("E", "N", "K", "T", *_COLUMNS, "fp8 TB/s", "mma TFLOP/s", widths=_WIDTHS)
    cases = [case for layer in MODELS["gpt-oss"] for case in measure_layer(layer)]

    def ratios(name: str, most_tokens: int) -> list[float]:
        times = [case["microseconds"] for case in cases if case["tokens"] <= most_tokens]
        return [time[name] / time["mxfp4"] for time in times]

    summary = {
        "nvfp4 time / mxfp4, geometric mean": geometric_mean(ratios("nvfp4", max(TOKENS))),
        "mma.sync time / mxfp4, worst for T <= 64": max(ratios("mma.sync", 64)),
    }
    for name, figure in summary.items():
        print(f"{name}: {figure:.3f}")
    write_json(options.json, {"gpu": torch.cuda.get_device_name(), "summary": summary, "cases": cases})


if __name__ == "__main__":
    main()
