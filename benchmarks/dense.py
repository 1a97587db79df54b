"""`linear` with N = K = 8192: MXFP4 beside Humming, and FP8 x FP8 beside PyTorch, in microseconds."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import numbafp4 as nf
from benchmarks.gemm_cases import Call, Case, check, copies_needed, decoded, random_weights
from benchmarks.gemm_peers import humming
from benchmarks.gpu_timing import microseconds
from benchmarks.report import print_row, versions, write_json
from benchmarks.routing import Layer

LAYER = Layer(experts=1, n=8192, k=8192, top_k=1)
ROWS = [1, 16, 256, 8192]


def measure_mxfp4() -> Iterator[dict[str, Any]]:
    q, copies = random_weights(LAYER), range(copies_needed(LAYER, 1))
    ours = [nf.prepare(q[0]) for _ in copies]
    try:
        theirs = [humming(q[0], ROWS) for _ in copies]
    except ImportError as error:
        theirs = []
        print(f"skipping Humming: {error}")
    print_row("M", "numbafp4", "Humming")
    for rows in ROWS:
        case, times = Case(LAYER, rows, "uniform", q), {}
        contenders: dict[str, list[Call]] = {
            "numbafp4": [functools.partial(nf.linear, case.x, w, out=case.out) for w in ours],
            "Humming": [bind(case.x, case.counts, case.out) for bind in theirs],
        }
        for name, calls in contenders.items():
            if calls:
                case.check(name, calls[0])
                times[name] = microseconds(calls[:2] if rows == LAYER.n else calls)
        print_row(rows, *map(times.get, contenders))
        yield {"rows": rows, "microseconds": times}


def measure_fp8() -> dict[str, float]:
    """PyTorch's fast accumulation never moves sums into float32, so it does less work, less accurately."""
    values = torch.randn(2, LAYER.n, LAYER.k, device="cuda").bfloat16()
    out, times = torch.empty_like(values[0]), {}

    def measure(name: str, call: Call, expected: torch.Tensor | None) -> None:
        out.fill_(torch.nan)
        if expected is not None:
            check(name, call(), expected)
        times[name] = microseconds([call])
        print_row(name, times[name], 2 * out.numel() * LAYER.k / times[name] / 1e6, widths=(40,))

    print_row("FP8 x FP8, M = 8192", "us", "TFLOP/s", widths=(40,))
    for name, blocks in {"128-blocks": (128, (128, 128)), "per row": ("row", "row")}.items():
        x, q = (nf.quantize(part, "fp8", block=block) for part, block in zip(values, blocks, strict=True))
        expected = decoded(x) @ decoded(q).T
        ours = functools.partial(nf.linear, x, nf.prepare(q), dtype=out.dtype, out=out)
        measure(f"numbafp4, {name}", ours, expected)
    a, b = (part.data.view(torch.float8_e4m3fn) for part in (x, q))
    theirs = functools.partial(torch._scaled_mm, a, b.T, x.scales, q.scales.T, out_dtype=out.dtype)
    measure("_scaled_mm, per row", theirs, expected)
    measure("_scaled_mm, per row, fast accumulation", functools.partial(theirs, use_fast_accum=True), None)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/dense.json"))
    options = parser.parse_args()
    torch.manual_seed(0)
    record = {"gpu": torch.cuda.get_device_name(), "versions": versions("torch", "humming-kernels")}
    write_json(options.json, record | {"mxfp4": list(measure_mxfp4()), "fp8": measure_fp8()})


if __name__ == "__main__":
    main()
