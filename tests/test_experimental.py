"""Users' own kernels, with the hidden formats patched in."""

import ml_dtypes
import numba
import numpy as np
import pytest

from numbafp4 import experimental
from numbafp4.compat import import_cuda
from numbafp4.compat.cuda_compiler import compile_ptx
from numbafp4.device.ptx.assembly import B32, F32, Spelling, instruction
from numbafp4.runtime import toolchain
from numbafp4_patch import list_instructions
from tests.support import assert_same, on_gpu

cuda = import_cuda()
FLOATS, WORDS = np.zeros((32, 4), np.float32), np.zeros((32, 8), np.uint32)


def encoding(first, second):
    @experimental.kernel
    def encode(x, gain, words):
        i = cuda.grid(1)
        if i < len(x):
            quad = (gain * x[i, 0], gain * x[i, 1], gain * x[i, 2], gain * x[i, 3])
            words[i, 0], words[i, 1] = first(quad), second(quad)

    return encode


def multiplying(plain, scaled):
    @experimental.kernel
    def multiply(words, out):
        w, sums = words[cuda.threadIdx.x], out[cuda.threadIdx.x]
        a, b = (w[0], w[1], w[2], w[3]), (w[4], w[5])
        sums[0], sums[1], sums[2], sums[3] = scaled(
            plain((sums[0], sums[1], sums[2], sums[3]), a, b), a, b, w[6], w[7]
        )

    return multiply


def listed(kernel, *arguments, architecture="sm_120a"):
    cubin = kernel.cubin(*arguments, threads=32, architecture=architecture)
    return {
        (found.opcode, *found.formats.values(), "relu" in found.modifiers)
        for found in list_instructions(cubin)
    }


@pytest.mark.toolchain
@pytest.mark.parametrize("names", [("e3m4", "e5m2"), ("e0m3", "e2m1")])
def test_a_hidden_convert_beside_its_stand_in(names):
    kernel = encoding(*map(experimental.encoder, names))
    assert listed(kernel, FLOATS, 1.0, WORDS) == {("F2FP", name, "f32", False) for name in names}
    with pytest.raises(ValueError, match="does not exist on sm_100a"):
        listed(kernel, FLOATS, 1.0, WORDS, architecture="sm_100a")


@pytest.mark.toolchain
def test_numba_s_own_route_cannot_assemble_a_stand_in():
    encode = experimental.encoder("e3m4")

    def plain(x):
        x[0] = encode((x[0], x[1], x[2], x[3]))

    ptx = compile_ptx(plain, [numba.float32[:]], (12, 0, "a"), (32, 1))
    with pytest.raises(RuntimeError, match="needs_numbafp4_experimental_kernel"):
        toolchain.assemble(ptx, "sm_120a")


@pytest.mark.toolchain
def test_hidden_multiplies():
    kernel = multiplying(
        experimental.multiplier("e4m3", "e3m4"), experimental.multiplier("e0m3", "e2m1", scale="e8m0")
    )
    assert listed(kernel, WORDS, FLOATS) == {
        ("QMMA", "e4m3", "e3m4", False),
        ("OMMA.SF", "e0m3", "e2m1", "e8m0", False),
    }


@pytest.mark.toolchain
def test_a_stand_in_cannot_also_be_itself():
    hidden, real = (experimental.multiplier(name, "e2m1", scale="e4m3") for name in ("e0m3", "e2m1"))
    both = multiplying(cuda.jit(device=True)(lambda sums, a, b: real(sums, a, b, 1, 1)), hidden)
    with pytest.raises(ValueError, match="cannot have both e0m3 and e2m1 as operand 'a'"):
        listed(both, WORDS, FLOATS)


@pytest.mark.parametrize(
    ("formats", "options", "message"),
    [
        (("e0m3", "e4m3"), {"scale": "e8m0"}, "two 4-bit formats"),
        (("e0m3", "e0m3"), {}, "and a scale"),
        (("e4m3", "e4m3"), {"scale": "e4m3"}, "two 4-bit formats"),
        (("e0m3", "e2m1"), {"scale": "e8m0", "block": 32}, "block must be 16"),
        (("e4m3", "e2m1"), {"scale": "e8m0", "block": 16}, "block must be 32"),
        (("e4m3", "e4m3"), {"block": 32}, "no scale"),
        (("e8m0", "e4m3"), {}, "must be signed"),
    ],
)
def test_multiplies_that_do_not_exist(formats, options, message):
    with pytest.raises(ValueError, match=message):
        experimental.multiplier(*formats, **options)


def test_bad_launches():
    kernel = encoding(*[experimental.encoder("e4m3")] * 2)
    with pytest.raises(TypeError, match="blocks must be an integer"):
        kernel[(2, 2), 32]
    with pytest.raises(ValueError, match="blocks must be from 1"):
        kernel[0, 32]
    with pytest.raises(TypeError, match="argument 1 must be an array or a real number, not list"):
        kernel[1, 32](FLOATS, [1], WORDS)
    with pytest.raises(TypeError, match="argument 0 has dtype bfloat16"):
        kernel[1, 32](FLOATS.astype(ml_dtypes.bfloat16), 1, WORDS)


@instruction(
    "{ .reg .b16 h<2>; cvt.rn.satfinite.relu.e5m2x2.f32 h0, $2, $1; "
    "cvt.rn.satfinite.relu.e5m2x2.f32 h1, $4, $3; mov.b32 $0, {h0, h1}; }",
    takes=(F32 * 4,),
    gives=B32,
    pure=True,
    spellings=(Spelling("F2FP", "destination", "e5m2", "e4m3"),),
)
def patched_to_e4m3(values):
    raise NotImplementedError


@pytest.mark.hopper
@pytest.mark.parametrize(("place", "gain"), [(np.asarray, 2), (on_gpu, np.float32(2)), (on_gpu, 2.0)])
def test_a_patched_convert_gives_the_other_format_s_bytes(rng, place, gain):
    x, words = rng.uniform(-224, 224, (4, 1000)).astype(np.float32), place(np.zeros((1000, 2), np.uint32))
    strided = x.T if place is np.asarray else cuda.to_device(x.T)
    encoding(patched_to_e4m3, experimental.encoder("e5m2"))[8, 128](strided, gain, words)
    codes = [(2 * x.T).astype(dtype, order="C") for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)]
    assert_same(words, np.hstack([part.view(np.uint32) for part in codes]))
