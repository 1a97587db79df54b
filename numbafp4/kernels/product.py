"""The operands of a grouped product, as every GPU kernel family takes them."""

from typing import NamedTuple

import numpy as np

from numbafp4.runtime.views import DeviceArray


class Product(NamedTuple):
    """`out[rows of e] = x[rows of e] @ weights[e].T + bias[e]`. Only `x` may have strides."""

    x: DeviceArray  # [..., k], of any float or integer dtype
    weights: DeviceArray  # slabs
    groups: DeviceArray | None  # counts or offsets, of any integer dtype; None gives expert 0 every row
    bias: DeviceArray | None  # [experts, n] or [n]
    out: DeviceArray
    rows: int
    experts: int
    n: int
    k: int
    compute_dtype: np.dtype

    @property
    def has_counts(self) -> bool:
        return self.groups is not None and self.groups.shape[0] == self.experts

    @property
    def bias_pitch(self) -> int:
        return self.n if self.bias is not None and len(self.bias.shape) == 2 else 0
