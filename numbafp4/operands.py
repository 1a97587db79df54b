"""The checked operands of products, as the backends take them."""

from typing import Any, NamedTuple

from numbafp4.blocking import Blocking
from numbafp4.runtime.views import DeviceArray


class Packed(NamedTuple):
    """Views of a QuantizedArray's parts."""

    blocking: Blocking
    data: Any
    scales: Any
    global_scale: Any = None


class Weights(NamedTuple):
    """`[E, N, K]`, as packed parts or as a GPU's slabs, with a bias of `[E, N]` or `[N]` if there is one."""

    blocking: Blocking
    stored: Packed | DeviceArray
    bias: Any
