"""The activations of expert layers."""

import functools
from collections.abc import Callable

import numpy as np

from numbafp4.arithmetic.primitives import Float, add, multiply, select
from numbafp4.device.specialise import inline

GPT_OSS, SWIGLU, GEGLU, RELU2 = "gpt-oss", "swiglu", "geglu", "relu2"
ACTIVATIONS = (GPT_OSS, SWIGLU, GEGLU, RELU2)

_ZERO, _ONE, _LIMIT, _MINUS_LIMIT, _SHARPNESS = (np.float32(value) for value in (0, 1, 7, -7, 1.702))
# GELU's usual approximation, `x * (1 + tanh(u)) / 2`, is `x * sigmoid(2 * u)`. These are `2 * u`'s terms.
_LINEAR, _CUBIC = (np.float32(2 * (2 / np.pi) ** 0.5 * factor) for factor in (1, 0.044715))


def inputs_of(name: str) -> int:
    """Return how many of the first product's outputs make one of the activation's."""
    return 1 if name == RELU2 else 2


def pairing(name: str, width: int) -> tuple[int, int]:
    """Return the step from one gate to the next, and from a gate to its `up`. With no gate, that is 0."""
    return (2, 1) if name == GPT_OSS else (1, width * (inputs_of(name) - 1))


@functools.cache
def activation(name: str, sigmoid: Callable[[Float], Float]) -> Callable[[Float, Float], Float]:
    """Make `activate(gate, up)`, with each target's own `sigmoid`. NaN passes through the clamps."""

    @inline
    def gpt_oss(gate: Float, up: Float) -> Float:
        gate = select(gate > _LIMIT, _LIMIT, gate)
        up = select(up > _LIMIT, _LIMIT, up)
        up = select(up < _MINUS_LIMIT, _MINUS_LIMIT, up)
        return multiply(multiply(gate, sigmoid(multiply(gate, _SHARPNESS))), add(up, _ONE))

    @inline
    def swiglu(gate: Float, up: Float) -> Float:
        return multiply(multiply(gate, sigmoid(gate)), up)

    @inline
    def geglu(gate: Float, up: Float) -> Float:
        slope = add(multiply(multiply(gate, gate), _CUBIC), _LINEAR)
        return multiply(multiply(gate, sigmoid(multiply(gate, slope))), up)

    @inline
    def relu2(gate: Float, up: Float) -> Float:
        return select(gate < _ZERO, _ZERO, multiply(gate, up))

    return {GPT_OSS: gpt_oss, SWIGLU: swiglu, GEGLU: geglu, RELU2: relu2}[name]


@functools.cache
def slopes(name: str, sigmoid: Callable[[Float], Float]) -> Callable[[Float, Float], tuple[Float, Float]]:
    """Make `slopes(gate, up)`, the activation's derivatives by each. With no gate, both are the whole."""

    @inline
    def of_gate(gate: Float, argument: Float, growth: Float) -> tuple[Float, Float]:
        """Return the derivative and the value of `gate * sigmoid(argument)`."""
        share = sigmoid(argument)
        return share + gate * (growth * (share * (_ONE - share))), gate * share

    @inline
    def gpt_oss(gate: Float, up: Float) -> tuple[Float, Float]:
        low = select(gate > _LIMIT, _LIMIT, gate)
        slope, value = of_gate(low, low * _SHARPNESS, _SHARPNESS)
        partner = select(up > _LIMIT, _LIMIT, select(up < _MINUS_LIMIT, _MINUS_LIMIT, up)) + _ONE
        return select(gate > _LIMIT, _ZERO, slope * partner), select(abs(up) > _LIMIT, _ZERO, value)

    @inline
    def swiglu(gate: Float, up: Float) -> tuple[Float, Float]:
        slope, value = of_gate(gate, gate, _ONE)
        return slope * up, value

    @inline
    def geglu(gate: Float, up: Float) -> tuple[Float, Float]:
        curve = gate * gate * _CUBIC
        slope, value = of_gate(gate, gate * (curve + _LINEAR), curve + curve + curve + _LINEAR)
        return slope * up, value

    @inline
    def relu2(gate: Float, up: Float) -> tuple[Float, Float]:
        slope = select(gate < _ZERO, _ZERO, gate + gate)
        return slope, slope

    return {GPT_OSS: gpt_oss, SWIGLU: swiglu, GEGLU: geglu, RELU2: relu2}[name]
