"""Every mistake gets an error that names the argument, and nothing is written."""

import re

import ml_dtypes
import numpy as np
import pytest

import numbafp4 as nf
from numbafp4.runtime import devices
from tests.support import on_gpu

X = np.ones((4, 32), np.float32)
W = nf.QuantizedArray("mxfp4", np.zeros((2, 3, 16), np.uint8), np.zeros((2, 3, 1), np.uint8))
SCALES = np.zeros((4, 1), np.uint8)


def product(x=X, w=W, **options):
    return nf.grouped_gemm(
        x, w, **({} if {"counts", "offsets"} & set(options) else {"counts": [1, 3]}), **options
    )


def wrapped(format="mxfp4", data=np.zeros((4, 16), np.uint8), scales=SCALES, *others, **options):  # noqa: B008
    return nf.QuantizedArray(format, data, scales, *others, **options)


def layer(x=X, gate_up=None, down=None, ids=((0,), (1,), (-1,), (0,)), shares=X[:, :1], **options):
    weights = [nf.quantize(np.ones(shape), "mxfp4") for shape in (gate_up or (2, 6, 32), down or (2, 5, 3))]
    return nf.moe(x, *weights, ids, shares, **{"activation": "swiglu", **options})


MISTAKES = [
    ("activation must be one of", lambda: layer(activation="gelu")),
    ("expert_ids holds 2", lambda: layer(ids=[[0], [2], [0], [0]])),
    ("expert_ids holds -2", lambda: layer(ids=[[0], [-2], [0], [0]])),
    ("expert_ids has dtype float32", lambda: layer(ids=X[:, :1])),
    ("expert_ids has shape (4,)", lambda: layer(ids=[0, 0, 0, 0])),
    ("expert_weights has shape (4, 2)", lambda: layer(shares=X[:, :2])),
    ("must be [E, 2 * I, K] and [E, N, I]", lambda: layer(down=(2, 5, 4))),
    ("must be [E, 2 * I, K] and [E, N, I]", lambda: layer(down=(3, 5, 3))),
    ("must be [E, 2 * I, K] and [E, N, I]", lambda: layer(gate_up=(6, 32))),
    ("but gate_up has shape (2, 6, 32)", lambda: layer(X[:, :8])),
    ("down_bias has shape (2, 6)", lambda: layer(down_bias=np.ones((2, 6)))),
    ("x is blocked along axis 0", lambda: product(nf.quantize(X, "mxfp4", axis=0))),
    (
        "x has hadamard=True, but w has hadamard=False",
        lambda: product(nf.quantize(X, "mxfp4", hadamard=True)),
    ),
    ("last sizes must agree", lambda: product(X[:, :31])),
    ("x has shape (32,)", lambda: product(X[0])),
    ("grouped_gemm takes [E, N, K]", lambda: product(w=W[0])),
    ("linear takes [N, K]", lambda: nf.linear(X, W)),
    ("x is a scalar", lambda: nf.linear(1.0, W[0])),
    ("call quantize first", lambda: product(w=np.ones((2, 3, 32)))),
    ("with E at least 1", lambda: nf.prepare(W[:0])),
    ("blocked along axis 0", lambda: nf.linear(X, nf.quantize(X, "mxfp4", axis=0))),
    ("counts add up to 3", lambda: product(counts=[1, 2])),
    ("counts add up to 18446744073709551620", lambda: product(counts=np.array([2**64 - 1, 5], np.uint64))),
    ("counts[0] is -1", lambda: product(counts=[-1, 5])),
    ("counts has shape (3,)", lambda: product(counts=[1, 1, 2])),
    ("counts has dtype float64", lambda: product(counts=[1.0, 3.0])),
    ("offsets must not decrease", lambda: product(offsets=[0, 5, 4])),
    ("offsets run from 1 to 4", lambda: product(offsets=[1, 2, 4])),
    ("offsets run from 0 to 3", lambda: product(offsets=[0, 2, 3])),
    ("exactly one of counts", lambda: product(counts=[1, 3], offsets=[0, 1, 4])),
    ("exactly one of counts", lambda: nf.grouped_gemm(X, W)),
    ("bias has shape (2,)", lambda: product(bias=np.ones(2))),
    ("dtype must be one of", lambda: product(dtype=np.int32)),
    ("compute_dtype must be one of", lambda: product(compute_dtype=np.float16)),
    ("device must be", lambda: product(device="gpu")),
    ("device must be", lambda: product(device=0)),
    ("stream must be", lambda: product(stream="default")),
    ("out has shape (4, 4)", lambda: product(out=np.empty((4, 4), np.float32))),
    ("out has dtype float64", lambda: product(out=np.empty((4, 3)))),
    ("out must be C-contiguous", lambda: product(out=np.empty((3, 4), np.float32).T)),
    ("out is read-only", lambda: nf.encode([1], "e4m3", out=np.frombuffer(b"0", np.uint8))),
    ("out must be an array", lambda: nf.encode([1], "e4m3", out=[0])),
    ("out shares memory with x", lambda: product(out=X.reshape(-1)[:12].reshape(4, 3))),
    ("did you mean 'mxfp4'", lambda: nf.quantize(X, "mxpf4")),
    ("is an element format", lambda: nf.quantize(X, "e2m1")),
    ("is a block format", lambda: nf.encode(X, "mxfp4")),
    ("format must be a name", lambda: nf.encode(X, 8)),
    ("x has dtype complex", lambda: nf.encode([1j], "e4m3")),
    ("x has dtype object", lambda: nf.quantize([None], "mxfp4")),
    ("x has dtype <U1", lambda: nf.encode(["1"], "e4m3")),
    ("decode it first", lambda: nf.quantize(X.astype(ml_dtypes.float8_e5m2), "mxfp4")),
    ("x is not an array", lambda: nf.encode([[1], [1, 2]], "e4m3")),
    ("masked array", lambda: nf.encode(np.ma.array([1.0]), "e4m3")),
    ("codes holds 16", lambda: nf.decode(np.uint8([16]), "e2m1")),
    ("codes holds 256", lambda: nf.decode([256], "e4m3")),
    ("codes holds -1", lambda: nf.pack([-1], "e2m1")),
    ("codes has dtype float64", lambda: nf.decode([1.0], "e2m1")),
    ("format must be given", lambda: nf.decode([1])),
    ("an array of e5m2", lambda: nf.decode(X.astype(ml_dtypes.float8_e5m2), "e4m3")),
    ("length is 5", lambda: nf.unpack([0, 0], "e2m1", 5)),
    ("codes is a scalar", lambda: nf.pack(1, "e2m1")),
    ("rounding must be one of", lambda: nf.encode(X, "e4m3", rounding="up")),
    ("e8m0 takes only", lambda: nf.encode(X, "e8m0", rounding="toward_zero")),
    ("needs saturate=True", lambda: nf.encode(X, "e4m3", rounding="stochastic", saturate=False)),
    ("saturate must be True or False", lambda: nf.encode(X, "e4m3", saturate="no")),
    ("seed needs rounding=", lambda: nf.quantize(X, "mxfp4", seed=1)),
    ("seed is -1", lambda: nf.encode(X, "e4m3", rounding="stochastic", seed=-1)),
    (f"seed is {2**64}", lambda: nf.encode(X, "e4m3", rounding="stochastic", seed=2**64)),
    ("seed must be an integer", lambda: nf.encode(X, "e4m3", rounding="stochastic", seed=1.0)),
    ("offset is -8", lambda: nf.encode(X, "e4m3", rounding="stochastic", offset=-8)),
    ("random_bits has shape", lambda: nf.encode(X, "e4m3", rounding="stochastic_fast", random_bits=SCALES)),
    ("random_bits has dtype", lambda: nf.encode(SCALES, "e4m3", rounding="stochastic", random_bits=SCALES)),
    ("x is a scalar", lambda: nf.quantize(1.0, "mxfp4")),
    ("axis is 2", lambda: nf.quantize(X, "mxfp4", axis=2)),
    ("mxfp4 has no recipe 'te'", lambda: nf.quantize(X, "mxfp4", recipe="te")),
    ("no recipe 'four-over-six'", lambda: nf.quantize(X, "nvfp4_e0m3", recipe="four-over-six")),
    ("block must be", lambda: nf.quantize(X, "mxfp4", block=0)),
    ("block must be", lambda: nf.quantize(X, "mxfp4", block=(1, 2, 3))),
    ("block must be", lambda: nf.quantize(X, "mxfp4", block="column")),
    ("amax is for the NVFP4", lambda: nf.quantize(X, "mxfp4", amax=1)),
    ("amax holds -1", lambda: nf.quantize(X, "nvfp4", amax=-1)),
    ("amax holds inf", lambda: nf.quantize(X, "nvfp4", amax=1e39)),
    ("amax has shape (4,)", lambda: nf.quantize(X, "nvfp4", amax=np.ones(4))),
    ("multiples of 16", lambda: nf.quantize(X[:, :24], "mxfp4", hadamard=True)),
    ("multiples of 16", lambda: nf.quantize(X, "mxfp4", block=8, hadamard=True)),
    ("q must be a QuantizedArray", lambda: nf.dequantize(X)),
    ("scales has shape (4, 2)", lambda: wrapped(scales=np.zeros((4, 2), np.uint8))),
    ("scales has dtype float32", lambda: wrapped(scales=SCALES.astype(np.float32))),
    ("data has dtype int64", lambda: wrapped(data=np.zeros((4, 16), int))),
    ("data has shape (4, 16)", lambda: wrapped(shape=(4, 30))),
    ("needs a global_scale", lambda: wrapped("nvfp4", block=32)),
    ("global_scale must be None", lambda: wrapped(global_scale=1.0)),
    ("global_scale has shape (3,)", lambda: wrapped("nvfp4", block=32, global_scale=[1, 2, 3])),
    ("qs[1] has shape (4, 32)", lambda: nf.stack([W[0], wrapped()])),
    ("stack takes matrices", lambda: nf.stack([W])),
    ("one QuantizedArray or more", lambda: nf.stack([])),
    ("layout must be one of", lambda: nf.swizzle_scales(SCALES, "32x4")),
    ("scales has dtype float32", lambda: nf.swizzle_scales(X, "128x4")),
    ("data has shape (4, 1)", lambda: nf.unswizzle_scales(SCALES, "128x4", (4, 1))),
    ("mxfp4 has no option 'recipie'", lambda: nf.compare(X, [("mxfp4", {"recipie": "even"})])),
    ("formats is empty", lambda: nf.compare(X, [])),
    ("x holds NaN", lambda: nf.compare([np.nan], "mxfp4")),
    ("nothing to compare", lambda: nf.compare([], "mxfp4")),
]


