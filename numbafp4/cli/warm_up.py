"""`numbafp4 warm-up`: filling the cache, on a machine that needs no GPU."""

import dataclasses
import time
from typing import Annotated

import typer

import numbafp4 as nf
from numbafp4.arithmetic.activations import ACTIVATIONS
from numbafp4.blocking import Blocking, check_block
from numbafp4.checkpoints.hub import local_path
from numbafp4.device.ptx.architectures import ARCHITECTURES
from numbafp4.formats import block_format
from numbafp4.ops.checks import float_dtype
from numbafp4.ops.moe import check_activation
from numbafp4.ops.placement import check_compute
from numbafp4.ops.warm_up import build, workloads
from numbafp4.runtime import cache, devices
from numbafp4.runtime.queue import GPU

# Every tile is compiled, so these sizes only have to be as round as a model's are.
_EXPERTS, _SIZE, _MULTIPROCESSORS = 2, 1024, 128


def warm_up(
    model: Annotated[
        str | None, typer.Argument(help="A quantised checkpoint, by path or Hugging Face id.")
    ] = None,
    format: Annotated[
        list[str] | None, typer.Option(help="A format of weights, in place of a model.")
    ] = None,
    architecture: Annotated[
        str | None, typer.Option(help="Such as sm_90. The default is this GPU's.")
    ] = None,
    dtype: Annotated[list[str], typer.Option(help="The activations' dtype.")] = ["bfloat16"],  # noqa: B006
    compute_dtype: Annotated[str, typer.Option(help="What products round them to.")] = "bfloat16",
    batch_invariant: Annotated[bool, typer.Option(help="Warm the products that take this option.")] = False,
    activation: Annotated[
        list[str] | None, typer.Option(help=f"Also warm `moe`, with one of {', '.join(ACTIVATIONS)}.")
    ] = None,
) -> None:
    """Compile every kernel that products with some weights can need, on all cores. It needs no GPU."""
    gpu, start = _gpu_for(architecture), time.perf_counter()
    activations = [check_activation(name) for name in activation or ()]
    layers = _layers_of(model) if model else []
    for record in map(block_format, format or ()):
        layers.append(Blocking(record, (1, _SIZE, _SIZE), check_block(None, record), False))
    if not layers:
        raise ValueError(
            f"{model} has no quantised weights: add --format" if model else "give a model or --format"
        )
    for layer in {dataclasses.replace(layer, shape=(_EXPERTS, _SIZE, _SIZE)) for layer in layers}:
        layers += [dataclasses.replace(layer, shape=(_EXPERTS, 2 * _SIZE, _SIZE)), layer, layer]
    kinds = [float_dtype(name, "--dtype") for name in dtype]
    compute = check_compute(compute_dtype, batch_invariant)
    cubins = build(gpu, workloads(layers, kinds, activations, None, compute, False), progress=True)
    _check_stored(cubins, gpu)
    compiled, seconds = sum(map(bool, cubins.values())), time.perf_counter() - start
    print(f"{len(cubins)} kernels for {gpu.architecture} are in {cache.directory()}")
    print(f"{compiled} of them were compiled now, in {seconds:.0f} s")


def _gpu_for(architecture: str | None) -> GPU:
    if architecture is None:
        if not devices.gpu_count():
            raise ValueError(f"give --architecture, since there is no GPU to ask: {devices.why_no_gpu()}")
        with devices.open_queue(devices.current_gpu()) as queue:
            return queue.gpu
    for name in (architecture, f"{architecture}a"):
        if name in ARCHITECTURES:
            return GPU(0, name, name, _MULTIPROCESSORS)
    raise ValueError(f"--architecture must be one of {', '.join(ARCHITECTURES)}, not {architecture!r}")


def _layers_of(model: str) -> list[Blocking]:
    return [
        dataclasses.replace(q._blocking, shape=(1, *q.shape)[-3:])
        for q in nf.open_checkpoint(local_path(model)).values()
        if isinstance(q, nf.QuantizedArray) and q.ndim in (2, 3) and q.axis == q.ndim - 1
    ]


def _check_stored(kernels: dict, gpu: GPU) -> None:
    from numbafp4.runtime.builders import missing

    if missing(kernels, gpu.architecture):
        raise OSError(f"the kernels could not be stored in {cache.directory()}: set NUMBAFP4_CACHE_DIR")
