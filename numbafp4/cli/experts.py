"""The weights that the demo multiplies by: random ones, or a model's own."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

# One of GPT-OSS-20B's two expert projections.
_GPT_OSS = (32, 5760, 2880)
_FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")


class Experts(NamedTuple):
    """The matrices come one at a time, so that they are never all in memory unquantised."""

    origin: str
    matrices: Iterator[np.ndarray]


def random_experts() -> Experts:
    count, n, k = _GPT_OSS
    # Drawing all 530 million would take longer than everything else, so experts are windows on one pool.
    pool = np.random.default_rng(0).standard_normal(n * k + count, np.float32) * np.float32(0.02)
    return Experts("random, shaped like GPT-OSS's", (pool[e : e + n * k].reshape(n, k) for e in range(count)))


def experts_in(path: Path) -> Experts:
    """The float matrices of whichever shape holds the most values, preferring a shape that several have."""
    try:
        file: Any = safe_open(path, "np")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from None
    members: dict[tuple[int, ...], list[tuple[str, tuple[int, ...]]]] = defaultdict(list)
    for name in file.keys():  # noqa: SIM118 (it is not a mapping)
        shape = tuple(file.get_slice(name).get_shape())
        if len(shape) in (2, 3) and math.prod(shape) and file.get_slice(name).get_dtype() in _FLOAT_DTYPES:
            members[shape[-2:]] += [(name, index) for index in np.ndindex(shape[:-2])]
    if not members:
        raise ValueError(f"{path} holds no matrices of {', '.join(_FLOAT_DTYPES)}")
    chosen = members[
        max(members, key=lambda shape: (len(members[shape]) > 1, len(members[shape]) * math.prod(shape)))
    ]
    matrices = (file.get_slice(name)[index[0]] if index else file.get_tensor(name) for name, index in chosen)
    return Experts(f"from {path.name}, starting with {chosen[0][0]}", matrices)
