"""The expert layer on the CPU."""

import numpy as np

from numbafp4.arithmetic.activations import activation, inputs_of, pairing, slopes
from numbafp4.cpu.gemm import multiply_grouped
from numbafp4.cpu.transposed import multiply_transposed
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


def _sorted(ids: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the slot of each row, and the experts' offsets. Skipped slots have no row."""
    order = np.argsort(ids, axis=None, kind="stable")[np.count_nonzero(ids < 0) :]
    return order, np.searchsorted(ids.ravel()[order], np.arange(experts + 1))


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
        order, offsets = _sorted(chosen, experts)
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


@np.errstate(all="ignore")
def pull_back(
    inputs: tuple[np.ndarray, ...], layers: tuple[Weights, Weights], name: str, compute: Compute, outs: tuple
) -> None:
    """Do `Backend.pull_back_experts`."""
    (x, ids, shares, dy), (first, second), (dx, terms) = inputs, layers, outs
    (experts, n, width), top_k = second.blocking.shape, ids.shape[1]
    order, offsets = _sorted(ids, experts)
    sizes, dy_rows = (first.blocking.shape[1], width, x.shape[1]), dy[order // top_k]
    hidden, pulled, d_tokens = (np.empty((len(order), size), np.float32) for size in sizes)
    multiply_grouped(x[order // top_k], first, offsets, hidden, compute)
    multiply_transposed(dy_rows, second.transposed, offsets, pulled, compute.for_gradients)

    terms[...] = 0
    terms[order, 0] = np.vecdot(pulled, activated(name, hidden))
    if second.bias is not None:
        biases = np.broadcast_to(second.bias.astype(np.float32), (experts, n))
        terms[order, 1] = np.vecdot(dy_rows.astype(np.float32), biases[ids.ravel()[order]])
    step, distance = pairing(name, width)
    gate, up = hidden[:, ::step][:, :width], hidden[:, distance::step]
    pulled *= shares.ravel()[order, None].astype(np.float32)
    gate[...], up[...] = (pulled * slope for slope in slopes(name, _sigmoid)(gate, up))

    multiply_transposed(hidden, first.transposed, offsets, d_tokens, compute.for_gradients)
    slots = np.zeros((ids.size, x.shape[1]), np.float32)
    slots[order] = d_tokens
    dx[...] = slots.reshape(len(x), top_k, -1).sum(1)
