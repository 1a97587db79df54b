"""Building many kernels at once. Numba compiles under one lock, so each builder is a process.

Builders are started with `python -m`, since `multiprocessing` would run the caller's script again.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from numbafp4.runtime import toolchain
from numbafp4.runtime.kernel import Kernel
from numbafp4.runtime.threads import for_each, thread_count


def missing(kernels: Iterable[Kernel], architecture: str) -> list[Kernel]:
    """Return those that are not built yet, with the largest blocks first, since they take the longest."""
    absent = [kernel for kernel in set(kernels) if toolchain.built(kernel, architecture) is None]
    return sorted(absent, key=lambda kernel: (-kernel.launch_config.shared_bytes, kernel.name))


def build_all(kernels: list[Kernel], architecture: str, report: Callable[[], None]) -> dict[Kernel, bytes]:
    """Build the kernels, and call `report` after each. Return them too, in case the cache is read-only."""
    cubins = {}
    if min(thread_count(), len(kernels)) < 2:
        for kernel in kernels:
            cubins[kernel] = toolchain.build(kernel, architecture)
            report()
        return cubins
    command, own = [sys.executable, "-m", __name__], threading.local()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def build(kernel: Kernel) -> None:
        if not hasattr(own, "builder"):
            own.builder = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
            )
            running.enter_context(own.builder)
            running.callback(own.builder.kill)
        cubins[kernel] = _ask(own.builder, kernel, architecture)
        report()

    with contextlib.ExitStack() as running:
        for_each(build, kernels)
    return cubins


def _ask(builder: Any, kernel: Kernel, architecture: str) -> bytes:
    try:
        pickle.dump((kernel, architecture), builder.stdin)
        builder.stdin.flush()
        cubin, error = pickle.load(builder.stdout)
    except (EOFError, BrokenPipeError):
        raise RuntimeError(
            f"a compiling process ended with status {builder.wait()}: "
            "if memory ran out, lower NUMBAFP4_NUM_THREADS"
        ) from None
    if error:
        raise RuntimeError(error)
    return cubin


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that nothing printed can spoil an answer
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            kernel, architecture = pickle.load(sys.stdin.buffer)
            try:
                answer = toolchain.build(kernel, architecture), ""
            except Exception as error:  # the caller raises it
                answer = b"", f"{type(error).__name__}: {error}"
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
