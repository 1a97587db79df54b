"""`modmatmul`: on a GPU beside a bare `torch._int_mm`, or with `--cpu` beside python-flint."""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import numbafp4 as nf
import numbafp4_reference as reference
from benchmarks.report import print_row, versions, write_json

MODULI = {
    "13": 13,
    "257": 257,
    "65521": 65521,
    "2013265921": 2013265921,
    "2^61 - 1": 2**61 - 1,
    "2^64 - 2^32 + 1": 2**64 - 2**32 + 1,
}
METHODS = ["auto", "base256", "base128", "crt", "base13", "simt"]
_COPIES = 4


def operands(size: int, modulus: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, modulus, (2, size, size), np.min_scalar_type(modulus - 1))


def check(a: np.ndarray, b: np.ndarray, c: np.ndarray, modulus: int) -> None:
    rows, columns = (np.linspace(0, len(a) - 1, count, dtype=int) for count in (23, 29))
    if not np.array_equal(c[np.ix_(rows, columns)], reference.modmatmul(a[rows], b[:, columns], modulus)):
        raise AssertionError(f"a wrong result modulo {modulus}")


def milliseconds(call: Callable[[], object], times: int = 3) -> float:
    """Return the best, on the host's clock."""
    elapsed = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        elapsed.append(time.perf_counter() - start)
    return 1e3 * min(elapsed)


def measure_gpu(size: int, methods: list[str]) -> Iterator[dict[str, Any]]:
    import torch

    from benchmarks.gpu_timing import microseconds

    digits = torch.randint(-128, 128, (_COPIES, 2, size, size), dtype=torch.int8, device="cuda")
    unit = microseconds([functools.partial(torch._int_mm, a, b.T) for a, b in digits])
    print(f"{size}^3: torch._int_mm takes {unit:.1f} us")
    print_row("modulus", "method", "resident us", "_int_mms", "host ms", widths=(16,))
    for name, modulus in MODULI.items():
        a, b = pair = operands(size, modulus)
        # Wide operands are larger than L2 already, and more calls would make a burst too long.
        copies = [torch.from_numpy(pair).cuda() for _ in range(_COPIES if modulus < 1 << 16 else 1)]
        for method in methods:
            multiply = functools.partial(nf.modmatmul, modulus=modulus, method=method, dtype=pair.dtype)
            calls = [functools.partial(multiply, *both, out=torch.empty_like(both[0])) for both in copies]
            check(a, b, calls[0]().cpu().numpy(), modulus)
            resident, host = (
                microseconds(calls),
                milliseconds(functools.partial(multiply, a, b, device="cuda")),
            )
            print_row(name, method, resident, resident / unit, host, widths=(16,))
            yield {
                "size": size,
                "modulus": name,
                "method": method,
                "us": resident,
                "unit": unit,
                "host_ms": host,
            }


def measure_cpu(size: int, methods: list[str]) -> Iterator[dict[str, Any]]:
    try:
        import flint

        flint.ctx.threads = 2
    except ImportError as error:
        flint = None
        print(f"skipping python-flint: {error}")
    print_row("modulus", "flint ms", *methods, widths=(16,))
    for name, modulus in MODULI.items():
        (a, b), times = operands(size, modulus), {}
        if flint:  # converting the entries is not counted
            matrices = [flint.nmod_mat(part.tolist(), modulus) for part in (a, b)]
            times["flint"] = milliseconds(functools.partial(matrices[0].__mul__, matrices[1]))
        for method in methods:
            multiply = functools.partial(
                nf.modmatmul, modulus=modulus, method=method, dtype=a.dtype, device="cpu"
            )
            check(a[:64, :64], b[:64, :64], multiply(a[:64, :64], b[:64, :64]), modulus)
            out = np.empty_like(a)
            times[method] = milliseconds(
                functools.partial(multiply, a, b, out=out), 3 if method == "auto" else 1
            )
            check(a, b, out, modulus)
        print_row(name, *map(times.get, ["flint", *methods]), widths=(16,))
        yield {"size": size, "modulus": name, "ms": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS, help="at 1024^3")
    parser.add_argument("--json", type=Path, default=Path("results/modular.json"))
    options = parser.parse_args()
    if options.cpu:
        cases = list(measure_cpu(1024, options.methods))
    else:
        cases = [*measure_gpu(4096, ["auto"]), *measure_gpu(1024, options.methods)]
    write_json(options.json, {"versions": versions("torch", "python-flint"), "cases": cases})


if __name__ == "__main__":
    main()
