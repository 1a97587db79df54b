"""`numbafp4 selftest`: every path of a device against the reference, as a report to paste into a bug."""

import os
import platform
import time
from collections.abc import Callable
from typing import Annotated

import typer

from numbafp4 import compat
from numbafp4.cli.info import cpu_name, gpu_at, gpu_name, versions
from numbafp4.cli.terminal import printable
from numbafp4.cli.trials import CHANNELS, DEPTH, ROWS, Trial, trials
from numbafp4.runtime import devices, first_use


def selftest(
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU, if any.")] = None,
    only: Annotated[str, typer.Option(help="Only the paths whose names contain this.")] = "",
) -> None:
    """Check every path of a device against the reference, and time it. The first run compiles for minutes."""
    gpu = devices.parse_device(device or ("cuda" if devices.gpu_count() else "cpu"))
    chosen = {name: set_up for name, set_up in trials(gpu) if only in name}
    if not chosen:
        raise ValueError(f"no path has {only!r} in its name")
    for line in _heading(gpu):
        print(printable(line))
    failures = 0
    for name, set_up in chosen.items():
        outcome = _outcome(set_up, gpu)
        failures += not outcome.startswith("ok")
        print(f"{name:<40}{printable(outcome)}", flush=True)
    print(f"\n{len(chosen) - failures} passed, {failures} failed")
    if failures:
        raise typer.Exit(1)


def _heading(gpu: int | None) -> list[str]:
    lines = [f"numbafp4 {versions()} on {platform.system()}"]
    lines.append(cpu_name() if gpu is None else gpu_name(gpu_at(gpu)))
    if gpu is not None and not compat.SIMULATED:
        from numbafp4.runtime import driver, toolchain

        tools = f"numba-cuda {compat.numba_cuda_version()}, CUDA {toolchain.find_toolchain().ptxas_version}"
        lines.append(f"{tools}, driver for CUDA {driver.version()}")
    if setting := os.environ.get(first_use.SWITCH):
        lines.append(f"{first_use.SWITCH}={setting}")
    return [
        *lines,
        f"Times are for one call, host included, with M = {ROWS}, N = {CHANNELS}, K = {DEPTH}.",
        "",
    ]


def _outcome(set_up: Callable[[], Trial], gpu: int | None) -> str:
    try:
        run, is_right = set_up()
        if not is_right(run()):
            return "WRONG"
        return f"ok {1e3 * min(_seconds(run, gpu) for _ in range(1 if compat.SIMULATED else 3)):8.3f} ms"
    except Exception as error:  # the report is for exactly these
        return f"FAILED: {type(error).__name__}: {error}"


def _seconds(run: Callable[[], object], gpu: int | None) -> float:
    start, result = time.perf_counter(), run()
    if gpu is not None:
        with devices.open_queue(gpu) as queue:
            queue.synchronize()
    seconds = time.perf_counter() - start
    del result  # only now, since freeing it takes time
    return seconds
