"""The grouped GEMM on a GPU beside its peers, through the public API. Times are in microseconds."""

import argparse
from pathlib import Path

import torch

from benchmarks.contest import Contest, summary
from benchmarks.gemm_peers import GROUPED, IN_FP8
from benchmarks.report import versions, write_json
from benchmarks.routing import MODELS, ROUTINGS, TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="gpt-oss")
    parser.add_argument("--routing", choices=ROUTINGS, nargs="+", default=ROUTINGS)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--e4m3", action="store_true", help="multiply FP8 activations")
    parser.add_argument(
        "--skip",
        choices=list(GROUPED)[1:],
        nargs="+",
        default=[],
        help="such as _grouped_mm, whose decoded weights may not fit",
    )
    parser.add_argument("--json", type=Path, default=Path("results/grouped_gemm.json"))
    options = parser.parse_args()

    torch.manual_seed(0)
    contest = Contest(IN_FP8 if options.e4m3 else GROUPED, options.skip)
    cases = [
        case
        for layer in MODELS[options.model]
        for case in contest.measure(layer, options.tokens, options.routing)
    ]
    summaries = {
        routing: summary(routing, [case for case in cases if case["routing"] == routing])
        for routing in options.routing
    }
    software = versions("numba-cuda", "torch", "triton", "humming-kernels")
    record = {"gpu": torch.cuda.get_device_name(), "versions": software, "skipped": contest.skipped}
    write_json(options.json, record | {"summary": summaries, "cases": cases})


if __name__ == "__main__":
    main()
