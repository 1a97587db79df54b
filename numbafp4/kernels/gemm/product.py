"""The operands of a grouped product, as every GPU kernel family takes them."""

from typing import NamedTuple

from numbafp4.device.ptx.mma import BF16, Multiply
from numbafp4.kernels.gemm.layout import Layout
from numbafp4.operands import Compute
from numbafp4.runtime.views import DeviceArray


class Tokens(NamedTuple):
    """`values` is `[..., k]` with any strides: floats, or bytes of the multiply's type.

    For multiplies that take scales it is as `scaled_rows` makes it.
    """

    values: DeviceArray
    types: Multiply = BF16
    factors: DeviceArray | None = None  # float32 scales: [rows or 1, spans of K], with any strides
    order: DeviceArray | None = None  # int32: for each row of the product, its row of `values`


class Choices(NamedTuple):
    """Says that a product's groups are the experts of each token's `top_k` slots, in no order.

    With no `shares`, `x` has a row for each token and the output one for each slot. With them it is the other
    way round, and a token's row is the weighted sum of its slots'.
    """

    top_k: int
    shares: DeviceArray | None = None


class Product(NamedTuple):
    """`out[rows of e] = x[rows of e] @ weights[e].T + bias[e]`, then the `activation` if there is one."""

    x: Tokens
    weights: DeviceArray
    layout: Layout
    groups: DeviceArray | None  # counts or offsets, of any integer dtype; None gives expert 0 every row
    bias: DeviceArray | None  # [experts, n] or [n]; for integers, the moduli of `IntegerOutput`
    out: DeviceArray
    rows: int
    n: int
    k: int
    activation: str | None = None
    compute: Compute = Compute()
    choices: Choices | None = None
    # If so, `n` and `k` are the product's own, and so is the `layout` of a kernel with tensor cores.
    is_transposed: bool = False
    fp32_scales: DeviceArray | None = None  # in place of those in `weights`

    @property
    def has_counts(self) -> bool:
        return self.groups is not None and self.groups.shape[0] == self.layout.experts

    @property
    def bias_pitch(self) -> int:
        return self.n if self.bias is not None and len(self.bias.shape) == 2 else 0
