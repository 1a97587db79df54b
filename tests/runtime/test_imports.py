"""What the library loads, and what it does without."""

from tests.support import run_python

WORK = """
import sys, numpy as np, numbafp4 as nf
assert nf.linear(np.ones(64), nf.quantize(np.ones((1, 64)), "mxfp4")) == 64
"""


def test_cpu_work_loads_no_gpu_code_and_no_other_array_library():
    loaded = set(run_python(WORK + "print(*sys.modules)").stdout.split())
    assert not loaded & {"numbafp4.kernels", "numbafp4.device.ptx", "cuda.bindings", "torch", "cupy", "jax"}


def test_without_numba_cuda_the_error_names_the_extra():
    code = WORK + "nf.compat.numba_cuda_version = lambda: None\nnf.encode(1, 'e4m3', device='cuda')"
    assert "install numbafp4 with its cu12 or cu13 extra" in run_python(code, check=False).stderr
