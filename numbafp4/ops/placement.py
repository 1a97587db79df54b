"""What the products share: their dtypes, and the rules for where they run."""

from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32
from numbafp4.compat import SIMULATED
from numbafp4.ops.checks import float_dtype
from numbafp4.ops.weights import SIZE_LIMIT, Projection
from numbafp4.runtime.site import Operand, Site, on_two_devices

# Host operands go to a GPU from this size, where it saves milliseconds although their copies count.
GPU_MULTIPLIES = 1 << 26

_RESULT_DTYPES = {BFLOAT16: BFLOAT16, FLOAT16: FLOAT16, FLOAT16.newbyteorder(): FLOAT16}


def product_dtypes(x: Operand, dtype: Any, compute_dtype: Any) -> tuple[np.dtype, np.dtype]:
    """Of the result, and of the arithmetic."""
    dtype = _RESULT_DTYPES.get(x.view.dtype, FLOAT32) if dtype is None else float_dtype(dtype)
    return dtype, float_dtype(compute_dtype, "compute_dtype", (BFLOAT16, FLOAT32))


def product_site(
    x: list[Operand], layers: list[Projection], routing: list[Operand], rows: int, device: Any, stream: Any
) -> Site:
    """`routing` is small, so it may stay on the host when `x` is on a GPU."""
    if rows > SIZE_LIMIT:
        raise ValueError(f"the product has {rows} rows, but at most {SIZE_LIMIT} are allowed")
    home, weights = x[0], [operand for layer in layers for operand in layer.operands]
    if device is None and home.device is not None:
        for operand in weights:  # copying weights in every call would be slow without a sign of why
            if operand.device is None:
                raise on_two_devices(home, operand)
    for operand in routing:
        if operand.device not in (None, home.device):
            raise on_two_devices(home, operand)
    experts, n, k = layers[0].blocking.shape
    # Every expert would be copied, while the CPU reads only those with rows.
    is_large = rows >= experts and rows * n * k >= GPU_MULTIPLIES and not SIMULATED
    return Site([*x, *weights, *routing], device, stream, worth_a_gpu=is_large)
