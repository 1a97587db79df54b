"""What a GPU product costs besides its kernel: host time, the first call, and preparing weights."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import numbafp4 as nf
import numbafp4.torch as nft
from benchmarks.gemm_cases import random_weights
from benchmarks.report import print_row, write_json
from benchmarks.routing import Layer

_FIRST_CALL = """
import time, numpy as np, ml_dtypes
start = time.perf_counter()
import numbafp4 as nf
q = nf.QuantizedArray("mxfp4", np.zeros((8, 2880, 1440), np.uint8), np.zeros((8, 2880, 90), np.uint8))
nf.grouped_gemm(np.ones((8 * 512, 2880), ml_dtypes.bfloat16), q, counts=[512] * 8, device="cuda")
print(time.perf_counter() - start)
"""


def host_microseconds() -> dict[str, float]:
    """Calls are queued in bursts that the driver's queue can hold, so none waits for the GPU."""
    w = nf.prepare(random_weights(Layer(32, 5760, 2880, 4)))
    pool, offsets = torch.randn(4000, 2880, device="cuda").bfloat16(), torch.arange(33, device="cuda")
    out = torch.empty(len(pool), 5760, dtype=pool.dtype, device="cuda")
    nf.grouped_gemm(pool[:32], w, offsets=offsets, out=out[:32])
    batches = {
        "": [pool[:32]] * 3000,
        ", x at a new address": [pool[i : i + 32] for i in range(3000)],
        ", x of a new shape": [pool[: 1000 + i] for i in range(3000)],
    }
    figures = {}
    for name, inputs in batches.items():
        pairs, bursts = [(x, out[: len(x)]) for x in inputs], []
        for first in range(0, len(pairs), 200):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for x, y in pairs[first : first + 200]:
                nf.grouped_gemm(x, w, offsets=offsets, out=y)
            bursts.append((time.perf_counter() - start) / 200)
        figures[f"host time a call{name} (us)"] = 1e6 * statistics.median(bursts)
    return figures


def _host_time(call: Callable[[], object]) -> float:
    bursts = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        bursts.append((time.perf_counter() - start) / 100)
    return 1e6 * statistics.median(bursts[1:])


@torch.no_grad()
def beside_pytorch() -> dict[str, float]:
    """Repeated calls on small tensors, each over the host time of PyTorch's nearest equivalent."""
    x, plain = torch.randn(4, 512, device="cuda").bfloat16(), torch.nn.Linear(512, 512).cuda().bfloat16()
    layer, q = nft.Linear.from_linear(plain, "mxfp4"), nf.quantize(x, "mxfp4")
    experts = [nft.Weights(random_weights(Layer(8, n, 512, 2))) for n in (1024, 512)]
    routing = torch.randint(8, (4, 2), device="cuda"), torch.rand(4, 2, device="cuda")
    peers = {"nn.Linear": lambda: plain(x), "a cast": lambda: x.to(torch.float8_e4m3fn)}
    ours = {
        ("torch.Linear", "nn.Linear"): lambda: layer(x),
        ("torch.moe", "nn.Linear"): lambda: nft.moe(x, *experts, *routing, activation="swiglu"),
        ("quantize to mxfp4", "a cast"): lambda: nf.quantize(x, "mxfp4"),
        ("quantize to nvfp4", "a cast"): lambda: nf.quantize(x, "nvfp4"),
        ("dequantize", "a cast"): lambda: nf.dequantize(q, dtype=torch.bfloat16),
    }
    figures = {f"{name} (us)": _host_time(call) for name, call in peers.items()}
    for (name, peer), call in ours.items():
        figures[f"{name} / {peer}"] = _host_time(call) / _host_time(peers[peer])
    return figures


def first_calls() -> dict[str, float]:
    """Time new processes from before the import to the result. The widest tile compiles slowest."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _FIRST_CALL]
        environment = os.environ | {"NUMBAFP4_CACHE_DIR": cache}
        first, second = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    return {"first call (s)": first, "first call of a second process (s)": second}


def preparing() -> dict[str, float]:
    resident = random_weights(Layer(128, 5760, 2880, 4))
    figures = {}
    for place, q in {"GPU": resident, "host": resident.to("cpu")}.items():
        torch.cuda.empty_cache()
        free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
        w = nf.prepare(q, device="cuda")
        torch.cuda.synchronize()
        figures[f"prepare from the {place} (s)"] = time.perf_counter() - start
        # The library's pool keeps what it used for staging, so that is counted too.
        figures[f"GPU memory taken / packed size, from the {place}"] = (
            free - torch.cuda.mem_get_info()[0]
        ) / q.nbytes
        figures["prepared size / packed size"] = w.nbytes / q.nbytes
        del w
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/overheads.json"))
    options = parser.parse_args()
    figures = {**beside_pytorch(), **host_microseconds(), **preparing(), **first_calls()}
    for name, figure in figures.items():
        print_row(name, f"{figure:.3f}", widths=(48,))
    write_json(options.json, {"gpu": torch.cuda.get_device_name(), **figures})


if __name__ == "__main__":
    main()
