"""`numbafp4 info`: what this machine has, and which kernels would run on it."""

import platform
from collections.abc import Callable

import numba
import numpy as np

import numbafp4
from numbafp4 import compat
from numbafp4.arithmetic.floats import BFLOAT16, FLOAT32
from numbafp4.cli.terminal import print_facts
from numbafp4.cpu.lanes import LANES
from numbafp4.formats import ELEMENT_FORMATS
from numbafp4.runtime import cache, devices
from numbafp4.runtime.queue import GPU
from numbafp4.runtime.threads import thread_count

CPU_PRODUCTS = "CPU loops over packed weights"


def info() -> None:
    """Show the devices, the toolchain, and the kernel that each operation would use."""
    print_facts(
        {
            "numbafp4": versions(),
            "toolchain": _toolchain(),
            "kernel cache": str(cache.directory()),
            "cpu": cpu_name(),
            "  products": CPU_PRODUCTS,
            "  encode, quantize": "vectorised loops, in software",
        }
    )
    if not devices.gpu_count():
        print_facts({"cuda": f"not available: {devices.why_no_gpu()}"})
    for ordinal in range(devices.gpu_count()):
        gpu = gpu_at(ordinal)
        reason = devices.why_unusable(ordinal)
        kernels = {"  not usable": reason} if reason else _kernels_on(gpu)
        print_facts({f"cuda:{ordinal}": gpu_name(gpu), **kernels})


def versions() -> str:
    others = f"Python {platform.python_version()}, NumPy {np.__version__}, Numba {numba.__version__}"
    return f"{numbafp4.__version__} ({others})"


def cpu_name() -> str:
    return f"{platform.machine()}, {thread_count()} threads, {LANES} lanes"


def gpu_at(ordinal: int) -> GPU:
    with devices.open_queue(ordinal) as queue:
        return queue.gpu


def gpu_name(gpu: GPU) -> str:
    return gpu.name if compat.SIMULATED else f"{gpu.name} ({gpu.architecture}, {gpu.multiprocessors} SMs)"


def product_kernel(gpu: GPU, compute_dtype: np.dtype = BFLOAT16) -> str:
    from numbafp4.kernels.gemm import dispatch

    return dispatch.family_for(gpu, compute_dtype).DESCRIPTION


def _toolchain() -> str:
    from numbafp4.runtime import toolchain

    try:
        tools = toolchain.find_toolchain()
    except RuntimeError as error:
        return f"none: {error}"
    return f"numba-cuda {compat.numba_cuda_version()}, CUDA {tools.ptxas_version} ({tools.ptxas})"


def _kernels_on(gpu: GPU) -> dict[str, str]:
    from numbafp4.device.ptx.convert import can_decode, can_encode, has_stochastic_convert
    from numbafp4.kernels.quant import casts

    architecture = casts.instruction_set(gpu)

    def formats_with(has_instruction: Callable[..., bool]) -> str:
        names = [name for name, element in ELEMENT_FORMATS.items() if has_instruction(element, architecture)]
        return f"hardware for {', '.join(names)}; software for the others" if names else "software"

    general = "generic kernels"
    vectorized = f"vectorized kernels; {general} for unusual shapes and blocks" if architecture else general
    return {
        "  linear, grouped_gemm, moe": product_kernel(gpu),
        "    with compute_dtype=float32": product_kernel(gpu, FLOAT32),
        "  encode, decode, quantize, dequantize": vectorized,
        "    encoding": formats_with(can_encode),
        "    decoding": formats_with(can_decode),
        "    stochastic_fast": formats_with(has_stochastic_convert),
        "  pack, unpack, swizzle_scales": general,
    }
