"""What the products share: their dtypes, and the rules for where they run."""

import contextlib
from typing import Any

import numpy as np

from numbafp4.arithmetic.floats import BFLOAT16, FLOAT8, FLOAT16, FLOAT32
from numbafp4.formats import E4M3, get_format
from numbafp4.formats.checks import check_flag
from numbafp4.operands import Compute
from numbafp4.ops.checks import float_dtype
from numbafp4.ops.weights import SIZE_LIMIT, Projection, check_not_for_cpu
from numbafp4.runtime.context import Operand, on_two_devices
from numbafp4.runtime.devices import parse_device

# Host operands go to a GPU from this size, where it saves milliseconds although their copies count.
GPU_MULTIPLIES = 1 << 26
_USUAL_ROWS = 16

_RESULT_DTYPES = {BFLOAT16: BFLOAT16, FLOAT16: FLOAT16, FLOAT16.newbyteorder(): FLOAT16}


def result_dtype(x: np.dtype, dtype: Any) -> np.dtype:
    return _RESULT_DTYPES.get(x, FLOAT32) if dtype is None else float_dtype(dtype)


def check_compute(compute_dtype: Any, batch_invariant: Any) -> Compute:
    """E4M3 may be named as a format too."""
    with contextlib.suppress(TypeError, ValueError):
        if get_format(compute_dtype) == E4M3:
            compute_dtype = FLOAT8
    dtype = float_dtype(compute_dtype, "compute_dtype", (BFLOAT16, FLOAT32, FLOAT8))
    return Compute(dtype, check_flag(batch_invariant, "batch_invariant"))


def check_placement(
    home: Operand, layers: list[Projection], routing: list[Operand], rows: int, compute: Compute, device: Any
) -> bool:
    """Return whether the product is worth a GPU. `routing` is small, so it may stay on the host."""
    if rows > SIZE_LIMIT:
        raise ValueError(f"the product has {rows} rows, but at most {SIZE_LIMIT} are allowed")
    for layer in layers:
        held_by = layer.operands[0].device
        if layer.is_prepared and held_by is not None and device is not None:
            check_not_for_cpu(layer.name, held_by, parse_device(device, nearby=held_by))
        for operand in layer.operands:  # copying weights in every call would be slow without a sign of why
            if device is None and home.device is not None and operand.device is None:
                raise on_two_devices(home, operand)
    for operand in routing:
        if operand.device not in (None, home.device):
            raise on_two_devices(home, operand)
    experts, n, k = layers[0].blocking.shape
    if compute.batch_invariant:  # the number of rows must not choose the device
        rows = max(experts, _USUAL_ROWS)
    # Every expert would be copied, while the CPU reads only those with rows.
    return rows >= experts and rows * n * k >= GPU_MULTIPLIES
