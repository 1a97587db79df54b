"""`numbafp4 demo`: quantise experts, multiply, check against the reference, and time it."""

import math
import time
from typing import Annotated, Any

import numpy as np
import typer

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.arithmetic.floats import BFLOAT16
from numbafp4.cli import info
from numbafp4.cli.experts import experts_in, random_experts
from numbafp4.cli.terminal import print_facts
from numbafp4.runtime import devices
from numbafp4.runtime.context import Operand, from_host, to_host
from numbafp4.runtime.libraries import NUMPY

_TOP_K = 4
# The reference is slow, so it checks about this many channels of every row.
_CHECKED_CHANNELS = 128
_TIMED_SECONDS = 0.2


def demo(
    file: Annotated[
        str | None,
        typer.Argument(
            help="A checkpoint or a Hugging Face id. Its largest set of like matrices become the experts."
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in the batch. Each goes to four experts.")] = 256,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. The default is the best one.")
    ] = None,
) -> None:
    """Multiply by a layer of experts, and report the backend, the error and the speed.

    Float weights are quantised to MXFP4 first.
    """
    device = device or ("cpu" if devices.usable_gpu() is None else "cuda")
    ordinal = devices.parse_device(device)
    gpu = None if ordinal is None else info.gpu_at(ordinal)
    experts = random_experts() if file is None else experts_in(file)
    q, originals = _quantized(experts.matrices)
    count, n, k = q.shape

    rng = np.random.default_rng(0)
    counts = np.bincount(rng.random((tokens, count)).argsort(1)[:, :_TOP_K].ravel(), minlength=count)
    x = rng.standard_normal((counts.sum(), k), np.float32).astype(BFLOAT16)
    print_facts(
        {
            "weights": f"{count} experts of {n} x {k}, {experts.origin}; "
            f"{q.nbytes / 1e6:.1f} MB in {q.format.name}",
            "tokens": f"{tokens}, making {len(x)} rows",
            "backend": f"{info.product_kernel(gpu)} on {info.gpu_name(gpu)}"
            if gpu
            else f"{info.CPU_PRODUCTS} ({info.cpu_name()})",
        }
    )
    y, seconds = _timed_product(x, nf.prepare(q, device=device), counts, ordinal)

    y, weights = y[:, _checked(n)].astype(np.float64), [reference.dequantize(e[_checked(n)]) for e in q]
    exact, unquantised = (reference.grouped_gemm(x, w, counts) for w in (weights, originals))
    magnitudes = reference.grouped_gemm(np.abs(x), np.abs(weights), counts)
    is_right = (np.abs(y - exact) <= reference.error_bound(magnitudes, exact, k, BFLOAT16)) | np.isnan(
        y
    ) & np.isnan(exact)
    read = np.count_nonzero(counts) / count * q.nbytes
    print_facts(
        {
            "error": f"{_relative(y, exact):.1e} from the reference, "
            f"{_relative(y, unquantised):.1e} from the weights as given",
            "speed": f"{seconds * 1e3:.3f} ms a call: {2e-12 * len(x) * n * k / seconds:.3g} TFLOP/s, "
            f"reading weights at {1e-9 * read / seconds:.4g} GB/s",
            "checked": f"{is_right.sum()} of {is_right.size} sampled outputs are within the rounding bound",
        }
    )
    if not is_right.all():
        raise RuntimeError("the product disagrees with the reference; please report it, with `numbafp4 info`")


def _checked(channels: int) -> slice:
    """An odd step reaches every place in a kernel's tile."""
    return slice(None, None, channels // _CHECKED_CHANNELS | 1)


def _quantized(matrices: Any) -> tuple[nf.QuantizedArray, list[np.ndarray]]:
    """Return the weights, and the checked channels as they were."""
    pairs = []
    for matrix in matrices:
        checked, is_quantized = matrix[_checked(len(matrix))], isinstance(matrix, nf.QuantizedArray)
        pairs.append(
            (matrix, nf.dequantize(checked))
            if is_quantized
            else (nf.quantize(matrix, "mxfp4"), checked.copy())
        )
    return nf.stack(q for q, _ in pairs), [original for _, original in pairs]


def _timed_product(
    x: np.ndarray, w: nf.PreparedWeights, counts: np.ndarray, gpu: int | None
) -> tuple[np.ndarray, float]:
    """Return the result, and the seconds that a call takes with everything resident."""
    tokens, rows = (from_host(array, gpu, NUMPY) for array in (x, counts))
    out = nf.grouped_gemm(tokens, w, counts=rows)

    def seconds_for(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            nf.grouped_gemm(tokens, w, counts=rows, out=out)
        if gpu is not None:
            with devices.open_queue(gpu) as queue:
                queue.synchronize()
        return (time.perf_counter() - start) / calls

    seconds = seconds_for(math.ceil(_TIMED_SECONDS / seconds_for(1)))
    return to_host(Operand(out, "out")), seconds


@np.errstate(all="ignore")
def _relative(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))
