"""The expert layer on the CPU."""

import numpy as np

from numbafp4.arithmetic.activations import activation, inputs_of, pairing
from numbafp4.cpu.gemm import multiply_grouped
from numbafp4.operands import Compute, Weights

# Tokens go through in batches whose intermediate results take about this much.
_BATCH_BYTES = 128 << 20


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def activated(name: str, hidden: np.ndarray) -> np.ndarray:
    """Apply an activation to rows of the first product."""
    width = hidden.shape[1] // inputs_of(name)
    step, distance = pairing(name, width)
    return activation(name, _sigmoid)(hidden[:, ::step][:, :width], hidden[:, distance::step])


@np.errstate(all="ignore")
def run_layer(
    x: np.ndarray,
    ids: np.ndarray,
    shares: np.ndarray,
    first: Weights,
    second: Weights,
    name: str,
    out: np.ndarray,
    compute: Compute,
) -> None:
    """`x`, `ids`, `shares` and `out` have a row for each token."""
    (experts, n, width), top_k = second.blocking.shape, ids.shape[1]
    batch = max(_BATCH_BYTES // (4 * top_k * (x.shape[1] + 5 * width + n) + 1), 1)
    for tokens in (slice(start, start + batch) for start in range(0, len(x), batch)):
        chosen = ids[tokens].astype(np.int64)
        order = np.argsort(chosen, axis=None, kind="stable")[np.count_nonzero(chosen < 0) :]
        offsets = np.searchsorted(chosen.ravel()[order], np.arange(experts + 1))
        hidden, outputs = (np.empty((len(order), size), np.float32) for size in (first.blocking.shape[1], n))
        multiply_grouped(x[tokens][order // max(top_k, 1)], first, offsets, hidden, compute)
        multiply_grouped(activated(name, hidden), second, offsets, outputs, compute)

        rows, totals = np.empty(chosen.shape, np.int64), np.zeros((len(chosen), n), np.float32)
        rows.flat[order] = np.arange(len(order))
        for choice in range(top_k):
            used = chosen[:, choice] >= 0
            totals[used] += (
                shares[tokens][used, choice, None].astype(np.float32) * outputs[rows[used, choice]]
            )
        out[tokens] = totals
