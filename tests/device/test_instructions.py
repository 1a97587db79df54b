"""Each warp-wide instruction's model gives what the instruction does, on the same random words."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest

from numbafp4.arithmetic.primitives import bits_of, float_of, i32
from numbafp4.compat import import_cuda
from numbafp4.device.ptx import copies, mma, packed, warp
from numbafp4.device.ptx.architectures import FROM_ADA
from numbafp4.device.ptx.memory import load_words, shared_base, store_words
from numbafp4.device.ptx.words import clamped, permute_bytes
from numbafp4.device.specialise import inline
from numbafp4.runtime.devices import open_queue
from numbafp4.runtime.kernel import Address, Kernel, LaunchConfig
from numbafp4.runtime.models import ModelQueue

pytestmark = pytest.mark.gpu

THREADS, BLOCKS = 64, 4
load, store = load_words("global", 4), store_words("global", 4)
load_shared, store_shared = load_words("shared", 4), store_words("shared", 4)


class Params(NamedTuple):
    source: Address
    target: Address


@dataclass(frozen=True)
class Trial:
    step: Any
    launch_config = LaunchConfig(THREADS, 32 * THREADS)

    def __repr__(self):
        return f"Trial({self.step.__qualname__})"


@import_cuda().jit
def run_step(spec, params: Params):
    index = warp.block_index() * THREADS + warp.thread_index()
    at = params.source + 48 * index
    store(params.target + 16 * index, spec.step(load(at), load(at + 16), load(at + 32), at))


def assert_model_is_right(step, words):
    """`step(a, b, c, address)` makes four words from a thread's three fours, which start at `address`."""

    def run(queue):
        result = np.zeros((BLOCKS * THREADS, 4), np.int32)
        target = queue.resident(result)
        queue.launch(Kernel(run_step, Trial(step)), BLOCKS, Params(queue.resident(words), target))
        queue.download(target, result)
        return result

    with open_queue(0) as queue:
        real = run(queue)
    assert real.any()
    np.testing.assert_array_equal(run(ModelQueue("sm_90a", allows_generic=False)), real)


@pytest.fixture
def words(rng):
    return rng.integers(-(2**31), 2**31, (BLOCKS * THREADS, 12), np.int32)


@pytest.mark.parametrize(
    "types", [("bf16", "bf16"), *[(a, b) for a in ("e4m3", "e5m2") for b in ("e4m3", "e5m2")]], ids="-".join
)
def test_mma(rng, words, types):
    with open_queue(0) as queue:
        if types[0] != "bf16" and queue.gpu.architecture not in FROM_ADA:
            pytest.skip("this GPU does not multiply FP8")
    dtypes = {"bf16": ml_dtypes.bfloat16, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
    for part, dtype in zip(np.split(words, 3, axis=1), [*map(dtypes.get, types), np.float32], strict=True):
        values = rng.integers(-7, 8, (len(part), 16 // np.dtype(dtype).itemsize)) / 2
        part[:] = values.astype(dtype).view(np.int32)
    multiply = mma.multiply(mma.Multiply(*types))

    @inline
    def step(a, b, c, _):
        d = multiply((float_of(c[0]), float_of(c[1]), float_of(c[2]), float_of(c[3])), a, (b[0], b[1]), 0, 0)
        return bits_of(d[0]), bits_of(d[1]), bits_of(d[2]), bits_of(d[3])

    assert_model_is_right(step, words)


@pytest.mark.parametrize("name", ["s8", "u8"])
def test_integer_mma(words, name):
    multiply = mma.multiply(mma.Multiply(name, name))

    @inline
    def step(a, b, c, _):
        return multiply(c, a, (b[0], b[1]), 0, 0)

    assert_model_is_right(step, words)


def test_ldmatrix(words):
    @inline
    def step(a, b, c, _):
        store_shared(shared_base() + 16 * warp.thread_index(), a)
        warp.sync_threads(0, THREADS)
        return mma.load_matrices(shared_base() + 16 * (b[0] & THREADS - 1))

    assert_model_is_right(step, words)


def test_asynchronous_copies(words):
    wait_for_first, wait_for_all = copies.wait_for_copies(1), copies.wait_for_copies(0)

    @inline
    def step(a, b, c, address):
        own = shared_base() + 32 * warp.thread_index()
        store_shared(own, a)
        copies.copy_if_less(own, address + 32, (b[0] & 0xFF) % 17, b[1], b[2])
        copies.commit_copies()
        copies.copy_if_less(own + 16, address, 16, 0, 1)
        copies.commit_copies()
        wait_for_first()
        first = load_shared(own)
        wait_for_all()
        return first[0], first[1], first[2], i32(first[3] ^ load_shared(own + 16)[0])

    assert_model_is_right(step, words)


def test_shuffles(words):
    @inline
    def step(a, b, c, _):
        return (
            warp.from_lane(a[0], b[0] & 31),
            warp.from_lower_lane(a[1], b[1] & 31),
            warp.from_partner_lane(a[2], b[2] & 31),
            i32(warp.warp_sum(a[3] >> 5) ^ warp.warp_maximum(b[3])),
        )

    assert_model_is_right(step, words)


def test_packed_arithmetic(words):
    low, high = packed.multiply_by_half(0), packed.multiply_by_half(1)

    @inline
    def step(a, b, c, _):
        x, y = float_of(c[0]), float_of(c[1])
        pairs = i32(packed.pack_bf16x2(x, y) ^ packed.pack_f16x2(x, y))
        return low(a[0], b[0]), high(a[1], b[1]), permute_bytes(a[2], a[3], b[2] & 0xFFFF), pairs

    assert_model_is_right(step, words)


def test_clamping(words):
    words[:4, 0], limit = np.float32([np.nan, -np.inf, -0.0, np.inf]).view(np.int32), np.float32(30)

    @inline
    def step(a, b, c, _):
        return bits_of(clamped(limit, float_of(a[0]))), a[1], a[2], a[3]

    assert_model_is_right(step, words)
