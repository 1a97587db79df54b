"""A GPU of any architecture, made of the instructions' Python models. Each thread is a greenlet."""

import contextlib
import contextvars
import ctypes
from collections import Counter, defaultdict
from types import SimpleNamespace
from unittest import mock

import numpy as np
from greenlet import getcurrent, greenlet

from numbafp4.device.ptx.machine import current_thread
from numbafp4.runtime.devices import substituted
from numbafp4.runtime.kernel import Pointer
from numbafp4.runtime.queue import GPU
from numbafp4.runtime.simulator import SimulatorQueue, simulated_argument


class Block:
    """Runs until every thread has ended. A thread gives way only where it waits for others."""

    def __init__(self, index, blocks, threads, shared_bytes, arrays):
        self.index, self.blocks, self.threads = index, blocks, threads
        self.shared = np.full(shared_bytes, 0xFF, np.uint8)
        self.bounds = [array.bounds() for array in arrays]
        self.meetings, self.combined, self.arrivals = defaultdict(dict), {}, 0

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
        self._block, self._visits, self.copies = block, Counter(), [[]]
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

    def combine(self, value, function):
        lanes, key = self.exchange(value), self.index - self.lane
        visit = self._visits["warp", key]
        if self._block.combined.get(key, (None,))[0] != visit:
            self._block.combined[key] = visit, function(lanes)
        return self._block.combined[key][1]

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
    """Portable kernels that stride over their work run as one thread, if they are allowed at all."""

    def __init__(self, architecture, allows_portable):
        self.gpu = GPU(0, "instruction models", architecture, multiprocessors=1)
        self.arrays, self.launched, self.allows_portable = [], [], allows_portable

    def temporary(self, shape, dtype):
        self.arrays.append(super().temporary(shape, dtype))
        return self.arrays[-1]

    @np.errstate(all="ignore")
    def launch(self, kernel, blocks, *arguments):
        if not blocks:
            return
        self.launched.append(kernel.name)
        if any(isinstance(parameter, Pointer) and parameter.items for parameter in kernel.parameters):
            assert self.allows_portable, f"{kernel.name} is portable"
            function, values = kernel.for_python(arguments, simulated_argument)
            one_thread = SimpleNamespace(grid=lambda _: 0, gridsize=lambda _: 1)
            with mock.patch.dict(function.__globals__, cuda=one_thread):
                function(*values)
            return
        function, values = kernel.for_python(arguments, modelled_argument)
        config = kernel.launch_config
        for index in range(blocks):
            Block(index, blocks, config.threads, config.shared_bytes, self.arrays).run(function, *values)


def modelled_argument(parameter, value):
    if isinstance(parameter, Pointer):
        return np.int64(getattr(value, "pointer", value or 0))
    return parameter.type(value) if parameter.kind == "f" else np.int64(value or 0)


@contextlib.contextmanager
def modelled(architecture, allows_portable=False):
    """Inside, `device="cuda"` with host arrays runs on the models."""
    queue = ModelQueue(architecture, allows_portable)
    with substituted(queue):
        yield queue
