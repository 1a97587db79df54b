"""The CPU backend: casts against `x.copy()`, and products against NumPy on decoded float32 weights."""

import argparse
import functools
import platform
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import numbafp4 as nf
from benchmarks.report import print_row, versions, write_json
from benchmarks.routing import MODELS, expert_counts
from numbafp4.cpu.lanes import LANES
from numbafp4.runtime.threads import thread_count

Call = Callable[[], Any]
_STOCHASTIC, _FAST = {"rounding": "stochastic", "seed": 1}, {"rounding": "stochastic_fast", "seed": 1}


def milliseconds(ours: Call, theirs: Call, repeats: int, rest: float = 0) -> list[float]:
    """Medians, with the two taking turns so that they meet the same conditions."""
    times: list[list[float]] = [[], []]
    for _ in range(repeats + 1):
        for call, record in zip((ours, theirs), times, strict=True):
            time.sleep(rest)
            start = time.perf_counter()
            call()
            record.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(record[1:]) for record in times]


def extra_megabytes(call: Call) -> float:
    """Return the peak of what a call allocates, less its result.

    NumPy and Numba both report to tracemalloc.
    """
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak - result.nbytes) / 1e6


def casts(x: np.ndarray) -> Iterator[tuple[str, Call]]:
    for name in ("e4m3", "e2m1"):
        yield f"encode {name}", functools.partial(nf.encode, x, name)
        yield f"decode {name}", functools.partial(nf.decode, nf.encode(x, name), name)
    yield "encode e4m3 stochastic", functools.partial(nf.encode, x, "e4m3", **_STOCHASTIC)
    for name in ("mxfp8", "mxfp6_e2m3", "mxfp4", "mxfp4_e0m3", "nvfp4", "fp8"):
        yield f"quantize {name}", functools.partial(nf.quantize, x, name)
        yield f"dequantize {name}", functools.partial(nf.dequantize, nf.quantize(x, name))
    for name in ("mxfp4", "nvfp4"):
        for options in (_STOCHASTIC, _FAST):
            yield f"quantize {name} {options['rounding']}", functools.partial(nf.quantize, x, name, **options)
    yield "quantize mxfp4 axis=0", functools.partial(nf.quantize, x, "mxfp4", axis=0)
    yield "quantize nvfp4 hadamard", functools.partial(nf.quantize, x, "nvfp4", hadamard=True)
    for name in ("mxfp4", "nvfp4"):
        search = functools.partial(nf.quantize, x, name, recipe="search")
        yield f"quantize {name} search", search
        yield f"quantize {name} weighted search", functools.partial(search, importance=x[0] ** 2)


def peers(x: np.ndarray) -> Iterator[tuple[str, Call]]:
    yield "ml_dtypes: encode e4m3", functools.partial(x.astype, ml_dtypes.float8_e4m3fn)
    yield "ml_dtypes: decode e4m3", functools.partial(x.astype(ml_dtypes.float8_e4m3fn).astype, np.float32)
    try:
        import torch
        from torchao.prototype.mx_formats.mx_tensor import to_mx
    except ImportError as error:
        print(f"skipping PyTorch and torchao: {error}")
        return
    yield "PyTorch: encode e4m3", functools.partial(torch.from_numpy(x).to, torch.float8_e4m3fn)
    yield "torchao: quantize mxfp4", lambda: to_mx(torch.from_numpy(x), torch.float4_e2m1fn_x2, 32)[1]


def products() -> Iterator[tuple[str, Call, Call]]:
    layer, rng = MODELS["gpt-oss"][0], np.random.default_rng(0)
    data = rng.integers(0, 256, (layer.experts, layer.n, layer.k // 2), np.uint8)
    q = nf.QuantizedArray("mxfp4", data, rng.integers(118, 124, (*data.shape[:2], layer.k // 32), np.uint8))
    weights = nf.dequantize(q)

    def with_numpy(x: np.ndarray, counts: np.ndarray) -> np.ndarray:
        y, ends = np.empty((len(x), layer.n), np.float32), np.cumsum(counts)
        for w, start, end in zip(weights, ends - counts, ends, strict=True):
            np.matmul(x[start:end], w.T, out=y[start:end])
        return y

    for tokens in (1, 64, 1024):
        counts = expert_counts(layer, tokens)
        x = rng.standard_normal((counts.sum(), layer.k)).astype(ml_dtypes.bfloat16).astype(np.float32)
        ours, theirs = (
            functools.partial(nf.grouped_gemm, x, q, counts=counts),
            functools.partial(with_numpy, x, counts),
        )
        np.testing.assert_allclose(ours(), theirs(), atol=1e-4)
        yield f"grouped_gemm T={tokens}", ours, theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["casts", "peers", "products"])
    parser.add_argument(
        "--rows", type=int, default=4096, help="of the matrix that is cast, which has 4096 columns"
    )
    parser.add_argument("--json", type=Path, default=Path("results/cpu.json"))
    options = parser.parse_args()

    x = np.random.default_rng(0).standard_normal((options.rows, 4096), np.float32)
    # BLAS's threads spin for a while after a product, and would take the cores from whatever came next.
    parts = {
        "casts": ((*case, x.copy, 15, 0) for case in casts(x)),
        "peers": ((*case, x.copy, 3, 0) for case in peers(x)),
        "products": ((*case, 5, 0.3) for case in products()),
    }
    print_row("", "ms", "baseline ms", "ratio", "extra MB", widths=(32,))
    results = []
    for part in [options.only] if options.only else parts:
        for name, call, baseline, repeats, rest in parts[part]:
            ours, theirs = milliseconds(call, baseline, repeats, rest)
            extra = None if part == "peers" else extra_megabytes(call)
            print_row(name, ours, theirs, ours / theirs, extra, widths=(32,))
            results.append({"case": name, "ms": ours, "baseline_ms": theirs, "extra_megabytes": extra})
    machine = {"machine": platform.machine(), "threads": thread_count(), "lanes": LANES}
    write_json(options.json, machine | {"versions": versions("numba", "numpy"), "cases": results})


if __name__ == "__main__":
    main()
