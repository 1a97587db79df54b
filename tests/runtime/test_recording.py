"""A recording lists a backend's work with no GPU, and can hold nothing that belongs to one call."""

import numpy as np
import pytest

from numbafp4.blocking import Blocking
from numbafp4.formats import MXFP4
from numbafp4.operands import Compute, Packed, Weights
from numbafp4.runtime.kernel import TensorMap
from numbafp4.runtime.queue import GPU
from numbafp4.runtime.recording import RecordingQueue, Symbol, SymbolicAddress, resolved
from numbafp4.runtime.views import DeviceArray
from tests.support import BFLOAT16


def recorder(architecture="sm_90a"):
    return RecordingQueue(GPU(0, "a description", architecture, 132))


@pytest.mark.toolchain
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_120a"])
def test_a_product_is_listed_with_no_gpu(architecture):
    """On sm_120a two quantised operands would start a first-use check."""
    from numbafp4.kernels.gemm import dispatch, repack

    queue, blocking = recorder(architecture), Blocking(MXFP4, (1, 64, 128), 32, False)
    weights = Weights(blocking, queue.temporary((repack.size_of(blocking),), np.uint8), None)
    out = queue.temporary((64, 64), BFLOAT16)
    dispatch.multiply(queue, queue.temporary((64, 128), BFLOAT16), weights, None, out, Compute())
    assert len(queue.kernels) == 1
    parts = [queue.temporary(shape, np.uint8) for shape in (blocking.data_shape, blocking.scales_shape)]
    dispatch.multiply(queue, Packed(blocking, *parts), weights, None, out, Compute())
    assert len(queue.kernels) > 2


def test_temporaries_and_their_views_resolve_into_one_block():
    queue = recorder()
    first, second = queue.temporary((3, 100), np.uint8), queue.temporary((4, 8), np.float32)
    queue.launch("kernel", 1, (first[1:, 2:], TensorMap(second[2,], 1, 16, 32, 1), Symbol(1), 7, None))
    view, tensor_map, *rest = resolved(queue.steps[0], [4096, -5]).params
    assert (view.pointer, view.strides, tensor_map.array.pointer) == (4096 + 102, (100, 1), 4096 + 512 + 64)
    assert (rest, queue.scratch_bytes) == ([-5, 7, None], 768)


def test_an_address_tells_its_alignment():
    address = SymbolicAddress(0, low_bits=4) + 6
    assert (address % 16, address % 4, (address | 1) % 16, (4 | address) % 8) == (10, 2, 11, 6)
    assert address - (address - 3) == 3


@pytest.mark.parametrize(
    "misuse",
    [
        lambda queue, array: array.pointer % 32,
        lambda queue, array: array.pointer >> 4,
        lambda queue, array: array.pointer == 0,
        lambda queue, array: bool(array.pointer),
        lambda queue, array: array.pointer - SymbolicAddress(1),
        lambda queue, array: np.int64(array.pointer),
        lambda queue, array: Symbol(1) + 1,
        lambda queue, array: queue.launch("kernel", 1, (array.pointer | 1,)),
        lambda queue, array: queue.launch("kernel", 1, (DeviceArray(4096, (1,), array.dtype, 0, None),)),
        lambda queue, array: queue.fill(array.at(4096), 0),
        lambda queue, array: queue.download(array),
        lambda queue, array: queue.resident(np.ones(1)),
        lambda queue, array: queue.synchronize(),
    ],
)
def test_what_would_differ_between_calls_raises(misuse):
    queue = recorder()
    with pytest.raises(TypeError):
        misuse(queue, queue.temporary((4,), np.uint8))
