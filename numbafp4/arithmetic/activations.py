"""The gated activations of expert layers."""

import functools
from collections.abc import Callable

import numpy as np

from numbafp4.arithmetic.primitives import Float, add, multiply, select
from numbafp4.device.specialise import inline

GPT_OSS, SWIGLU = "gpt-oss", "swiglu"
ACTIVATIONS = (GPT_OSS, SWIGLU)

_ONE, _LIMIT, _MINUS_LIMIT, _SHARPNESS = (np.float32(value) for value in (1, 7, -7, 1.702))


def pairing(name: str, width: int) -> tuple[int, int]:
    """Return, among `2 * width` outputs: the step from one gate to the next, and from a gate to its `up`."""
    return (2, 1) if name == GPT_OSS else (1, width)


@functools.cache
def activation(name: str, sigmoid: Callable[[Float], Float]) -> Callable[[Float, Float], Float]:
    """Make `activate(gate, up)`, with each target's own `sigmoid`. NaN passes through the clamps."""

    @inline
    def gpt_oss(gate: Float, up: Float) -> Float:
        gate = select(gate > _LIMIT, _LIMIT, gate)
        up = select(up > _LIMIT, _LIMIT, select(up < _MINUS_LIMIT, _MINUS_LIMIT, up))
        return multiply(multiply(gate, sigmoid(multiply(gate, _SHARPNESS))), add(up, _ONE))

    @inline
    def swiglu(gate: Float, up: Float) -> Float:
        return multiply(multiply(gate, sigmoid(gate)), up)

    return gpt_oss if name == GPT_OSS else swiglu
