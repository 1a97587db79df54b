"""Listing the kernels that a workload can launch, by recording it at a few sizes."""

import dataclasses
import itertools

import numpy as np

from numbafp4.arithmetic.floats import FLOAT32
from numbafp4.blocking import Blocking
from numbafp4.kernels.backend import GpuBackend
from numbafp4.operands import Packed, Weights, Workload
from numbafp4.runtime.kernel import INT32, INT64, Kernel
from numbafp4.runtime.queue import GPU
from numbafp4.runtime.recording import RecordingQueue
from numbafp4.runtime.views import DeviceArray

_TOP_K, _FEW_ROWS, _SOME_ROWS = 2, 47, 513


def kernels_for(gpu: GPU, workload: Workload) -> set[Kernel]:
    """Besides their tiles, the kernels depend only on whether the rows are one, few, some or many."""
    queue, many = RecordingQueue(gpu), max(1 << 14, 32 * workload.layers[0].shape[0])
    record = _record_layer if workload.activation else _record_product
    for rows in (1, _FEW_ROWS, _SOME_ROWS, many):
        for integers in (INT32, INT64):
            record(GpuBackend(queue), workload, rows, integers)
    if workload.activation and not workload.compute.is_fp8:  # a sorted layer may still have a GEMV
        held = workload.compute.held_as
        second = workload._replace(layers=workload.layers[1:], x=held, out_dtype=held)
        _record_product(GpuBackend(queue), second, 1, INT32)
    kernels = set(queue.kernels)
    tiled = [kernel for kernel in kernels if hasattr(kernel.spec, "alternatives")]
    return kernels | {
        Kernel(k.function, spec)
        for k in tiled
        for spec in k.spec.alternatives(gpu.architecture, workload.compute.batch_invariant)
    }


def _record_product(backend: GpuBackend, workload: Workload, rows: int, integers: np.dtype) -> None:
    (layer,), kind, array = workload.layers, workload.x, backend.temporary
    experts, n, k = layer.shape
    inputs: list[DeviceArray | Packed]
    if isinstance(kind, Blocking):
        inputs = [_packed(backend, dataclasses.replace(kind, shape=(rows, k)))]
    else:
        inputs = [array((rows, k), kind), array((rows, k + 1), kind)[:, 1:]]
    for x, groups in itertools.product(inputs, (None, array((experts + 1,), integers))):
        out = array((rows, n), workload.out_dtype)
        backend.multiply(x, _weights(backend, workload, layer), groups, workload.compute, out)


def _record_layer(backend: GpuBackend, workload: Workload, rows: int, integers: np.dtype) -> None:
    (first, second), kind, array = workload.layers, workload.x, backend.temporary
    assert isinstance(kind, np.dtype)
    layers = _weights(backend, workload, first), _weights(backend, workload, second)
    x, out = array((rows, first.shape[2]), kind), array((rows, second.shape[1]), workload.out_dtype)
    slots = (rows, min(rows, _TOP_K))
    for floats in (kind, FLOAT32):
        routing = array(slots, integers), array(slots, floats)
        backend.run_experts(x, *routing, layers, str(workload.activation), workload.compute, out)


def _weights(backend: GpuBackend, workload: Workload, layer: Blocking) -> Weights:
    bias = backend.temporary(layer.shape[:2], workload.out_dtype)
    if workload.is_prepared:
        return Weights(layer, backend.temporary((backend.prepared_size(layer),), np.dtype(np.uint8)), bias)
    return Weights(layer, _packed(backend, layer), bias)


def _packed(backend: GpuBackend, blocking: Blocking) -> Packed:
    return Packed(blocking, *[backend.temporary(*part) for part in blocking.parts])
