"""The fused kernels of `fake_quantize` and of training's products, on instruction models and on a GPU."""

import contextlib
import json

import numpy as np
import pytest

import numbafp4 as nf
import numbafp4_reference as reference
from numbafp4.calls.run import run
from numbafp4.kernels.gemm import repack
from numbafp4.kernels.quant import casts
from numbafp4.operands import Packed
from numbafp4.ops import rounded_product
from numbafp4.runtime.devices import open_queue
from numbafp4.runtime.models import modelled
from tests.support import BFLOAT16, assert_same, awkward_values, on_host, rounded, seeded

CASES = [
    ("mxfp4", (5, 128), BFLOAT16, {}),
    ("mxfp8", (2, 3, 48), np.float16, seeded("stochastic")),
    ("mxfp6_e2m3", (32, 8), np.float32, {"axis": 0}),
    ("nvfp4", (2, 4, 32), BFLOAT16, {"hadamard": True, **seeded("stochastic")}),
    ("nvfp4", (19, 32), BFLOAT16, {"block": (16, 16), "amax": 100.0}),
    ("nvfp4", (32, 132), BFLOAT16, {"axis": 0, "recipe": "four-over-six"}),
    ("fp8", (37, 16), np.float32, {"block": (128, 128)}),
    ("fp8", (2, 2, 64), BFLOAT16, {}),
    ("fp8_e5m2", (2, 1056), BFLOAT16, {"block": "row", **seeded("stochastic")}),
]


def check(rng, format, shape, dtype, options):
    x = awkward_values(rng, shape, dtype, specials=not format.startswith("fp8"))
    with np.errstate(over="ignore"):
        assert_same(
            nf.fake_quantize(x, format, device="cuda", **options), rounded(x, format, **options).astype(dtype)
        )


@pytest.mark.parametrize("case", CASES)
def test_one_kernel_rounds_and_decodes(rng, case):
    with modelled("sm_90a") as queue:
        check(rng, *case)
    assert [name[:5] for name in queue.launched if not name.startswith("survey")] == ["round"]


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_many_tiles(rng, case):
    format, shape, *rest = case
    check(rng, format, (*shape[:-2], 68 * shape[-2], 33 * shape[-1]), *rest)


@pytest.mark.parametrize("path", ["cpu", "models", pytest.param("cuda", marks=pytest.mark.gpu), "generic"])
@pytest.mark.parametrize("block", [16, "row"])
def test_a_skip_in_memory_moves_the_offset(rng, path, block):
    x, options = (
        awkward_values(rng, (3, 32), specials=False),
        {"block": block, "rounding": "stochastic", "seed": 9},
    )
    with contextlib.ExitStack() as stack:
        if path in ("models", "generic"):
            stack.enter_context(modelled("sm_90a", allows_generic=True))
        if path == "generic":
            stack.enter_context(casts.forced(casts.GENERIC))
        y = nf.fake_quantize(
            x, "fp8", _skip=np.array(1 << 50), device="cpu" if path == "cpu" else "cuda", **options
        )
    assert_same(y, rounded(x, "fp8", offset=16 << 50, **options))


@pytest.mark.parametrize("where", ["cpu", "sm_80", "sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_a_product_rounds_its_rotated_operands_to_their_dtype(rng, where, format):
    a, b = (rng.standard_normal((64, rows)).astype(BFLOAT16).T for rows in (12, 64))
    operands = json.dumps([{"format": format, "hadamard": True, "rounding": "nearest"}] * 2)
    arguments = (
        {"a": a, "b": b, "skip": None},
        (operands, np.float32),
        None,
        "cpu" if where == "cpu" else "cuda",
        None,
    )
    with modelled(where, allows_generic=True) if where.startswith("sm") else contextlib.nullcontext():
        y = on_host(run(rounded_product._plan, *arguments))
    a, b = (rounded(reference.blocks.rotate(v.astype(np.float32)).astype(BFLOAT16), format) for v in (a, b))
    np.testing.assert_allclose(y, a.astype(np.float64) @ b.T, atol=2e-5)


@pytest.mark.parametrize("where", ["sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("format", "bands"), [("nvfp4", 2), ("mxfp4", None), ("mxfp4_e0m3", None)])
def test_the_fast_repack_gives_the_generic_ones_bytes(rng, where, format, bands):
    shape, block = (2, 64, 320), nf.get_format(format).block
    data, scales = (rng.integers(0, 256, (*shape[:2], shape[2] // n), np.uint8) for n in (2, block))
    q = nf.QuantizedArray(format, data, scales, rng.random((2, bands), np.float32) if bands else None)
    with modelled(where, allows_generic=True) if where != "cuda" else contextlib.nullcontext():
        fast = prepared_bytes(q)
        with casts.forced(casts.GENERIC):
            np.testing.assert_array_equal(fast, prepared_bytes(q))


def prepared_bytes(q):
    with open_queue(0) as queue:
        buffer = queue.temporary((repack.size_of(q._blocking),), np.uint8)
        queue.fill(buffer, 0xAB)
        repack.repack(queue, Packed(q._blocking, *[queue.resident(o.view) for o in q._operands("q")]), buffer)
        return queue.download(buffer)
