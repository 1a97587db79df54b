"""The tensors that go into a quantised model, and the stacks of experts among them."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from numbafp4.checkpoints.container import FLOATS, Tensor

# Experts that have a matrix each, as in `mlp.experts.7.up_proj.weight`.
EXPERT = re.compile(r"(.*\bexperts)\.\d+\.(\w+)\.weight")
# The end of the name of a stack of gate and up projections, and of its down projections.
_STACKS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)


class Source(NamedTuple):
    """A stored tensor, or a rearrangement of some, which is read only when it is written."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    stored: tuple[Tensor, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Source":
        return cls(tensor.name, tensor.dtype, tensor.shape, tensor.array, (tensor,))

    @property
    def is_matrix(self) -> bool:
        return self.name.endswith(".weight") and len(self.shape) == 2 and self.dtype in FLOATS


class Stack(NamedTuple):
    """One tensor with a projection of every expert in a layer."""

    source: Source
    module: str
    projections: tuple[str, ...]
    is_transposed: bool
    has_bias: bool

    def whole(self) -> Source:
        """Return it as [experts, outputs, inputs]."""
        order = (0, 2, 1) if self.is_transposed else (0, 1, 2)
        shape = tuple(self.source.shape[axis] for axis in order)
        return self.source._replace(shape=shape, read=lambda: self.source.read().transpose(order))

    def split(self) -> list[Source]:
        """Return it as the weights of Linear layers. The gate's outputs come first."""
        whole = self.whole()
        experts, rows, columns = whole.shape[0], whole.shape[1] // len(self.projections), whole.shape[2]

        def part(expert: int, index: int) -> Source:
            return whole._replace(
                name=f"{self.module}.{expert}.{self.projections[index]}.weight",
                shape=(rows, columns),
                read=lambda: whole.read()[expert, index * rows : (index + 1) * rows],
            )

        return [part(*position) for position in np.ndindex(experts, len(self.projections))]


def stacks_in(sources: Mapping[str, Source]) -> dict[str, Stack]:
    """Models store them either way round, and only one way fits the shapes of a pair."""
    stacks = {}
    for name, first in sources.items():
        for end, other_end in _STACKS:
            down = sources.get(name.removesuffix(end) + other_end) if name.endswith(end) else None
            if not down or len(down.shape) != 3 or not {first.dtype, down.dtype} <= set(FLOATS):
                continue
            experts, rows, columns = down.shape
            is_transposed = first.shape == (experts, columns, 2 * rows)
            if is_transposed or first.shape == (experts, 2 * columns, rows):
                module = re.sub(r"(gate_up_proj|input_linear\.weight)$", "", name).rstrip(".")
                module = module if module.endswith("experts") else f"{module}.experts"
                has_bias = f"{name}_bias" in sources
                stacks[name] = Stack(first, module, ("gate_proj", "up_proj"), is_transposed, has_bias)
                stacks[down.name] = Stack(down, module, ("down_proj",), is_transposed, has_bias)
    return stacks
