"""The checks of Blackwell's converts and multiplies at their first use. The reference gives the answers.

Each takes the function that it guards, and so runs the same kernels.
"""

from collections.abc import Callable

import numpy as np

import numbafp4_reference as reference
from numbafp4.arithmetic.floats import FLOAT32
from numbafp4.arithmetic.primitives import ceil_div
from numbafp4.blocking import Blocking
from numbafp4.device.ptx.mma import Multiply
from numbafp4.formats import MXFP4, BlockFormat, ElementFormat
from numbafp4.operands import Compute, Packed, Weights
from numbafp4.rounding import Rounding
from numbafp4.runtime.first_use import require
from numbafp4.runtime.queue import Queue

# More than a k_tile of 4-bit multiplies, and a ragged end.
_ROWS, _CHANNELS, _K = 43, 70, 330


def _every_code(element: ElementFormat) -> np.ndarray:
    return (np.arange(256) % (1 << element.bits)).astype(np.uint8)


def require_decoding(queue: Queue, element: ElementFormat, decode: Callable[..., None]) -> None:
    def is_right(queue: Queue) -> bool:
        codes, values = _every_code(element), queue.temporary((256,), FLOAT32)
        decode(queue, queue.resident(codes), element, values)
        return queue.download(values).tobytes() == reference.decode(codes, element.name).tobytes()

    require(queue, f"the hardware convert from {element.name}", is_right)


def require_encoding(queue: Queue, element: ElementFormat, mode: str, encode: Callable[..., None]) -> None:
    def encoded(queue: Queue, x: np.ndarray) -> np.ndarray:
        codes = queue.temporary(x.shape, np.uint8)
        encode(queue, queue.resident(x), element, Rounding(mode, seed=1), True, codes)
        return queue.download(codes)

    def rounds_to_nearest(queue: Queue) -> bool:
        """Try every value, every tie and the floats beside it, and what lies beyond."""
        values = reference.decode(np.arange(element.max_code + 1), element.name)
        ties = (values[1:] + values[:-1]) / 2
        beyond = np.array([2 * element.max, np.inf, np.nan, 1e-40], np.float32)
        x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond])
        x = np.resize(np.concatenate([x, -x]), ceil_div(len(x), 8) * 16)
        return np.array_equal(encoded(queue, x), reference.encode(x, element.name))

    def rounds_without_bias(queue: Queue) -> bool:
        """Each place in a quad has its own value, a quarter of a step above a code."""
        below = np.tile(np.array([2, 5, 3 + (1 << element.bits - 1), 6], np.uint8), 256)
        x = 0.75 * reference.decode(below, element.name) + 0.25 * reference.decode(below + 1, element.name)
        steps = (encoded(queue, x) - below).reshape(-1, 4)
        return bool(steps.max() == 1 and np.abs(steps.mean(axis=0) - 0.25).max() < 0.14)  # five deviations

    check = rounds_to_nearest if mode == "nearest" else rounds_without_bias
    require(queue, f"the hardware convert to {element.name} with {mode} rounding", check)


def require_product(
    queue: Queue, types: Multiply, x_format: BlockFormat, w_format: BlockFormat, multiply: Callable[..., None]
) -> None:
    def is_right(queue: Queue) -> bool:
        x, x_values = _operand(x_format, types, _ROWS, 0)
        w, w_values = _operand(w_format, types, _CHANNELS, 1)
        x = Packed(x.blocking, *[None if part is None else queue.resident(part) for part in x[1:]])
        sums = queue.temporary((_ROWS, _CHANNELS), FLOAT32)
        multiply(queue, x, Weights(w.blocking, w, None), None, sums, Compute())
        with np.errstate(invalid="ignore"):
            expected = np.einsum("mk,nk->mn", x_values, w_values)
        return np.array_equal(queue.download(sums), expected, equal_nan=True)

    require(queue, f"the multiply of {types}", is_right)


def require_whole_sums(queue: Queue, multiply: Callable[..., None]) -> None:
    """Check that 4-bit multiplies keep all 24 bits. Large scales stand for a long sum, which ones join."""

    def is_right(queue: Queue) -> bool:
        values = np.ones((1, 1, 192), np.float32)
        values[0, 0, :64] = [2048] * 3 + [0] * 29 + [1024] * 3 + [0] * 29
        values[0, 0, 64:127], values[0, 0, 130:] = 8, 0
        q, sums = reference.quantize(values, MXFP4.name), queue.temporary((1, 1), FLOAT32)
        blocking = Blocking(MXFP4, values.shape, 32, False)
        packed = Packed(blocking, queue.resident(q.data), queue.resident(q.scales))
        multiply(queue, packed, Weights(blocking, packed, None), None, sums, Compute())
        return queue.download(sums).item() == np.square(values, dtype=np.float64).sum()

    require(queue, "the exact sum of 4-bit multiplies", is_right)


def _operand(format: BlockFormat, types: Multiply, rows: int, side: int) -> tuple[Packed, np.ndarray]:
    """Each side has every finite code in a square of 16, which the other's identity matrix picks out.

    The other rows are small integers under scales near 1, so that their sums are exact. The last two are NaN.
    """
    rng, element, block = np.random.default_rng(side), format.element, types.block or "row"
    blocking, every = Blocking(format, (1, rows, _K), block, False), _every_code(element)  # type: ignore[arg-type]
    values = np.zeros(blocking.shape)
    values[0, 32:, 64:] = rng.integers(-3, 4, (rows - 32, _K - 64))
    values[0, 16 - 16 * side :, 32 - 32 * side :][:16, :16] = np.eye(16)
    codes = reference.encode(values, element.name)
    finite = np.where(np.isfinite(reference.decode(every, element.name)), every, 0)
    codes[0, 16 * side :, 32 * side :][:16, :16] = finite.reshape(16, 16)
    codes[0, -1, -1] = reference.encode(np.nan, element.name)
    scales = rng.choice(np.array([0.5, 1, 2], np.float32), blocking.scales_shape)
    scales[0, -2, -1] = np.nan
    scales = reference.encode(scales, format.scale.name) if format.scale else scales
    global_scale = np.array([3], np.float32) if format.has_global_scale else None
    parts = reference.pack(codes, element.name), scales, global_scale
    decoded = reference.dequantize(reference.Quantized(format, *parts, blocking.shape, block=block))
    return Packed(blocking, *parts), decoded[0].astype(np.float64)