@pytest.mark.parametrize(("message", "call"), MISTAKES, ids=[message for message, _ in MISTAKES])
def test_the_error_says_what_is_wrong(message, call):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        call()


def test_a_refused_call_writes_nothing(device):
    out = np.full((4, 3), 7, np.float32)
    with pytest.raises(ValueError, match="counts add up"):
        product(counts=[1, 2], out=out, device=device)
    assert (out == 7).all()


def test_arrays_on_two_devices(cuda):
    for message, call in [
        ("x is on cuda:0 but w.data is on cpu", lambda: product(on_gpu(X))),
        ("x is on cuda:0 but bias is on cpu", lambda: product(on_gpu(X), W.to(cuda), bias=np.ones(3))),
        ("x is on cpu but counts is on cuda:0", lambda: product(counts=on_gpu([1, 3]))),
        ("x is on cpu but out is on cuda:0", lambda: product(out=on_gpu(np.empty((4, 3), np.float32)))),
        ("data is on cpu but scales is on cuda:0", lambda: wrapped(scales=on_gpu(SCALES))),
        ("was prepared for cuda:0", lambda: product(w=nf.prepare(W, device=cuda), device="cpu")),
        ("'cuda:99' does not exist", lambda: product(device="cuda:99")),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.skipif(bool(devices.gpu_count()), reason="there is a GPU")
def test_asking_for_a_missing_gpu_says_what_to_install():
    with pytest.raises(RuntimeError, match=r"'cuda' cannot be used: .*install"):
        product(device="cuda")


def test_objects_that_offer_only_an_exchange_protocol():
    values = np.float32([1, 2])

    class OnHost:
        __dlpack__, __dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    class OnGpu(OnHost):
        def __dlpack_device__(self):
            return 2, 0

    class WithInterface:
        __cuda_array_interface__ = property(lambda _: {"shape": (2,), "typestr": "<f4", "data": (256, False)})

    assert nf.encode(OnHost(), "e2m1").tolist() == [2, 4]
    for array, protocol in ((OnGpu(), "__dlpack__"), (WithInterface(), "__cuda_array_interface__")):
        with pytest.raises(TypeError, match=f"x is a .* offers only {protocol}.* wrap it with"):
            nf.quantize(array, "mxfp4")
