"""A whole mixture-of-experts layer."""

from typing import Any

import ml_dtypes
import numpy as np

from numbafp4.arithmetic.activations import ACTIVATIONS, inputs_of
from numbafp4.backend import AnyBackend
from numbafp4.calls.plan import Plan
from numbafp4.calls.run import run
from numbafp4.operands import TERMS, Weights
from numbafp4.ops.checks import numbers, warn_of_lost_gradient
from numbafp4.ops.placement import check_compute, check_placement, result_dtype
from numbafp4.ops.weights import Projection
from numbafp4.quantized import PreparedWeights, QuantizedArray
from numbafp4.runtime.context import Operand


def moe(
    x: Any,
    gate_up: QuantizedArray | PreparedWeights,
    down: QuantizedArray | PreparedWeights,
    expert_ids: Any,
    expert_weights: Any,
    *,
    activation: str,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    dtype: Any = None,
    compute_dtype: Any = ml_dtypes.bfloat16,
    batch_invariant: bool = False,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """Send each token through its experts, and add up their weighted outputs.

    `x` and the activation are rounded to `compute_dtype`. Unless that is float32, a GPU may hold
    the second product in bfloat16 too, which costs a relative error of a few times 1e-3. All else
    is float32, and the last sum is in the order of `expert_ids`. Every run gives the same bits.

    Args:
        x: Tokens, `[..., K]`.
        gate_up: The first weights, `[E, 2 * I, K]`, or `[E, I, K]` for an activation with no gate.
        down: The second weights, `[E, N, I]`.
        expert_ids: Each token's experts, `[..., top_k]`. An id of -1 is skipped, whatever its weight. Ids on
            a GPU cannot be checked without waiting for it, so there every id out of range is skipped.
        expert_weights: The weight of each of those experts, in the same shape.
        activation: `"swiglu"` is `silu(gate) * up`, with the gates in the first half of `gate_up`'s outputs.
            `"gpt-oss"` has the gates in the even outputs, limits them to 7 and `up` to +-7, and is
            `gate * sigmoid(1.702 * gate) * (up + 1)`. `"geglu"` is like `"swiglu"`, with GELU's tanh
            approximation in place of `silu`. `"relu2"` is `relu(x) ** 2`, and has no gate.
        gate_up_bias: A row for each expert, or one row for all experts.
        down_bias: `[E, N]`, or one row for all experts. It is weighted with the rest of its expert's output.

    The other arguments are those of `linear`.

    Returns:
        `[..., N]`, where `x` was and as the same kind of array.
    """
    warn_of_lost_gradient("moe", x, expert_weights, gate_up_bias, down_bias)
    arrays = {
        "x": x,
        "gate_up": gate_up,
        "gate_up_bias": gate_up_bias,
        "down": down,
        "down_bias": down_bias,
        "expert_ids": expert_ids,
        "expert_weights": expert_weights,
    }
    return run(
        _plan_moe, arrays, (activation, dtype, compute_dtype, batch_invariant, device), out, device, stream
    )


def _plan_moe(*arguments: Any) -> Plan:
    x, gate_up, gate_up_bias, down, down_bias, expert_ids, expert_weights = arguments[:-5]
    activation, dtype, compute_dtype, batch_invariant, device = arguments[-5:]
    check_activation(activation)
    tokens, ids, shares = (
        numbers(x, "x"),
        numbers(expert_ids, "expert_ids"),
        numbers(expert_weights, "expert_weights"),
    )
    first = Projection(gate_up, "gate_up", gate_up_bias, "gate_up_bias")
    second = Projection(down, "down", down_bias, "down_bias")
    _check_shapes(tokens, first, second, ids, shares, inputs_of(activation))
    dtype, compute = result_dtype(tokens.view.dtype, dtype), check_compute(compute_dtype, batch_invariant)
    up_blocking, down_blocking = first.blocking, second.blocking

    def work(backend: AnyBackend, *arrays: Any) -> None:
        x, gate_up, gate_up_bias, down, down_bias, ids, shares, out = arrays
        if isinstance(ids, np.ndarray):
            _check_ids(ids, up_blocking.shape[0])
        layers = Weights(up_blocking, gate_up, gate_up_bias), Weights(down_blocking, down, down_bias)
        backend.run_experts(x, ids, shares, layers, activation, compute, out)

    is_large = check_placement(tokens, [first, second], [ids, shares], ids.view.size, compute, device)
    return Plan([((*tokens.view.shape[:-1], second.shape[1]), dtype)], work, worth_a_gpu=is_large)


def moe_gradients(arrays: dict[str, Any], activation: str, compute_dtype: Any, invariant: bool) -> tuple:
    """Return `dx`, and terms that add up to the gradient of `expert_weights`, for a call of `moe` that ran.

    `arrays` has its seven, in the order of `_plan_moe`, and then `dy`. Tokens lie along one axis.
    """
    return run(_plan_gradients, arrays, (activation, compute_dtype, invariant), None, None, None)


def _plan_gradients(x: Any, gate_up: Any, _: Any, down: Any, __: Any, ids: Any, *rest: Any) -> Plan:
    (activation, *arithmetic), blockings = rest[2:], [Projection(w, "w").blocking for w in (gate_up, down)]
    compute = check_compute(*arithmetic)

    def work(backend: AnyBackend, x: Any, *arrays: Any) -> None:
        layers = Weights(blockings[0], *arrays[:2]), Weights(blockings[1], *arrays[2:4])
        backend.pull_back_experts((x, *arrays[4:7]), layers, activation, compute, arrays[7:])

    results = [(x.view.shape, x.view.dtype), ((ids.view.size, TERMS), np.dtype(np.float32))]
    return Plan(results, work, lambda *both: both)


def check_activation(activation: Any) -> str:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, not {activation!r}")
    return activation


def _check_shapes(
    x: Operand, first: Projection, second: Projection, ids: Operand, shares: Operand, inputs: int
) -> None:
    shapes = f"gate_up has shape {first.shape} and down has shape {second.shape}"
    if (
        len(first.shape) != 3
        or len(second.shape) != 3
        or first.shape[:2] != (second.shape[0], inputs * second.shape[2])
    ):
        raise ValueError(f"{shapes}, but they must be [E, {'2 * I' if inputs > 1 else 'I'}, K] and [E, N, I]")
    if x.view.shape[-1:] != first.shape[2:]:
        raise ValueError(
            f"x has shape {x.view.shape}, but gate_up has shape {first.shape}: their last sizes must agree"
        )
    if ids.view.ndim != x.view.ndim or ids.view.shape[:-1] != x.view.shape[:-1]:
        raise ValueError(
            f"expert_ids has shape {ids.view.shape}, but x of shape {x.view.shape} needs [..., top_k]"
        )
    if ids.view.dtype.kind not in "iu" and ids.view.size:
        raise TypeError(f"expert_ids has dtype {ids.view.dtype}, but it must hold integers")
    if shares.view.shape != ids.view.shape:
        raise ValueError(
            f"expert_weights has shape {shares.view.shape}, but expert_ids has shape {ids.view.shape}"
        )


def _check_ids(ids: np.ndarray, experts: int) -> None:
    for extreme in (ids.min(), ids.max()) if ids.size else ():
        if not -1 <= int(extreme) < experts:
            raise ValueError(
                f"expert_ids holds {extreme}, but the ids are 0 to {experts - 1}, and -1 for none"
            )
