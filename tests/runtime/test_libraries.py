"""Arrays of PyTorch, CuPy, JAX and Numba go in and come out, on their own streams."""

import pickle

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.compat import import_cuda
from tests.support import (
    BFLOAT16,
    assert_exact_product,
    assert_same,
    assert_same_quantized,
    captured,
    on_gpu,
    random_weights,
    small_integers,
)

gpu = pytest.mark.gpu
COUNTS = [3, 0, 5]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def tensor(array, device):
    torch = pytest.importorskip("torch")
    bits = torch.from_numpy(np.array(array).view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(device)


def jax_array(array, platform):
    jax = pytest.importorskip("jax")
    return jax.device_put(array, jax.devices(platform)[0])


LIBRARIES = [
    pytest.param(lambda array: tensor(array, "cpu"), id="torch-cpu"),
    pytest.param(lambda array: jax_array(array, "cpu"), id="jax-cpu"),
    pytest.param(lambda array: tensor(array, "cuda"), id="torch", marks=gpu),
    pytest.param(lambda array: jax_array(array, "gpu"), id="jax", marks=gpu),
    pytest.param(lambda array: pytest.importorskip("cupy").asarray(array), id="cupy", marks=gpu),
    pytest.param(on_gpu, id="numba", marks=gpu),
]


@pytest.mark.parametrize("make", LIBRARIES)
@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float32)], ids=str)
def test_results_are_the_same_kind_of_array_in_the_same_place(rng, make, device, dtype):
    weights, x = small_integers(rng, (3, 10, 64), dtype), small_integers(rng, (8, 64), dtype)
    theirs, expected = make(x), reference.quantize(weights, "mxfp4")
    q = nf.quantize(make(weights), "mxfp4", device=device)
    y = nf.grouped_gemm(theirs, q, counts=make(np.int32(COUNTS)), device=device)
    values = nf.dequantize(q[1], dtype=theirs.dtype, device=device)
    for result in (q.data, q.codes(), y, values, nf.encode(theirs, "e4m3", device=device)):
        assert type(result) is type(theirs)
        assert getattr(result, "device", None) == getattr(theirs, "device", None)
    assert_same_quantized(q, expected)
    assert_same_quantized(pickle.loads(pickle.dumps(q)), expected)
    assert_same(values, reference.dequantize(expected)[1].astype(dtype))
    assert_exact_product(y, x, expected, COUNTS)


@pytest.mark.parametrize("make", LIBRARIES)
def test_a_global_scale_with_no_axes(rng, make):
    x = rng.standard_normal((2, 4, 32), np.float32)
    restacked = nf.stack([nf.quantize(make(x), "nvfp4")[0], nf.quantize(make(x[1]), "nvfp4")])
    assert_same_quantized(restacked, reference.quantize(x, "nvfp4"))


def test_narrow_tensors_decode(torch, fast_device):
    codes = np.arange(256, dtype=np.uint8)
    for name in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"):
        narrow = tensor(codes, fast_device).view(getattr(torch, name))
        assert_same(nf.decode(narrow), narrow.cpu().float().numpy())
    pairs = tensor(codes, fast_device).view(torch.float4_e2m1fn_x2)
    assert_same(nf.decode(pairs), reference.decode(reference.unpack(codes, "e2m1", 512), "e2m1"))


def test_strided_tensors_and_parameters(torch, fast_device, rng):
    x = rng.standard_normal((2, 64, 3, 48), np.float32)
    parameter = torch.nn.Parameter(tensor(x, fast_device))
    for order in [(0, 2, 3, 1), (3, 2, 0, 1), (2, 0, 1, 3)]:
        assert_same_quantized(
            nf.quantize(parameter.permute(order), "mxfp8"), reference.quantize(x.transpose(order), "mxfp8")
        )


