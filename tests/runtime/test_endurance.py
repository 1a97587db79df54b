"""Many threads, other processes, many calls, and too little memory."""

import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import numbafp4 as nf
from numbafp4.compat import import_cuda
from numbafp4.runtime import devices
from tests.support import BFLOAT16, on_gpu, on_host, run_python

linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and /proc")


def work(seed, device, stream=None, is_resident=False):
    """The bytes of every kind of result, for inputs large enough to be shared among threads."""
    rng, place = np.random.default_rng(seed), {"device": device, "stream": stream}
    move = on_gpu if is_resident else np.asarray
    x, ids = (
        move(rng.standard_normal((600 + seed, 512)).astype(np.float32)),
        move(rng.integers(0, 4, (600 + seed, 2))),
    )
    q = nf.quantize(
        move(rng.standard_normal((4, 64, 512), np.float32)),
        "nvfp4",
        rounding="stochastic",
        seed=seed,
        **place,
    )
    down, w = nf.quantize(move(np.ones((4, 8, 32), np.float32)), "nvfp4", **place), nf.prepare(q, **place)
    results = [
        nf.encode(x, "e4m3", **place),
        nf.dequantize(q, **place),
        *[nf.grouped_gemm(x, w, counts=[seed, 100, 0, 500], **place) for _ in range(2)],
        nf.moe(x, w, down, ids, ids, activation="swiglu", **place),
        nf.modmatmul(
            move(rng.integers(0, 2**62, (70, 90))),
            move(rng.integers(0, 9, (90, 50))),
            2**61 - 1,
            method="crt",
            **place,
        ),
    ]
    if stream is not None:
        stream.synchronize()
    return [on_host(result).tobytes() for result in results]


@pytest.mark.parametrize(
    ("device", "is_resident"),
    [("cpu", False), *[pytest.param("cuda", r, marks=pytest.mark.gpu) for r in (False, True)]],
)
def test_eight_threads_give_the_bytes_of_one(device, is_resident):
    """The threads go first, so that they also race to compile."""
    together = threading.Barrier(8)

    def run(seed):
        stream = import_cuda().stream() if device == "cuda" and seed % 4 else None
        together.wait(60)
        return [work(seed, device, stream, is_resident) for _ in range(3)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, range(8)))
    assert results == [[work(seed, device, None, is_resident)] * 3 for seed in range(8)]


@pytest.mark.toolchain
def test_threads_that_need_one_kernel_build_it_once():
    from numbafp4.runtime import hardware

    gpu, kernel = mock.Mock(), mock.Mock()
    with (
        mock.patch.object(hardware.toolchain, "build", side_effect=lambda *_: time.sleep(0.1)) as build,
        mock.patch.object(hardware.driver, "Function"),
        mock.patch.object(hardware, "why_unusable", return_value=""),
        ThreadPoolExecutor(8) as pool,
    ):
        list(pool.map(lambda _: hardware._function(gpu, kernel), range(8)))
    assert build.call_count == 1


WORKERS = """
import multiprocessing
from tests.runtime.test_endurance import work
expected = work(1, {device!r})
with multiprocessing.get_context({method!r}).Pool(1) as pool:
    print(pool.apply_async(work, (1, "cpu")).get(200) == work(1, "cpu"))
    print(pool.apply_async(work, (1, {device!r})).get(200) == expected)
"""


@linux
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_workers(fast_device, method):
    result = run_python(WORKERS.format(device=fast_device, method=method), check=False)
    if (fast_device, method) == ("cuda", "fork"):
        assert result.stdout.split() == ["True"]
        assert "was forked after CUDA had started" in result.stderr
    else:
        assert result.stdout.split() == ["True", "True"], result.stderr


LATE = """
import atexit, threading, numpy as np, numbafp4 as nf
x = np.arange(1 << 21, dtype=np.float32)
def check():
    print(abs(nf.dequantize(nf.quantize(x, "mxfp8")) - x).max() <= x.max() / 8)
atexit.register(check)
threading.Thread(target=lambda: (threading.main_thread().join(), check())).start()
"""


def test_calls_after_the_main_thread_has_returned(monkeypatch):
    monkeypatch.setenv("NUMBAFP4_NUM_THREADS", "4")
    assert run_python(LATE).stdout.split() == ["True", "True"]


FORK = """
import os, signal, threading, time, numba, numbafp4 as nf
from numba.extending import overload
is_compiling = threading.Event()
def slow(): pass
@overload(slow)
def _():
    is_compiling.set(); time.sleep(1)
    return lambda: None
threading.Thread(target=numba.njit(lambda: slow())).start()
is_compiling.wait()
if not os.fork():
    signal.alarm(60)
    print(nf.encode([1.0], "e4m3")[0], flush=True)
    os._exit(0)
os.wait()
"""


@linux
def test_forking_while_another_thread_compiles():
    assert run_python(FORK).stdout.split() == ["56"]


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


@linux
def test_ten_thousand_calls_leak_nothing_and_compile_little(fast_device, rng):
    on_a_gpu = fast_device == "cuda"
    w = nf.prepare(nf.quantize(np.ones((2, 16, 32)), "mxfp4"), device=fast_device)
    pool = np.ones((10**4 if on_a_gpu else 300, 32), BFLOAT16)
    resident = on_gpu(pool) if on_a_gpu else pool

    def make_calls(count):
        for rows in rng.integers(1, len(pool), count // 2).tolist():
            nf.grouped_gemm(resident[:rows], w, counts=[1, rows - 1])
            nf.quantize(pool[:rows], "mxfp4", device=fast_device)

    def measure():
        if not on_a_gpu:
            return resident_megabytes(), 0, 0
        from numbafp4.runtime import hardware

        import_cuda().current_context().deallocations.clear()
        with devices.open_queue(0) as queue:
            queue.synchronize()
            return resident_megabytes(), queue._context.bytes_in_use(), len(hardware._functions)

    make_calls(2000)
    before = measure()
    make_calls(10**4)
    host, device, kernels = np.subtract(measure(), before)
    assert host < 20
    assert device == 0
    assert kernels <= 2


@pytest.mark.gpu
def test_out_of_memory_is_clear_and_the_next_call_works():
    w = nf.prepare(nf.quantize(np.ones((2**17, 32)), "mxfp4"), device="cuda")
    x, words = on_gpu(np.ones((2**20, 32), BFLOAT16)), np.broadcast_to(np.uint8(1), (2**19, 2**19))
    for call in (lambda: nf.linear(x, w), lambda: nf.modmatmul(words, words[0], 5, device="cuda")):
        with pytest.raises(MemoryError, match=r"cuda:0 is out of memory: the call needs another 274878 MB"):
            call()
        assert (on_host(nf.linear(x[:2], w)) == 32).all()
