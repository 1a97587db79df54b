"""NumPy in and NumPy out on a GPU: the speed of the copies, and where the GPU overtakes the CPU."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import numbafp4 as nf
from benchmarks.modular import milliseconds, operands
from benchmarks.report import print_row, write_json
from numbafp4.runtime.threads import thread_count

_BYTES = 1 << 30
_MODULUS = 65521
_DEVICES = ("cpu", "cuda")


def measure_copies() -> dict[str, float]:
    """Whole products that are nearly all input, nearly all output, or half of each, in GB/s each way."""
    rng, rows, length = np.random.default_rng(0), _BYTES // 8192, 4096
    narrow, wide, square = (
        nf.prepare(nf.quantize(rng.random(shape), "mxfp4"), device="cuda")
        for shape in ((8, length), (length, 8), (length, length))
    )
    x, thin = (np.ones((rows, k), ml_dtypes.bfloat16) for k in (length, 8))
    calls = {
        "to the GPU": functools.partial(nf.linear, x, narrow),
        "back, into a new array": functools.partial(nf.linear, thin, wide),
        "back, with out=": functools.partial(nf.linear, thin, wide, out=x),
        "both, into a new array": functools.partial(nf.linear, x, square),
        "both, with out=": functools.partial(nf.linear, x, square, out=np.ones_like(x)),
    }
    speeds = {name: _BYTES / milliseconds(call) / 1e6 for name, call in calls.items()}
    for name, speed in speeds.items():
        print_row(name, speed, "GB/s", widths=(24,))
    return speeds


def measure_products() -> Iterator[dict[str, Any]]:
    """Time products whose weights are on the host too, in milliseconds."""
    rng = np.random.default_rng(0)
    print_row("N = K", "rows", "CPU", "GPU")
    for size, rows in itertools.product((512, 2048, 8192), (1, 4, 16, 64, 256, 1024)):
        q = nf.QuantizedArray(
            "mxfp4",
            rng.integers(0, 256, (size, size // 2), np.uint8),
            np.full((size, size // 32), 120, np.uint8),
        )
        x = rng.standard_normal((rows, size), np.float32)
        times = {
            device: milliseconds(functools.partial(nf.linear, x, q, device=device), 4) for device in _DEVICES
        }
        print_row(size, rows, *times.values())
        yield {"size": size, "rows": rows, "ms": times}


def measure_modular() -> Iterator[dict[str, Any]]:
    print_row("modmatmul", "CPU", "GPU")
    for size in (128, 256, 512, 1024):
        multiply = functools.partial(nf.modmatmul, *operands(size, _MODULUS), _MODULUS)
        times = {device: milliseconds(functools.partial(multiply, device=device), 4) for device in _DEVICES}
        print_row(size, *times.values())
        yield {"size": size, "ms": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/host_arrays.json"))
    options = parser.parse_args()
    print(f"{thread_count()} threads")
    record = {"threads": thread_count(), "copies": measure_copies(), "products": list(measure_products())}
    write_json(options.json, record | {"modular": list(measure_modular())})


if __name__ == "__main__":
    main()
