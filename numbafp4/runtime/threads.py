"""Running compiled loops, and copies, on a pool of threads.

Not Numba's `parallel=True`: its OpenMP layer kills a forked child, and its fallback aborts under
concurrent callers.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")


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
    pending = list(tasks)[::-1]
    lock = threading.Lock()

    def drain() -> None:
        try:
            while True:
                with lock:
                    if not pending:
                        return
                    task = pending.pop()
                work(task)
        finally:
            with lock:
                pending.clear()

    helpers = [_pool().submit(drain) for _ in range(min(thread_count(), len(pending), most_threads) - 1)]
    try:
        drain()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
