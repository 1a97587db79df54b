"""FP8 x FP8 on DeepSeek-V3's projections, beside `torch._scaled_mm`. Times are in microseconds."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import numbafp4 as nf
from benchmarks.gemm_cases import check, copies_needed, decoded
from benchmarks.gpu_timing import microseconds
from benchmarks.report import print_ratios, print_row, versions, write_json
from benchmarks.routing import Layer

SHAPES = [(4096, 7168), (7168, 2048), (24576, 1536), (32768, 512), (7168, 16384)]
ROWS = [64, 128, 512, 1024, 4096]
# Of the activations, and of the weights.
BLOCKS = {"128": (128, (128, 128)), "row": ("row", "row")}


def scaled_mm(x: nf.QuantizedArray, q: nf.QuantizedArray) -> functools.partial[torch.Tensor]:
    """PyTorch wants the activations' scales by columns, and that copy is not timed."""
    a, b = x.data.view(torch.float8_e4m3fn), q.data.clone().view(torch.float8_e4m3fn)
    return functools.partial(
        torch._scaled_mm, a, b.T, x.scales.T.contiguous().T, q.scales.T, out_dtype=torch.bfloat16
    )


def measure(n: int, k: int, x_block: Any, w_block: Any) -> Iterator[dict[str, Any]]:
    q = nf.quantize(torch.randn(n, k, device="cuda").bfloat16(), "fp8", block=w_block)
    copies = [nf.prepare(q) for _ in range(copies_needed(Layer(1, n, k, 1), 1, bits=8))]
    for rows in ROWS:
        x = nf.quantize(torch.randn(rows, k, device="cuda").bfloat16(), "fp8", block=x_block)
        out, expected = torch.full((rows, n), torch.nan, device="cuda").bfloat16(), decoded(x) @ decoded(q).T
        contenders = {
            "numbafp4": [functools.partial(nf.linear, x, w, dtype=out.dtype, out=out) for w in copies],
            "_scaled_mm": [scaled_mm(x, q) for _ in copies],
        }
        for name, calls in contenders.items():
            check(name, calls[0](), expected)
        times = {name: microseconds(calls) for name, calls in contenders.items()}
        speed_up = times["_scaled_mm"] / times["numbafp4"]
        print_row(n, k, rows, *times.values(), speed_up)
        yield {"n": n, "k": k, "rows": rows, "microseconds": times, "speed_up": speed_up}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block", choices=BLOCKS, default="128")
    parser.add_argument("--json", type=Path, default=Path("results/fp8.json"))
    options = parser.parse_args()
    torch.manual_seed(0)
    print_row("N", "K", "M", "numbafp4", "_scaled_mm", "speed-up")
    cases = [case for n, k in SHAPES for case in measure(n, k, *BLOCKS[options.block])]
    print_ratios("speed-up", [case["speed_up"] for case in cases])
    write_json(
        options.json, {"gpu": torch.cuda.get_device_name(), "versions": versions("torch"), "cases": cases}
    )


if __name__ == "__main__":
    main()
