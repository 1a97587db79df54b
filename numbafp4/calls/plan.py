"""What an operation's checks decide, and the backends that carry it out."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbafp4.backend import AnyBackend, Backend
from numbafp4.blocking import Blocking
from numbafp4.cpu.backend import CpuBackend
from numbafp4.runtime.queue import Queue
from numbafp4.runtime.views import DeviceArray, View

CPU: Backend[np.ndarray, np.ndarray] = CpuBackend()


def _itself(result: Any) -> Any:
    return result


@dataclass(slots=True)
class Plan:
    """It serves every call with the same options and the same kinds of array, so it must hold no array.

    Args:
        results: The shape and dtype of each.
        work: `work(backend, *operands, *results)` fills them. It checks what depends on values on the host.
        wrap: Makes the function's return value from the results, as the caller's kind of array.
        takes_seed: Whether `work` takes a `seed` too, which it may only pass on.
        worth_a_gpu: Whether host operands go to a GPU, if there is one and no device was named.
        stays: Whether the results stay where the work ran, rather than go where the first operand is.
        ignores_values: Whether `work` checks none, so that a host operand's copy on the GPU can stand for it.
        bind_to_cpu: Makes a quicker `work` for repeated calls on the CPU, which takes no backend.
    """

    results: Sequence[tuple[tuple[int, ...], np.dtype]]
    work: Callable[..., None]
    wrap: Callable[..., Any] = _itself
    takes_seed: bool = False
    worth_a_gpu: bool = False
    stays: bool = False
    ignores_values: bool = False
    bind_to_cpu: Callable[[], Callable[..., None]] | None = None


def gpu_backend(queue: Queue) -> Backend[View, DeviceArray]:
    """Return the backend that works in `queue`. The kernels are not imported until now."""
    from numbafp4.kernels.backend import GpuBackend

    return GpuBackend(queue)


def backend_for(queue: Queue | None) -> AnyBackend:
    return CPU if queue is None else gpu_backend(queue)


def prepared_size(blocking: Blocking, device: int | None) -> int:
    if device is None:
        return CPU.prepared_size(blocking)
    from numbafp4.kernels.backend import GpuBackend

    return GpuBackend.prepared_size(blocking)


def signed_seed(seed: int | None, queue: Queue | None) -> int:
    """Return the seed's 64 bits, read as signed. None draws a fresh one."""
    if seed is None:
        if queue is not None and queue.is_capturing():
            raise ValueError(
                "seed=None cannot be captured in a CUDA graph, since every replay would round alike: "
                "pass a seed, or random_bits that you refill"
            )
        seed = secrets.randbits(64)
    return seed - (seed >> 63 << 64)
