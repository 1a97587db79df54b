"""Making changes to a state dict reach prepared weights, as they reach an ordinary module's parameters.

`torch.distributed.checkpoint.load` and others write into the tensors of `state_dict()`. Those of prepared
weights are a copy on the host, called a *loan*. While any of it is in use, each product looks for changes.
"""

import weakref

import numpy as np
import torch
from torch import Tensor

import numbafp4 as nf
from numbafp4.ops.weights import read_back
from numbafp4.torch.layouts import Stored, as_weights

# By the address of the prepared buffer.
OPEN: dict[int, "_Loan"] = {}


class _Loan:
    def __init__(self, buffer: Tensor, layout: str) -> None:
        self.address, self.layout, self.borrowers = buffer.data_ptr(), layout, 0
        self.buffer = weakref.ref(buffer, lambda _: self.close())
        q = read_back(as_weights(Stored(buffer.detach()), layout))  # type: ignore[arg-type]
        self.arrays = [part.array.cpu().numpy() for part in q._operands("q")]
        # Each shares a lent tensor's count of changes, but not its memory, whose end can then be seen.
        self.counters: list[Tensor] = []
        self.changes = 0

    @torch.inference_mode(False)
    def lend(self, array: np.ndarray) -> Tensor:
        view = array.view()
        weakref.finalize(view, self.take_back).atexit = False
        tensor = torch.from_numpy(view)
        self.counters.append(tensor.detach())
        self.counters[-1].data = tensor.new_empty(0)
        self.borrowers += 1
        return tensor

    def take_back(self) -> None:
        self.borrowers -= 1
        if not self.borrowers and OPEN.get(self.address) is self:
            self.settle()
            self.close()

    def settle(self) -> None:
        changes, buffer = sum(counter._version for counter in self.counters), self.buffer()
        if changes != self.changes and buffer is not None:
            refill(buffer, Stored(*map(torch.from_numpy, self.arrays)), self.layout)
            self.changes = changes

    def close(self) -> None:
        if OPEN.get(self.address) is self:
            del OPEN[self.address]
        self.arrays = []


def lend(buffer: Tensor, layout: str) -> list[Tensor]:
    """Return the parts that the buffer holds."""
    loan = OPEN.get(buffer.data_ptr()) or OPEN.setdefault(buffer.data_ptr(), _Loan(buffer, layout))
    return [loan.lend(array) for array in loan.arrays]


def settle(buffer: Tensor) -> None:
    if loan := OPEN.get(buffer.data_ptr()):
        loan.settle()


def cancel(buffer: Tensor) -> None:
    if loan := OPEN.get(buffer.data_ptr()):
        loan.close()


def prepared(parts: Stored, layout: str, device: torch.device) -> Tensor:
    """Return a new buffer. The parts go to the device first, so that PyTorch allocates it."""
    moved = Stored(*[None if part is None else part.detach().to(device) for part in parts])
    return nf.prepare(as_weights(moved, layout))._buffer.array


def refill(buffer: Tensor, parts: Stored, layout: str) -> None:
    """Its address stays the same, for the CUDA graphs that hold it."""
    with torch.inference_mode(buffer.is_inference()):
        buffer.data.copy_(prepared(parts, layout, buffer.device))
