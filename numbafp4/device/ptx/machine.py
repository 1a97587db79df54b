"""The machine that instruction models act on: threads that take turns, their barriers, and memory.

It runs kernel code as Python, with no GPU, and raises `ModelFault` for what would hang or corrupt a real one.
Faults in a pipeline do not depend on luck in timing. Each chunk of shared memory remembers which phase of
which barrier announces it and which releases it, and each thread which phases it has seen and arrived in.
"""

import contextvars
import ctypes
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_CHUNK = 16

current_thread: contextvars.ContextVar["Thread"] = contextvars.ContextVar("current_thread")


class ModelFault(RuntimeError):
    """A kernel did something that has no defined result on a GPU."""


@dataclass
class Barrier:
    """An mbarrier. A phase completes when all its arrivals have come, and all the bytes that they expect."""

    arrivals: int
    arrived: int = 0
    bytes_due: int = 0
    completed: int = 0

    def update(self, arrivals: int, bytes_due: int) -> None:
        self.arrived, self.bytes_due = self.arrived + arrivals, self.bytes_due + bytes_due
        if self.arrived > self.arrivals:
            raise ModelFault("too many arrivals at an mbarrier")
        if self.arrived == self.arrivals and not self.bytes_due:
            self.arrived, self.completed = 0, self.completed + 1


class Phase(NamedTuple):
    barrier: int
    number: int


class Block:
    """A thread block. `bounds` are the ranges of global addresses that it may touch."""

    def __init__(self, index: int, blocks: int, threads: int, shared_bytes: int, bounds: list) -> None:
        self.index, self.blocks, self.bounds, self.cluster = index, blocks, bounds, [self]
        self.threads = [Thread(self, number) for number in range(threads)]
        self.shared = np.full(shared_bytes, 0xFF, np.uint8)
        self.barriers: dict[int, Barrier] = {}
        # For each chunk that a pipeline filled: the phases that announce and release it.
        self.fills: dict[int, tuple[Phase, Phase | None]] = {}
        self.meetings: dict[Any, dict[Any, Any]] = defaultdict(dict)
        self.spare_registers = 0

    def barrier(self, address: int) -> Barrier:
        if all(thread.has_ended for thread in self.threads):
            raise ModelFault(f"block {self.index} has ended, but its partner still uses its barriers")
        if address not in self.barriers:
            raise ModelFault(f"there is no initialised mbarrier at {address:#x}")
        return self.barriers[address]

    def view(self, address: int, size: int) -> np.ndarray:
        if not 0 <= address <= len(self.shared) - size:
            raise ModelFault("an access outside shared memory")
        return self.shared[address : address + size]

    def mark_filled(self, address: int, size: int, barrier: int, released_in: Phase | None) -> None:
        if any(address <= live < address + size for live in self.barriers):
            raise ModelFault(f"a write to {address:#x} covers a live mbarrier")
        phases = Phase(barrier, self.barrier(barrier).completed), released_in
        self.fills.update(dict.fromkeys(range(address // _CHUNK, (address + size - 1) // _CHUNK + 1), phases))


class Thread:
    def __init__(self, block: Block, index: int) -> None:
        self.block, self.index, self.lane, self.has_ended = block, index, index % 32, False
        self.copies: list[list[Any]] = [[]]  # groups of `cp.async` that have not landed; the last is open
        self.multiplies: list[Callable[[], None]] = []  # of wgmma, that have not finished
        self.sums: Any = None  # that those go on from
        self.bulk_stores: list[Callable[[], None]] = []  # that have not read their source
        self.cluster_syncs = 0
        self.stores: list[tuple[int, int]] = []  # to shared memory, that no barrier has announced
        self.written: set[int] = set()  # addresses there that it has stored to, and may read back
        self.seen: Counter[int] = Counter()  # for each mbarrier, the phases that it has seen complete
        self.arrived_in: dict[int, int] = {}
        self.acquired: Phase | None = None  # what will release the stage that it last waited for
        self.waiting: tuple[Callable[[], bool], str] = (lambda: True, "")
        self.give_way: Callable[[], None]
        self._visits: Counter[Any] = Counter()

    def wait_until(self, condition: Callable[[], bool], reason: str) -> None:
        if not condition():
            self.waiting = condition, reason
            self.give_way()

    def gather(self, place: Any, count: int, value: Any = None) -> dict[Any, Any]:
        """Wait until `count` threads have come to `place` as often as this one. Return their values."""
        self._visits[place] += 1
        meetings, key = self.block.meetings, (place, self._visits[place])
        meeting = meetings[key]
        meeting[self.index] = value
        if len(meeting) == count:
            del meetings[key]
        self.wait_until(lambda: len(meeting) >= count, f"others at {place[0]} {place[1]}")
        return meeting

    def exchange(self, value: Any) -> list[Any]:
        """Wait for the warp, and return every lane's value."""
        return self.combine(value, list)

    def combine(self, value: Any, function: Callable[[list[Any]], Any]) -> Any:
        """Return `function(exchange(value))`, which is worked out once for the warp."""
        meeting = self.gather(("warp", self.index // 32), 32, value)
        if "result" not in meeting:
            meeting["result"] = function([meeting[key] for key in sorted(meeting)])
        return meeting["result"]

    def memory(self, space: str, address: int, size: int, writes: bool = False) -> np.ndarray:
        """Return a view of `size` bytes of `"global"` or `"shared"` memory."""
        if space == "global":
            if not any(low <= address <= high - size for low, high in self.block.bounds):
                raise ModelFault("an access outside every array")
            return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
        if writes:
            self.stores.append((address, size))
            self.written.add(address)
        elif address not in self.written and (fault := self.fault_in_reading(address)):
            raise ModelFault(f"thread {self.index} reads {address:#x}, in a stage that {fault}")
        return self.block.view(address, size)

    def fault_in_reading(self, address: int) -> str | None:
        announced, released = self.block.fills.get(address // _CHUNK, (None, None))
        if announced and self.seen[announced.barrier] <= announced.number:
            return "is not ready"
        if released and self.arrived_in.get(released.barrier, -1) >= released.number:
            return "it has already released"
        return None


def run_cluster(blocks: list[Block], function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Run the blocks together until every thread has ended, and return what each thread returned."""
    from greenlet import getcurrent, greenlet

    def body(thread: Thread) -> None:
        current_thread.set(thread)
        results[thread] = function(*arguments)
        thread.has_ended = True

    running = {thread: greenlet(body) for block in blocks for thread in block.threads}
    results = dict.fromkeys(running)
    for thread, coroutine in running.items():
        thread.block.cluster, thread.give_way = blocks, getcurrent().switch
        coroutine.gr_context = contextvars.copy_context()
    while running:
        ready = [thread for thread in running if thread.waiting[0]()]
        if not ready:
            reasons = Counter(thread.waiting[1] for thread in running)
            raise ModelFault("deadlock: " + "; ".join(f"{n} wait for {why}" for why, n in reasons.items()))
        for thread in ready:
            if thread.waiting[0]():  # an mbarrier's phase may have moved on again
                running[thread].switch(thread)
            if thread.has_ended:
                del running[thread]
    return list(results.values())
