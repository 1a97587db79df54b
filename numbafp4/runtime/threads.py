"""Running compiled loops, and copies, on a pool of threads.

Not Numba's `parallel=True`: its OpenMP layer kills a forked child, and its fallback aborts under
concurrent callers.
"""

import contextlib
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Task = TypeVar("Task")

_NO_TASK = object()


@functools.cache
def thread_count() -> int:
    setting = os.environ.get("NUMBAFP4_NUM_THREADS")
    if not setting:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"NUMBAFP4_NUM_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count() - 1, thread_name_prefix="numbafp4")


def for_each(work: Callable[[Task], None], tasks: Iterable[Task], most_threads: int = sys.maxsize) -> None:
    """Run every task, with the caller's own thread taking part. No task outlives the call."""
    pending, errors = deque(tasks), []
    # Each is held while its thread works. One that starts late finds nothing pending.
    working = [threading.Lock() for _ in range(min(thread_count(), len(pending), most_threads))]

    def drain(lock: threading.Lock) -> None:
        with lock:
            try:
                while (task := _take(pending)) is not _NO_TASK:
                    work(task)
            except BaseException as error:
                pending.clear()
                errors.append(error)

    try:
        with contextlib.suppress(RuntimeError):  # Python starts nothing once the main thread has returned.
            for lock in working[1:]:
                _pool().submit(drain, lock)
        if working:
            drain(working[0])
    finally:
        pending.clear()
        for lock in working:
            with lock:
                pass
    if errors:
        raise errors[0]


def _take(pending: deque) -> Any:
    try:
        return pending.popleft()
    except IndexError:
        return _NO_TASK


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
