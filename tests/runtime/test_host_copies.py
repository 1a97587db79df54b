"""Large host arrays, which go to and from a GPU in pieces."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import numbafp4 as nf
from tests.support import assert_exact_product, on_gpu, random_weights, small_integers


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2**23 - 1, 2**23, 21 * 2**20 + 3, 150 * 2**20 + 1])
def test_every_byte_arrives_and_the_source_may_change_at_once(rng, size):
    from numbafp4.runtime.devices import open_queue

    source = rng.integers(0, 256, size + 1, np.uint8)[1:]
    expected = source.copy()
    for stream in (0, 2):
        with open_queue(0, stream) as queue:
            resident = queue.resident(source)
            source[:] = 0
            assert np.array_equal(queue.download(resident, source), expected)
    assert np.array_equal(on_gpu(expected).copy_to_host(), expected)


@pytest.mark.gpu
def test_threads_on_their_own_streams_share_the_buffers():
    from numbafp4.runtime.devices import open_queue

    def round_trip(seed):
        source = np.random.default_rng(seed).integers(0, 256, 30 * 2**20 + seed, np.uint8)
        with open_queue(0) as shared, shared.aside() as queue:
            return np.array_equal(queue.download(queue.resident(source)), source)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(24)))


@pytest.mark.gpu
def test_pinned_tensors_are_read_before_the_call_returns():
    from numbafp4.runtime.devices import open_queue

    torch = pytest.importorskip("torch")
    pinned = torch.ones(1 << 24, dtype=torch.uint8).pin_memory().numpy()
    with open_queue(0) as queue:
        torch.cuda._sleep(10**8)
        resident = queue.resident(pinned)
        pinned[:] = 0
        assert queue.download(resident, pinned).all()


def test_a_product_takes_its_rows_a_run_at_a_time(cuda, monkeypatch, rng):
    monkeypatch.setattr("numbafp4.kernels.gemm.dispatch._RUN_BYTES", 1)
    counts, q, bias = [1000, 0, 30, 1100], random_weights(rng, (4, 2, 4)), small_integers(rng, (4, 2))
    x = small_integers(rng, (sum(counts), 4), ">f4")
    assert_exact_product(nf.grouped_gemm(x, q, counts=counts, bias=bias, device=cuda), x, q, counts, bias)
    assert_exact_product(nf.linear(x.reshape(2, -1, 4), q[3], device=cuda).reshape(-1, 2), x, q[3:], [len(x)])


@pytest.mark.parametrize("place", [None, "cpu", "cuda"])
def test_repeated_products_read_each_calls_own_arrays(cuda, rng, place):
    """From the third, nothing is chosen again."""
    from numbafp4.kernels.gemm import dispatch

    with mock.patch.object(dispatch, "multiply", wraps=dispatch.multiply) as chooser:
        for step in (1, 2, -1, 1):
            q, bias = random_weights(rng, (1, 3, 40)), small_integers(rng, (3,))
            x = small_integers(rng, (2 * abs(step), 40), ">f4")[::step]
            w = q[0] if place is None else nf.prepare(q[0], device=place)
            assert_exact_product(nf.linear(x, w, bias, device=cuda), x, q, [2], bias)
    assert chooser.call_count == 2


@pytest.mark.parametrize("capacity", [4096, 1])
def test_repeated_modular_products_are_right_with_or_without_room_to_record(cuda, monkeypatch, rng, capacity):
    monkeypatch.setattr("numbafp4.runtime.recording.CAPACITY", capacity)
    for _ in range(3):
        a, b = rng.integers(-99, 99, (2, 2, 3, 3))
        assert np.array_equal(nf.modmatmul(a, b, 13, device=cuda), a @ b % 13)
