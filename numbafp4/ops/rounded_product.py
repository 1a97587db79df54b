"""A product of training, which quantises both of its operands as it runs."""

import dataclasses
from typing import Any

from numbafp4.backend import AnyBackend, quantized
from numbafp4.calls.plan import Plan
from numbafp4.calls.run import run
from numbafp4.operands import Weights
from numbafp4.ops.checks import float_dtype
from numbafp4.ops.quantizer import Arrays, Options, Quantizer, read_options
from numbafp4.runtime.views import View

# The second operand's random bits start this far along the stream, past any that the first can reach.
_SECOND_OFFSET = 1 << 61


def rounded_product(a: Any, b: Any, operands: str, dtype: Any, seed: int, skip: Any) -> Any:
    """Return `a @ b.T`, where they are. `operands` is a JSON list of `quantize`'s options for each."""
    return run(_plan, {"a": a, "b": b, "skip": skip}, (operands, dtype), None, None, None, seed)


def _plan(a: Any, b: Any, skip: Any, operands: str, dtype: Any) -> Plan:
    first, second = (
        Quantizer(
            x, Arrays(), Options(**options, offset=offset * (options["rounding"].startswith("stochastic")))
        )
        for x, options, offset in zip((a, b), read_options(operands), (0, _SECOND_OFFSET), strict=True)
    )
    stacked = dataclasses.replace(second.blocking, shape=(1, *second.blocking.shape))

    def work(backend: AnyBackend, a: View, b: View, skip: View | None, out: View, seed: int = 0) -> None:
        of_a, of_b = (
            each.method(Arrays(skip=skip), seed)._replace(narrows_rotation=each.blocking.hadamard)
            for each in (first, second)
        )
        weights = Weights(stacked, quantized(backend, b, 1, of_b, second.blocking), None)
        backend.multiply_quantizing(a, of_a, first.blocking, weights, out)

    shape = a.view.shape[0], b.view.shape[0]
    return Plan([(shape, float_dtype(dtype))], work, takes_seed=first.draws or second.draws)
