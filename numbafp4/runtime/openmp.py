"""Borrowing another library's OpenMP threads.

They spin between that library's operations, so they start on ours in microseconds, while a pool of our own
would have to be woken and then compete with them for the cores.
"""

import ctypes
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

_PAUSE_SOFT = 1


class Team(NamedTuple):
    start: int  # the address of `GOMP_parallel`
    size: Callable[[], int]  # always the lender's own, since OpenMP ends the threads that a team leaves out


team: Team | None = None


def borrow(path: str, size: Callable[[], int]) -> None:
    """Use the OpenMP that a loaded library links to, if it has one."""
    global team
    # A forked worker may have inherited a team whose threads are gone, and would wait for them for ever.
    if sys.platform != "linux" or multiprocessing.parent_process() is not None:
        return
    library = ctypes.CDLL(path)
    if hasattr(library, "GOMP_parallel") and hasattr(library, "omp_pause_resource_all"):
        team = Team(ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0, size)
        # So a team is ended before a fork, and each side starts a new one when it needs it.
        os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _PAUSE_SOFT))
