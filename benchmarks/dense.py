"""`linear` with MXFP4 weights, beside Humming and beside cuBLAS on bfloat16 weights, in microseconds."""

import argparse
from pathlib import Path

import torch

from benchmarks.contest import Contest, summary
from benchmarks.gemm_peers import DENSE, IN_FP8
from benchmarks.report import versions, write_json
from benchmarks.routing import PROJECTIONS, Layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PROJECTIONS, nargs="+", default=list(PROJECTIONS))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 128, 512, 1024, 4096])
    parser.add_argument("--e4m3", action="store_true", help="multiply FP8 activations")
    parser.add_argument("--skip", choices=list(DENSE)[1:], nargs="+", default=[])
    parser.add_argument("--json", type=Path, default=Path("results/dense.json"))
    options = parser.parse_args()

    torch.manual_seed(0)
    contest = Contest(IN_FP8 if options.e4m3 else DENSE, options.skip)
    layers = [Layer(1, n, k, 1) for model in options.model for n, k in PROJECTIONS[model]]
    cases = [case for layer in layers for case in contest.measure(layer, options.rows)]
    summary("up to 128 rows", [case for case in cases if case["tokens"] <= 128])
    summary("more rows", [case for case in cases if case["tokens"] > 128])
    record = {"gpu": torch.cuda.get_device_name(), "versions": versions("torch", "humming-kernels")}
    write_json(options.json, record | {"skipped": contest.skipped, "cases": cases})


if __name__ == "__main__":
    main()