def test_autograd_notices_a_write_to_out(torch):
    saved, leaf = torch.ones(1), torch.ones(1, requires_grad=True)
    loss = (saved * leaf).sum()
    nf.decode(torch.zeros(1, dtype=torch.uint8), "e2m1", out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_jax_refuses_out_and_tracing():
    jax = pytest.importorskip("jax")
    x = jax_array(np.ones(2, np.float32), "cpu")
    with pytest.raises(TypeError, match="immutable"):
        nf.encode(x, "e4m3", out=np.empty(2, np.uint8))
    with pytest.raises(TypeError, match="traced by JAX"):
        jax.jit(lambda x: nf.encode(x, "e4m3"))(x)


@gpu
@pytest.mark.parametrize("explicit", [False, True])
def test_work_follows_a_torch_stream_without_waiting(torch, explicit):
    x, stream = torch.zeros(64, device="cuda"), torch.cuda.Stream()
    nf.encode(x.fill_(0), "e2m1")
    with torch.cuda.stream(stream):
        torch.empty(64, dtype=torch.uint8, device="cuda")  # so that no allocation below waits
        torch.cuda._sleep(1 << 30)
        x.fill_(2)
        codes = None if explicit else nf.encode(x, "e2m1")
    codes = nf.encode(x, "e2m1", stream=stream) if explicit else codes
    assert not stream.query()
    stream.synchronize()
    assert (codes == 4).all()


@gpu
def test_work_follows_cupy_and_numba_streams(torch):
    cupy, cuda = pytest.importorskip("cupy"), import_cuda()
    x, stream = torch.zeros(64, device="cuda"), cupy.cuda.Stream(non_blocking=True)
    numba_array = cuda.as_cuda_array(x, sync=False)
    numba_array.stream = cuda.external_stream(stream.ptr)
    cupy_array = cupy.asarray(x)
    nf.encode(x, "e2m1")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(1 << 30)
        x.fill_(2)
    results = [nf.encode(cupy_array, "e2m1", stream=stream)]
    with stream:
        results.append(nf.encode(cupy_array, "e2m1"))
    results.append(nf.encode(numba_array, "e2m1"))
    stream.synchronize()
    for codes in results:
        assert_same(codes, np.full(64, 4, np.uint8))


@gpu
@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float32)], ids=str)
def test_a_graph_replays_on_new_values_and_counts(torch, rng, dtype):
    q, values = random_weights(rng, (3, 70, 64)), small_integers(rng, (8, 64), dtype)
    w, x, counts = (
        nf.prepare(q, device="cuda"),
        tensor(values * 0, "cuda"),
        torch.tensor([8, 0, 0], device="cuda"),
    )

    def work():
        quantized = [
            nf.quantize(x, "nvfp4", amax=amax, rounding="stochastic", seed=1) for amax in (None, 3.0)
        ]
        return nf.grouped_gemm(x, w, counts=counts), quantized

    work()
    with captured() as graph:
        y, quantized = work()
        with pytest.raises(ValueError, match="seed=None cannot be captured"):
            nf.encode(x, "e2m1", rounding="stochastic")
        with pytest.raises(ValueError, match="cannot copy to or from the host"):
            nf.grouped_gemm(x, w, counts=COUNTS)
    x.copy_(tensor(values, "cuda"))
    counts.copy_(torch.tensor(COUNTS))
    graph.replay()
    assert_exact_product(y, values, q, COUNTS)
    for result, amax in zip(quantized, (None, 3.0), strict=True):
        assert_same_quantized(
            result, reference.quantize(values, "nvfp4", amax=amax, rounding="stochastic", seed=1)
        )


@pytest.mark.hopper
def test_aligned_bfloat16_takes_one_launch_and_no_copy(rng, monkeypatch):
    from numbafp4.runtime.hardware import HardwareQueue

    w = nf.prepare(random_weights(rng, (3, 70, 64)), device="cuda")
    x, offsets = tensor(small_integers(rng, (8, 64)), "cuda"), tensor(np.cumsum([0, *COUNTS]), "cuda")
    launches = []

    def program(queue, steps):
        return lambda *_: launches.extend(step.kernel.name for step in steps)

    monkeypatch.setattr(HardwareQueue, "program", program)
    for name in ("launch", "synchronize", "temporary", "_upload", "_download", "fill"):
        monkeypatch.setattr(HardwareQueue, name, None)
    nf.grouped_gemm(x, w, offsets=offsets, bias=x[0, :1].expand(70).contiguous())
    assert [name.split()[0] for name in launches] == ["sm90_gemm"]


@gpu
@pytest.mark.parametrize("make", LIBRARIES[2::2])
@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float32)], ids=str)
def test_repeated_calls_use_their_own_arrays(rng, make, dtype):
    """Arrays of one shape, at new addresses and alignments, with and without `out`."""
    for turn in range(8):
        q, counts, skip = random_weights(rng, (3, 70, 64)), rng.permutation(COUNTS), turn // 6
        x, bias = small_integers(rng, (8 * 64 + skip,), dtype), small_integers(rng, (3, 70), np.float32)
        options = {"counts": make(counts), "bias": make(bias), "compute_dtype": dtype}
        out = make(np.zeros((8, 70), dtype)) if turn % 2 else None
        y = nf.grouped_gemm(make(x)[skip:].reshape(8, 64), nf.prepare(q, device="cuda"), out=out, **options)
        assert out is None or y is out
        assert_exact_product(y, x[skip:].reshape(8, 64), q, counts, bias)


@gpu
def test_repeated_calls_are_still_checked(torch, rng):
    q, memory = random_weights(rng, (64, 64)), torch.ones(4, 8, 64, dtype=torch.bfloat16, device="cuda")
    w, x, other = nf.prepare(q, device="cuda"), memory[0, 0], memory[1, 0] * 2
    nf.linear(x, w, x, out=memory[2, 0])
    y = nf.linear(x, w, other, out=memory[2, 0])
    assert_exact_product(y[None], np.ones((1, 64)), nf.stack([q]), [1], np.full(64, 2))
    with pytest.raises(ValueError, match="out shares memory with bias"):
        nf.linear(x, w, other, out=other)
    with pytest.raises(ValueError, match="requires a gradient"):
        nf.linear(x, w, other, out=x.clone().requires_grad_())
    with pytest.raises(TypeError, match="dtype must be"):
        nf.linear(x, w, other, out=y, dtype=[])
