"""The `counts` and `offsets` that say which rows belong to which expert."""

from typing import Any

import numpy as np

from numbafp4.ops.checks import operand_of
from numbafp4.runtime.context import Operand


def check_groups(counts: Any, offsets: Any, experts: int) -> Operand:
    """Whichever of the two was given, checked as far as can be without reading it."""
    if (counts is None) == (offsets is None):
        raise TypeError("give exactly one of counts (rows per expert) and offsets (their prefix sum)")
    groups = operand_of(offsets, "offsets") if counts is None else operand_of(counts, "counts")
    length, view = experts + (counts is None), groups.view
    if view.shape != (length,):
        raise ValueError(f"{groups.name} has shape {view.shape}, but w's {experts} experts need ({length},)")
    if view.dtype.kind not in "iu":
        raise TypeError(f"{groups.name} has dtype {view.dtype}, but it must hold integers")
    return groups


def host_offsets(values: np.ndarray, name: str, rows: int) -> np.ndarray:
    """Checked int64 offsets, from counts or offsets on the host."""
    if len(negative := np.flatnonzero(values < 0)):
        raise ValueError(f"{name}[{negative[0]}] is {values[negative[0]]}, but none may be negative")
    if name == "counts":
        total = sum(values.tolist())  # Python's integers cannot wrap round to the right total
        if total != rows:
            raise ValueError(f"counts add up to {total}, but x has {rows} rows")
        return np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
    if len(falls := np.flatnonzero(values[1:] < values[:-1])):
        at = falls[0]
        raise ValueError(
            f"offsets must not decrease, but offsets[{at}] is {values[at]} and the next {values[at + 1]}"
        )
    if values[0] != 0 or int(values[-1]) != rows:
        raise ValueError(
            f"offsets run from {values[0]} to {values[-1]}, but they must run from 0 to x's {rows} rows"
        )
    return values.astype(np.int64)
