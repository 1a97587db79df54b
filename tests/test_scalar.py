"""The functions for users' own loops and kernels."""

import numba
import numpy as np
import pytest

import numbafp4_reference as reference
from numbafp4 import compat, scalar
from numbafp4.compat.cuda_compiler import compile_ptx
from tests.support import ELEMENTS, assert_same, awkward_values

TARGETS = [
    "python",
    "njit",
    pytest.param("cuda", marks=pytest.mark.simulator if compat.SIMULATED else pytest.mark.gpu),
]


def run(target, function, *arrays):
    """`function(*arrays)` as one thread."""
    if target == "cuda":
        compat.import_cuda().jit(function)[1, 1](*arrays)
    else:
        (numba.njit(function) if target == "njit" else function)(*arrays)


def round_trip(name, **options):
    encode, decode = scalar.encoder(name, **options), scalar.decoder(name)

    def convert(x, codes, values):
        for i in range(len(x)):
            codes[i] = encode(x[i])
            values[i] = decode(codes[i])

    return convert


def stochastic(rounding):
    encode, draw = scalar.encoder("e2m1", rounding=rounding), scalar.random_bits(rounding)

    def convert(x, codes, seed):
        for i in range(len(x)):
            codes[i] = encode(x[i], draw(seed[0], i))

    return convert


@pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)")
@pytest.mark.parametrize("target", TARGETS)
class TestOnEveryTarget:
    @pytest.mark.parametrize("name", ELEMENTS)
    def test_round_trip(self, rng, target, name):
        x, codes, values = awkward_values(rng, (150,)), np.empty(150, np.uint8), np.empty(150, np.float32)
        run(target, round_trip(name, saturate=False), x, codes, values)
        assert_same(codes, reference.encode(x, name, saturate=False))
        assert_same(values, reference.decode(codes, name))

    @pytest.mark.parametrize(
        ("x", "expected"), [([1.0625 + 2**-40], 1.125), ([19], 20), (np.uint8([200]), 192)]
    )
    def test_other_types_are_rounded_once(self, target, x, expected):
        values = np.empty(1, np.float32)
        run(target, round_trip("e4m3"), np.array(x), np.empty(1, np.uint8), values)
        assert values[0] == expected

    @pytest.mark.parametrize("rounding", ["stochastic", "stochastic_fast"])
    def test_stochastic_rounding_follows_the_library(self, rng, target, rounding):
        x, codes, seed = rng.standard_normal(50, np.float32), np.empty(50, np.uint8), 2**63 + 1
        run(target, stochastic(rounding), x, codes, np.array([seed], np.uint64))
        bits = reference.random_bits(x.shape, rounding, seed)
        assert_same(codes, reference.encode(x, "e2m1", rounding=rounding, random_bits=bits))


@pytest.mark.toolchain
@pytest.mark.parametrize("item", [numba.float32, numba.float64, numba.int32])
def test_a_users_kernel_compiles_for_the_oldest_gpus(item):
    parameters = [item[::1], numba.uint8[::1], numba.float32[::1]]
    assert "st.global.u8" in compile_ptx(round_trip("e4m3"), parameters, (8, 0), (32, 1))


def test_bad_options():
    with pytest.raises(ValueError, match="e8m0 takes only"):
        scalar.encoder("e8m0", rounding="stochastic")
    with pytest.raises(ValueError, match="rounding must be 'stochastic'"):
        scalar.random_bits("nearest")
