"""Sorting tokens by expert in PyTorch, for the work that `moe` does not fuse."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """A *slot* is one of a token's choices. Each has a row, even if its id is out of range and is skipped."""

    is_used: Tensor  # [..., top_k]
    order: Tensor  # each row's slot
    ids: Tensor  # each row's expert
    offsets: Tensor

    @classmethod
    def of(cls, expert_ids: Tensor, experts: int) -> "Routing":
        wide = expert_ids.long()
        ids, order = wide.flatten().clamp(0, experts - 1).sort(stable=True)
        offsets = torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device))
        return cls((wide >= 0) & (wide < experts), order, ids, offsets)

    def rows_of_tokens(self, x: Tensor) -> Tensor:
        """No two rows have the same index here, so the gradient needs no atomic sums."""
        top_k = max(self.is_used.shape[-1], 1)
        return x.reshape(-1, 1, x.shape[-1]).expand(-1, top_k, -1)[self.order // top_k, self.order % top_k]

    def rows_of_slots(self, values: Tensor) -> Tensor:
        """Those of skipped slots are zero."""
        return torch.where(self.is_used, values, 0).flatten()[self.order]

    def slots_of(self, rows: Tensor) -> Tensor:
        """Return `[..., top_k, N]`, with zeros for skipped slots."""
        slots = rows[self.order.argsort()].reshape(*self.is_used.shape, rows.shape[-1])
        return torch.where(self.is_used[..., None], slots, 0)

    def weighted_sum(self, rows: Tensor, expert_weights: Tensor) -> Tensor:
        """Return each token's output, from its slots' rows."""
        shares = self.rows_of_slots(expert_weights).float()[:, None]
        return sum_in_order(self.slots_of(rows * shares)).to(rows.dtype)


def sum_in_order(slots: Tensor) -> Tensor:
    """Add each token's slots in float32. `sum` may choose its order by the batch's size."""
    total = slots.new_zeros((*slots.shape[:-2], slots.shape[-1]), dtype=torch.float32)
    for slot in slots.unbind(-2):
        total = total + slot
    return total
