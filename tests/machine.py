"""A GPU of any architecture, made of the instructions' Python models. Each thread is a greenlet."""

import contextlib
import contextvars
import ctypes
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
from greenlet import getcurrent, greenlet

from numbafp4.ptx.machine import current_thread
from numbafp4.runtime.kernel import Pointer
from numbafp4.runtime.queue import GPU
from numbafp4.runtime.simulator import SimulatorQueue


class Block:
    """Runs until every thread has ended. A thread gives way only where it waits for others."""

    def __init__(self, index, blocks, threads, shared_bytes, arrays):
        self.index, self.blocks, self.threads = index, blocks, threads
        self.shared = np.full(shared_bytes, 0xFF, np.uint8)
        self.bounds = [array.bounds() for array in arrays]
        self.meetings, self.arrivals = defaultdict(dict), 0

    def run(self, function, *arguments):
        results = [None] * self.threads

        def body(index):
            current_thread.set(Thread(self, index))
            results[index] = function(*arguments)
            self.arrivals += 1

        self.scheduler = getcurrent()
        waiting = [greenlet(lambda index=index: body(index)) for index in range(self.threads)]
        for thread in waiting:
            thread.gr_context = contextvars.copy_context()
        while waiting:
            before = self.arrivals
            for thread in waiting:
                thread.switch()
            waiting = [thread for thread in waiting if not thread.dead]
            assert self.arrivals > before, "threads wait for others that will never come"
        return results


class Thread:
    def __init__(self, block, index):
        self._block, self._visits = block, Counter()
        self.index, self.lane, self.block, self.blocks = index, index % 32, block.index, block.blocks

    def _gather(self, place, count, value=None):
        self._visits[place] += 1
        meeting = self._block.meetings[place, self._visits[place]]
        meeting[self.index] = value
        self._block.arrivals += 1
        while len(meeting) < count:
            self._block.scheduler.switch()
        self._block.arrivals += 1
        return meeting

    def exchange(self, value):
        first = self.index - self.lane
        meeting = self._gather(("warp", first), 32, value)
        return [meeting[first + lane] for lane in range(32)]

    def meet(self, barrier, count):
        self._gather(("barrier", barrier), count)

    def memory(self, space, address, size):
        if space == "shared":
            assert 0 <= address <= len(self._block.shared) - size, "an access outside shared memory"
            return self._block.shared[address : address + size]
        inside = any(low <= address <= high - size for low, high in self._block.bounds)
        assert inside, "an access outside every array"
        return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class ModelQueue(SimulatorQueue):
    """Runs kernels that address memory through instructions alone, and refuses the portable ones."""

    def __init__(self, architecture):
        self.gpu = GPU(0, "instruction models", architecture, multiprocessors=2)
        self.arrays, self.launched = [], []

    def temporary(self, shape, dtype):
        self.arrays.append(super().temporary(shape, dtype))
        return self.arrays[-1]

    def launch(self, kernel, blocks, *arguments):
        if not blocks:
            return
        assert not any(isinstance(p, Pointer) and p.items for p in kernel.parameters), (
            f"{kernel.name} is portable"
        )
        self.launched.append(kernel.name)
        values = [np.int64(getattr(argument, "pointer", argument or 0)) for argument in arguments]
        with np.errstate(all="ignore"):
            for index in range(blocks):
                Block(index, blocks, kernel.threads, kernel.shared_bytes, self.arrays).run(
                    kernel.function, *values
                )


@contextlib.contextmanager
def modelled(architecture):
    """Inside, `device="cuda"` with host arrays runs on the models."""
    queue = ModelQueue(architecture)
    with mock.patch("numbafp4.runtime.site.open_queue", lambda *_: queue):
        yield queue
