"""The grouped GEMM on a GPU beside its peers, through the public API. Times are in microseconds."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.gemm_cases import Case, copies_needed, random_weights
from benchmarks.gemm_peers import CONTENDERS, RIVALS
from benchmarks.gpu_timing import microseconds
from benchmarks.report import geometric_mean, print_row, versions, write_json
from benchmarks.routing import MODELS, ROUTINGS, TOKENS, Layer

_WIDTHS = (8, 4, 6, 6, 6)


def measure_layer(layer: Layer, routings: list[str], missing: dict[str, str]) -> Iterator[dict[str, Any]]:
    q = random_weights(layer)
    row_counts = [layer.top_k * tokens for tokens in TOKENS]
    bits = {name: 16 if name == "_grouped_mm" else 4.25 for name in CONTENDERS}
    binders = {}
    for name in (name for name in CONTENDERS if name not in missing):
        copies = copies_needed(layer, layer.top_k, bits[name])
        try:
            binders[name] = [CONTENDERS[name](q, row_counts) for _ in range(copies)]
        except ImportError as error:
            missing[name] = str(error)
            print(f"skipping {name}: {error}")
    for routing, tokens in itertools.product(routings, TOKENS):
        case, times = Case(layer, tokens, routing, q), {}
        for name, copies in binders.items():
            used = copies[: copies_needed(layer, case.busy_experts, bits[name])]
            calls = [bind(case.x, case.counts, case.out) for bind in used]
            case.check(name, calls[0])
            times[name] = microseconds(calls)
        rivals = [times[name] for name in RIVALS if name in times]
        speed_up = min(rivals) / times["numbafp4"] if rivals else None
        print_row(
            routing, *layer[:3], tokens, *map(times.get, CONTENDERS), speed_up, widths=_WIDTHS, width=14
        )
        yield {
            "routing": routing,
            **layer._asdict(),
            "tokens": tokens,
            "microseconds": times,
            "speed_up": speed_up,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="gpt-oss")
    parser.add_argument("--routing", choices=ROUTINGS, nargs="+", default=ROUTINGS)
    parser.add_argument(
        "--packed-only", action="store_true", help="skip _grouped_mm, whose decoded weights may not fit"
    )
    parser.add_argument("--json", type=Path, default=Path("results/grouped_gemm.json"))
    options = parser.parse_args()

    torch.manual_seed(0)
    print_row("routing", "E", "N", "K", "T", *CONTENDERS, "speed-up", widths=_WIDTHS, width=14)
    cases: list[dict[str, Any]] = []
    missing = {"_grouped_mm": "--packed-only"} if options.packed_only else {}
    for layer in MODELS[options.model]:
        cases += measure_layer(layer, options.routing, missing)
        torch.cuda.empty_cache()
    summary = {}
    for routing in options.routing:
        if ratios := [case["speed_up"] for case in cases if case["routing"] == routing and case["speed_up"]]:
            mean, low, high = geometric_mean(ratios), min(ratios), max(ratios)
            summary[routing] = {"geometric_mean": mean, "lowest": low, "highest": high}
            rivals = " and ".join(name for name in RIVALS if name not in missing)
            print(f"{routing}: {mean:.3f} times the best of {rivals} (from {low:.2f} to {high:.2f})")
    software = versions("numba-cuda", "torch", "triton", "humming-kernels")
    record = {"gpu": torch.cuda.get_device_name(), "versions": software, "skipped": missing}
    write_json(options.json, record | {"summary": summary, "cases": cases})


if __name__ == "__main__":
    main()
