"""The weights that the demo multiplies by: random ones, or a model's own."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numbafp4 as nf
from numbafp4.checkpoints.hub import local_path
from numbafp4.cli.checkpoints import holds_matrices

# One of GPT-OSS-20B's two expert projections.
_GPT_OSS = (32, 5760, 2880)


class Experts(NamedTuple):
    """The matrices come one at a time, so that they are never all in memory unquantised."""

    origin: str
    matrices: Iterator[Any]


def random_experts() -> Experts:
    count, n, k = _GPT_OSS
    # Drawing all 530 million would take longer than everything else, so experts are windows on one pool.
    pool = np.random.default_rng(0).standard_normal(n * k + count, np.float32) * np.float32(0.02)
    return Experts("random, shaped like GPT-OSS's", (pool[e : e + n * k].reshape(n, k) for e in range(count)))


def experts_in(model: str) -> Experts:
    """The matrices of whichever shape and format holds the most values, preferring one that several have."""
    path = local_path(model)
    checkpoint = nf.open_checkpoint(path)
    members: dict[tuple, list[tuple[str, tuple[int, ...]]]] = defaultdict(list)
    for row in filter(holds_matrices, checkpoint._rows()):
        format, shape, _ = row.summary  # type: ignore[misc]
        if len(shape) <= 3:
            members[shape[-2:], format] += [(row.name, index) for index in np.ndindex(shape[:-2])]
    if not members:
        raise ValueError(f"{model} holds no matrices of floats, and no quantised ones that can be read")
    chosen = members[
        max(members, key=lambda key: (len(members[key]) > 1, len(members[key]) * math.prod(key[0])))
    ]
    load = functools.lru_cache(maxsize=1)(checkpoint.__getitem__)
    matrices = (_for_products(load(name), index) for name, index in chosen)
    origin = model if path != Path(model) else path.resolve().name if path.is_dir() else path.name
    return Experts(f"from {origin}, starting with {chosen[0][0]}", matrices)


def _for_products(value: Any, index: tuple[int, ...]) -> Any:
    """Quantised weights stay as they are, unless they are rotated or not blocked along K."""
    if isinstance(value, nf.QuantizedArray) and (value.hadamard or value.axis != value.ndim - 1):
        value = nf.dequantize(value)
    return value[index[0]] if index else value
