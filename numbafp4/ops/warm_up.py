"""Compiling ahead of time all that some weights can need."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from numbafp4 import compat
from numbafp4.arithmetic.activations import ACTIVATIONS, inputs_of
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT16, FLOAT32
from numbafp4.blocking import Blocking
from numbafp4.cpu.gemm_loop import product_loop, share_loop
from numbafp4.cpu.panels import row_decoder
from numbafp4.operands import Compute, Workload
from numbafp4.ops.checks import float_dtype
from numbafp4.ops.moe import check_activation
from numbafp4.ops.placement import check_compute, result_dtype
from numbafp4.ops.weights import Projection
from numbafp4.quantized import PreparedWeights, QuantizedArray
from numbafp4.runtime import devices
from numbafp4.runtime.queue import GPU


def warm_up(
    *weights: QuantizedArray | PreparedWeights,
    like: Any = (BFLOAT16, FLOAT16, FLOAT32),
    activation: str | None = None,
    dtype: Any = None,
    compute_dtype: Any = ml_dtypes.bfloat16,
    batch_invariant: bool = False,
    device: Any = None,
    progress: bool = True,
) -> None:
    """Compile, on all cores, what products with these weights can need, so that no batch size stalls.

    Results are the same with or without it. What is already in the cache on disk is only loaded.

    Args:
        weights: For `linear` or `grouped_gemm`. Two neighbours that fit `moe` are warmed for that too.
        like: The dtype that `x` will have, or a QuantizedArray like it, or a list of these.
        activation: That of `moe`. None warms each.
        dtype, compute_dtype, batch_invariant: As the products will be given them.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. None is wherever the products can run without one.
        progress: Whether to show a progress bar, in a terminal or a notebook.
    """
    layers = [Projection(w, f"weights[{index}]") for index, w in enumerate(weights)]
    kinds = [_kind_of(x) for x in (like if isinstance(like, list | tuple) else [like])]
    activations = ACTIVATIONS if activation is None else (check_activation(activation),)
    compute = check_compute(compute_dtype, batch_invariant)
    gpus = [_gpus_for(layer.operands[0].device, device) for layer in layers]
    for gpu in set().union(*gpus):
        own = [layer for layer, wanted in zip(layers, gpus, strict=True) if gpu in wanted]
        if gpu is None:
            for layer in own:
                share_loop(row_decoder(layer.blocking))
                product_loop()
        elif not compat.SIMULATED:
            are_prepared = all(layer.is_prepared and layer.operands[0].device == gpu for layer in own)
            blockings = [layer.blocking for layer in own]
            work = workloads(blockings, kinds, activations, dtype, compute, are_prepared)
            with devices.open_queue(gpu) as queue:
                for kernel, cubin in build(queue.gpu, work, progress).items():
                    queue.load(kernel, cubin)


def workloads(
    layers: list[Blocking],
    kinds: Iterable[np.dtype | Blocking],
    activations: Iterable[str],
    dtype: Any,
    compute: Compute,
    are_prepared: bool,
) -> Iterator[Workload]:
    pairs = {
        ((a, b), activation)
        for (a, b), activation in itertools.product(itertools.pairwise(layers), activations)
        if 1 < a.shape[0] == b.shape[0] and a.shape[1] == inputs_of(activation) * b.shape[2]
    }
    for x in kinds:
        is_float = isinstance(x, np.dtype)
        out_dtype = result_dtype(x if isinstance(x, np.dtype) else FLOAT32, dtype)
        for layer in set(layers):
            yield Workload((layer,), None, x, compute, out_dtype, are_prepared)
        for pair, activation in pairs if is_float else ():
            yield Workload(pair, activation, x, compute, out_dtype, are_prepared)


def build(gpu: GPU, work: Iterable[Workload], progress: bool) -> dict[Any, bytes | None]:
    """Return the kernels that the work can need, each with its cubin if it had to be compiled."""
    from numbafp4.runtime.toolchain import find_toolchain

    find_toolchain()  # says what to install, before the kernels fail to import
    from numbafp4.kernels.variants import kernels_for
    from numbafp4.progress import progress_bar
    from numbafp4.runtime import builders

    kernels = {kernel for workload in work for kernel in kernels_for(gpu, workload)}
    missing = builders.missing(kernels, gpu.architecture)
    with progress_bar("compiling", progress and bool(missing)) as bar:
        task = bar.add_task("", total=len(missing))
        return dict.fromkeys(kernels) | builders.build_all(
            missing, gpu.architecture, lambda: bar.advance(task)
        )


def _kind_of(x: Any) -> np.dtype | Blocking:
    return x._blocking if isinstance(x, QuantizedArray) else float_dtype(x, "like")


def _gpus_for(held_by: int | None, device: Any) -> set[int | None]:
    """None stands for the CPU."""
    if device is not None:
        return {devices.parse_device(device, nearby=held_by)}
    return {None, devices.usable_gpu()} if held_by is None else {held_by}
