"""Finding GPUs, and reading the `device=` and `stream=` arguments. Importing it loads nothing of CUDA."""

import functools
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from numbafp4 import compat
from numbafp4.runtime.plan_cache import overridden
from numbafp4.runtime.queue import Queue

# The process in which the driver was started, if any.
_started_in: list[int] = []
_substitute: ContextVar[Queue | None] = ContextVar("substitute_queue", default=None)


@functools.cache
def _survey() -> tuple[int, str]:
    """Return the number of usable GPUs, and the reason if there are none."""
    if compat.SIMULATED:
        return 1, ""
    if not compat.numba_cuda_version():
        return 0, "numba-cuda is not installed; install numbafp4 with its cu12 or cu13 extra"
    if _started_in not in ([], [os.getpid()]):
        return (
            0,
            "this process was forked after CUDA had started, which CUDA forbids; start workers with 'spawn'",
        )
    from numbafp4.runtime import driver

    try:
        count = driver.device_count()
    except (RuntimeError, OSError) as error:
        cause = str(error).splitlines()[0]
        hint = ". A forked worker cannot use CUDA if its parent has: use 'spawn'" * (
            "NOT_INITIALIZED" in cause
        )
        return (
            0,
            f"no NVIDIA GPU with a working driver was found; install or check the driver ({cause}){hint}",
        )
    _started_in[:] = [os.getpid()]
    from numbafp4.runtime import toolchain

    try:
        toolchain.find_toolchain()
    except RuntimeError as error:
        return 0, str(error)
    return count, "" if count else "the NVIDIA driver reports no GPU"


def gpu_count() -> int:
    return _survey()[0]


def why_no_gpu() -> str:
    return _survey()[1]


@functools.cache
def _queue_type(ordinal: int) -> Callable[[int, int], Queue]:
    count, reason = _survey()
    if not count:
        raise RuntimeError(f"device 'cuda' cannot be used: {reason}")
    if ordinal >= count:
        raise ValueError(f"device 'cuda:{ordinal}' does not exist: the last GPU is 'cuda:{count - 1}'")
    if compat.SIMULATED:
        from numbafp4.runtime.simulator import SimulatorQueue

        return lambda ordinal, stream: SimulatorQueue()
    from numbafp4.runtime.hardware import HardwareQueue

    return HardwareQueue


def open_queue(ordinal: int, stream: int = 0) -> Queue:
    return _substitute.get() or _queue_type(ordinal)(ordinal, stream)


def substituted(queue: Queue) -> AbstractContextManager[Any]:
    """Make `queue` the one that `open_queue` returns, for every GPU and stream, inside a `with` block."""
    return overridden(_substitute, queue)


def current_gpu() -> int:
    """Return the GPU that this thread last selected through any library, or the first."""
    if compat.SIMULATED or _substitute.get() or not gpu_count():
        return 0
    from numbafp4.runtime import driver

    return driver.current_device() or 0


def usable_gpu() -> int | None:
    """Return the GPU that large products of host arrays go to, if there is one."""
    if compat.SIMULATED or not gpu_count():
        return None
    return None if why_unusable(gpu := current_gpu()) else gpu


def why_unusable(ordinal: int) -> str:
    """Return the reason why a GPU that exists cannot run the kernels, or an empty string."""
    if compat.SIMULATED:
        return ""
    from numbafp4.runtime import hardware

    return hardware.why_unusable(hardware.open_gpu(ordinal)[0])


def parse_device(device: Any, nearby: int | None = None) -> int | None:
    """Return a GPU's ordinal, or None for the CPU. Plain "cuda" is the GPU `nearby`, or the current one."""
    allowed = "device must be 'cpu', 'cuda' or 'cuda:N'"
    if not isinstance(device, str) and type(device).__module__ != "torch":
        raise TypeError(f"{allowed}, not {device!r}")
    found = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(device))
    if not found:
        raise ValueError(f"{allowed}, not {device!r}")
    if found[0] == "cpu":
        return None
    if found[1]:
        return int(found[1])
    return current_gpu() if nearby is None else nearby


def parse_stream(stream: Any) -> int:
    """Return the driver's handle for a stream of PyTorch, CuPy, Numba or cuda.core."""
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    for attribute in ("cuda_stream", "ptr"):
        if isinstance(handle := getattr(stream, attribute, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if compat.SIMULATED and hasattr(stream, "synchronize"):
        return 0
    raise TypeError(f"stream must be a PyTorch, CuPy or Numba stream, or its integer handle, not {stream!r}")


def _forget_gpus() -> None:
    """A forked child cannot use its parent's driver; asking it again gives the child the reason."""
    _survey.cache_clear()
    _queue_type.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_gpus)
