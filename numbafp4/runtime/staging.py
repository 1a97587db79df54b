"""Copies between the host and a GPU, by way of pinned buffers that are used again.

The driver's own copies of pageable memory use one thread. Here several fill or drain the buffers while the
copy engine moves others, and an upload returns as soon as its source has been read.
"""

import ctypes
import functools
import queue
from collections.abc import Callable
from typing import Any, NamedTuple

from numbafp4.runtime import driver
from numbafp4.runtime.threads import for_each

# Below this, threads cost more than they save.
LEAST_BYTES = 8 << 20
_BUFFER_BYTES, _BUFFERS, _THREADS, _PAGE_BYTES = 4 << 20, 24, 12, 4096


class _Buffer(NamedTuple):
    address: int
    used: Any  # an event, after the last copy that touches it


@functools.cache
def _buffers(context: driver.Context) -> "queue.SimpleQueue[_Buffer]":
    """First in, first out, so that a buffer's copy has had the longest time to finish."""
    buffers: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()
    start = driver.allocate_pinned(_BUFFERS * _BUFFER_BYTES)
    for index in range(_BUFFERS):
        buffers.put(_Buffer(start + index * _BUFFER_BYTES, driver.new_event()))
    return buffers


def upload(context: driver.Context, target: int, source: int, size: int, stream: int) -> None:
    def send(buffer: _Buffer, offset: int, length: int) -> None:
        ctypes.memmove(buffer.address, source + offset, length)
        driver.copy(target + offset, buffer.address, length, stream)
        driver.record(buffer.used, stream)

    _in_pieces(context, send, size, stream)


def download(context: driver.Context, target: int, source: int, size: int, stream: int) -> None:
    def fetch(buffer: _Buffer, offset: int, length: int) -> None:
        driver.copy(buffer.address, source + offset, length, stream)
        driver.record(buffer.used, stream)
        driver.wait_for(buffer.used)
        ctypes.memmove(target + offset, buffer.address, length)

    _in_pieces(context, fetch, size, stream)


def _in_pieces(
    context: driver.Context, move: Callable[[_Buffer, int, int], None], size: int, stream: int
) -> None:
    # Equal pieces, and as many for each thread, so that none finishes long after the others.
    threads = min(-(-size // _BUFFER_BYTES), _THREADS)
    count = -(-size // (threads * _BUFFER_BYTES)) * threads
    buffers, step = _buffers(context), -(-size // (count * _PAGE_BYTES)) * _PAGE_BYTES

    def piece(offset: int) -> None:
        displaced, buffer = context.enter(), buffers.get()
        try:
            driver.wait_for(buffer.used)
            move(buffer, offset, min(step, size - offset))
        finally:
            buffers.put(buffer)
            if displaced:
                context.leave()

    for_each(piece, range(0, size, step), 1 if stream == driver.PER_THREAD_STREAM else threads)
