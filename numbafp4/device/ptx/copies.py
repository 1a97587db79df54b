"""Asynchronous copies from global to shared memory, 16 bytes to a thread."""

import functools
from collections.abc import Callable

import numpy as np

from numbafp4.arithmetic.primitives import Int
from numbafp4.device.ptx.assembly import B32, B64, instruction
from numbafp4.device.ptx.machine import current_thread

CHUNK = 16


@instruction(
    f"{{ .reg .pred p; setp.lt.s32 p, $3, $4; @p cp.async.cg.shared.global [$0], [$1], {CHUNK}, $2; }}",
    takes=(B32, B64, B32, B32, B32),
)
def copy_if_less(target: Int, source: Int, size: Int, a: Int, b: Int) -> None:
    """If `a < b`, start copying `size` bytes, followed by zeros to fill the chunk.

    The model spoils the target at once and fills it as late as it may, so a missing wait or barrier shows.
    """
    if a < b:
        if target % CHUNK or source % CHUNK:
            raise ValueError(f"misaligned copy from {source:#x} to {target:#x}")
        thread, content = current_thread.get(), np.zeros(CHUNK, np.uint8)
        if size:
            content[:size] = thread.memory("global", int(source), int(size))
        place = thread.memory("shared", int(target), CHUNK, writes=True)
        place[:] = 0xFF
        thread.copies[-1].append((place, content))


@instruction(
    f"{{ .reg .pred idle; setp.eq.s32 idle, $2, 0; cp.async.cg.shared.global [$0], [$1], {CHUNK}, idle; }}",
    takes=(B32, B64, B32),
)
def copy_whole(target: Int, source: Int, exists: Int) -> None:
    """Start copying a whole chunk, or zeros unless it `exists`. Any other size takes more instructions."""
    copy_if_less(target, source, CHUNK * bool(exists), 0, 1)


@instruction("cp.async.commit_group;")
def commit_copies() -> None:
    current_thread.get().copies.append([])


@functools.cache
def wait_for_copies(pending: int) -> Callable[[], None]:
    """`wait()` until all but the last `pending` of this thread's committed groups have landed."""

    @instruction(f"cp.async.wait_group {pending};")
    def wait_group() -> None:
        groups = current_thread.get().copies
        while len(groups) > pending + 1:
            for place, content in groups.pop(0):
                place[:] = content

    return wait_group


@instruction("prefetch.global.L2 [$0];", takes=(B64,))
def prefetch(address: Int) -> None:
    """Bring the bytes around it into L2. That is safe even while an earlier kernel may still write them."""
    current_thread.get().memory("global", int(address), 1)
