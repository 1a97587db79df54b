"""`warm_up` finds every kernel that later calls launch, and builds them in other processes."""

import os

import numpy as np
import pytest

import numbafp4 as nf
from numbafp4.cpu.gemm_loop import share_loop
from numbafp4.runtime import builders, devices, toolchain
from numbafp4.runtime.models import ModelQueue
from tests.kernels.assembly import small_kernel
from tests.support import BFLOAT16, disassembled, exact_operand, numbafp4, run_python

pytestmark = pytest.mark.toolchain


class Ledger(ModelQueue):
    """Notes what is loaded and what is launched, and runs nothing."""

    def __init__(self, architecture):
        super().__init__(architecture, multiprocessors=132)
        self.loaded, self.used = set(), set()

    def load(self, kernel, cubin):
        self.loaded.add(kernel)

    def launch(self, kernel, blocks, params, cluster=1):
        self.used.add(kernel)


@pytest.mark.parametrize("architecture", ["sm_90a", "sm_86"])
@pytest.mark.parametrize(
    ("format", "block", "options"),
    [
        ("mxfp4", None, {}),
        ("mxfp4", None, {"compute_dtype": "e4m3"}),
        ("nvfp4", None, {"batch_invariant": True}),
        ("fp8", (128, 128), {"dtype": np.float32}),
        ("nvfp4", None, {"compute_dtype": np.float32}),
    ],
)
def test_no_batch_size_needs_another_kernel(rng, monkeypatch, architecture, format, block, options):
    monkeypatch.setattr(builders, "missing", lambda *_: [])
    shapes = [(1024, 256), (4, 512, 256), (4, 256, 256)]
    dense, *experts = (exact_operand(rng, shape, format, block) for shape in shapes)
    quantized = exact_operand(rng, (1, 256), "fp8", 128)
    with devices.substituted(ledger := Ledger(architecture)):
        nf.warm_up(dense, *experts, like=[BFLOAT16, "float16", quantized], device="cuda", **options)
        for rows in (1, 3, 17, 40, 100, 333, 1500, 9000):
            for x in (np.zeros((rows, 256), dtype) for dtype in (BFLOAT16, np.float16)):
                ids = np.zeros((rows, min(rows, 3)), np.int64)
                nf.linear(x, dense, device="cuda", **options)
                nf.grouped_gemm(x, experts[0], counts=[rows, 0, 0, 0], device="cuda", **options)
                nf.moe(x, *experts, ids, ids.astype("f4"), activation="swiglu", device="cuda", **options)
            nf.linear(exact_operand(rng, (rows, 256), "fp8", 128), dense, device="cuda", **options)
    assert len(ledger.used) > 8
    assert ledger.used <= ledger.loaded


def test_the_cpu_is_warmed_too(rng):
    q = exact_operand(rng, (4, 48), "mxfp4")
    share_loop.cache_clear()
    nf.warm_up(q, device="cpu")
    assert share_loop.cache_info().currsize == 1


def test_builders_give_the_cubins_that_this_process_would(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBAFP4_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(builders, "thread_count", lambda: 2)
    kernel, reports = small_kernel(), []
    cubins = builders.build_all([kernel, kernel], "sm_80", lambda: reports.append(None))
    own = toolchain.finished(toolchain.compile_kernel(kernel, "sm_80"), "sm_80")
    # Only the code can be equal, since Numba numbers its symbols by what a process has compiled before.
    assert cubins.keys() == {kernel}
    assert disassembled(cubins[kernel], tmp_path) == disassembled(own, tmp_path)
    assert len(reports) == 2
    assert builders.missing([kernel], "sm_80") == []
    assert builders.missing([kernel], "sm_89") == [kernel]


@pytest.mark.exhaustive
def test_the_command_needs_no_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBAFP4_CACHE_DIR", str(tmp_path))
    command = ("warm-up", "--format", "mxfp4", "--architecture", "sm_90", "--compute-dtype", "float32")
    first, second = numbafp4(*command), numbafp4(*command)
    assert (first[0], second[0]) == (0, 0)
    assert " 0 of them were compiled now" in second[1]
    assert " 0 of them were compiled now" not in first[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "mxfp4", "--architecture", "sm_12"], "must be one of sm_80"),
        (["--architecture", "sm_90"], "give a model or --format"),
    ],
)
def test_the_command_names_what_is_wrong(arguments, message):
    status, _, error = numbafp4("warm-up", *arguments)
    assert status == 1
    assert message in error


def test_bad_input():
    with pytest.raises(TypeError, match=r"weights\[0\] must be a QuantizedArray"):
        nf.warm_up(np.ones((2, 32)))
    with pytest.raises(TypeError, match="like must be one of"):
        nf.warm_up(like="text")


@pytest.mark.gpu
def test_warmed_calls_compile_nothing_and_give_the_same_bits(tmp_path):
    setup = """
import numpy as np, numbafp4 as nf
rng = np.random.default_rng(0)
w = nf.prepare(nf.quantize(rng.standard_normal((512, 2048)), "mxfp4"), device="cuda")
x = rng.standard_normal((3000, 2048)).astype("bfloat16")
"""
    calls = """
import hashlib
print([hashlib.sha256(nf.linear(x[:rows], w).tobytes()).hexdigest() for rows in (1, 70, 3000)])
"""
    warming = """
nf.warm_up(w, like=x.dtype)
from numbafp4.runtime import toolchain
toolchain.build = None
"""
    warmed = run_python(setup + warming + calls, os.environ | {"NUMBAFP4_CACHE_DIR": str(tmp_path)})
    assert warmed.stdout == run_python(setup + calls).stdout
