"""From a kernel's Python to a cubin, for any architecture and with no GPU: NVVM, ptxas, the patcher."""

import functools
import importlib.util
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from numbafp4 import compat
from numbafp4.compat.cuda_compiler import compile_ptx
from numbafp4.device.ptx.architectures import compute_capability
from numbafp4.device.ptx.assembly import PATCH_GUARD, check_architecture, stand_ins
from numbafp4.device.ptx.memory import SHARED_DECLARATION
from numbafp4.runtime import cache
from numbafp4.runtime.kernel import TENSOR_MAP_BYTES, Kernel, TensorMap

ENTRY = "numbafp4_kernel"
INSTALL_HINT = "install numbafp4 with its cu12 or cu13 extra"
_OTHER_EXTRA = "install numbafp4 with the other of its cu12 and cu13 extras"


@dataclass(frozen=True)
class Toolchain:
    nvvm: Path
    ptxas: Path

    @functools.cached_property
    def identity(self) -> str:
        """Sizes tell releases apart. Paths and times would not survive a container image's build."""
        stamps = [(tool.name, tool.stat().st_size) for tool in (self.nvvm, self.ptxas)]
        patcher = Path(importlib.util.find_spec("numbafp4_patch").origin).parent  # type: ignore
        return f"numba-cuda {compat.numba_cuda_version()} {stamps} {cache.fingerprint(patcher)}"

    @functools.cached_property
    def ptxas_version(self) -> str:
        found = re.search(r", V([\d.]+)", self._ask("--version"))
        return found[1] if found else "unknown"

    def why_unfit(self, architecture: str, driver_version: str) -> str:
        """Return the reason why its kernels could not run on such a GPU, or an empty string."""
        version = self.ptxas_version
        if f"'{architecture}'" not in self._ask("--help"):
            return f"CUDA {version} cannot compile for {architecture}: {_OTHER_EXTRA}"
        if version != "unknown" and int(driver_version.split(".")[0]) < int(version.split(".")[0]):
            return f"the driver runs CUDA {driver_version} but not {version}: update it, or {_OTHER_EXTRA}"
        return ""

    def _ask(self, option: str) -> str:
        return subprocess.run([self.ptxas, option], capture_output=True, text=True, check=True).stdout


@functools.cache
def find_toolchain() -> Toolchain:
    """Find NVVM and ptxas, or raise a RuntimeError that names what is missing."""
    if not compat.numba_cuda_version():
        raise RuntimeError(f"numba-cuda is not installed: {INSTALL_HINT}")
    from cuda import pathfinder

    try:
        nvvm = Path(pathfinder.load_nvidia_dynamic_lib("nvvm").abs_path).resolve()
    except pathfinder.DynamicLibNotFoundError as error:
        raise RuntimeError(f"CUDA's NVVM compiler was not found: {INSTALL_HINT}") from error
    # ptxas must know the PTX version that NVVM writes, so prefer the one from NVVM's own toolkit.
    beside = [tool for folder in nvvm.parents[1:3] if (tool := folder / "bin" / "ptxas").is_file()]
    ptxas = beside[0] if beside else pathfinder.find_nvidia_binary_utility("ptxas")
    if ptxas is None:
        raise RuntimeError(f"CUDA's ptxas assembler was not found: {INSTALL_HINT}")
    return Toolchain(nvvm, Path(ptxas))


def build(kernel: Kernel, architecture: str) -> bytes:
    """Return the kernel's cubin, from the cache if it is there."""
    if (cubin := built(kernel, architecture)) is None:
        cubin = finished(compile_kernel(kernel, architecture), architecture)
        if kernel.is_ours:
            cache.save(_key(kernel, architecture), cubin)
    return cubin


def built(kernel: Kernel, architecture: str) -> bytes | None:
    return cache.load(_key(kernel, architecture)) if kernel.is_ours else None


def _key(kernel: Kernel, architecture: str) -> str:
    return f"{kernel.name} {architecture} {find_toolchain().identity}"


def finished(ptx: str, architecture: str) -> bytes:
    """Assemble it, and patch its stand-in formats."""
    spellings, (cubin, _) = stand_ins(ptx), assemble(ptx, architecture)
    if not spellings:
        return cubin
    import numbafp4_patch as patcher

    rewrites = [
        patcher.Rewrite(operand, old, new, opcode=opcode, marked=operand == "destination")
        for opcode, operand, old, new in spellings
    ]
    return patcher.patch(cubin, rewrites, any_architecture=True).cubin


def compile_kernel(kernel: Kernel, architecture: str) -> str:
    """Return the kernel's PTX, with the declarations added that Numba cannot make."""
    config = kernel.launch_config
    bounds = (config.threads, config.resident_blocks)
    ptx = compile_ptx(*kernel.for_numba(), compute_capability(architecture), bounds)
    check_architecture(ptx, architecture)
    mangled = re.findall(r"\.entry (\w+)", ptx)[0]
    ptx = ptx.replace(mangled, ENTRY).replace(PATCH_GUARD, "")
    for index, parameter in enumerate(kernel.parameters):
        if parameter is TensorMap:
            ptx = _with_tensor_map(ptx, f"{ENTRY}_param_{index}")
    if config.shared_bytes:
        ptx = ptx.replace(".address_size 64", f".address_size 64\n{SHARED_DECLARATION}", 1)
    return ptx


def _with_tensor_map(ptx: str, name: str) -> str:
    """Turn a 64-bit parameter into a tensor map that is passed by value, and its loads into its address."""
    ptx = re.sub(rf"\.param \.[ub]64 {name}\b", f".param .align 64 .b8 {name}[{TENSOR_MAP_BYTES}]", ptx)
    return re.sub(
        rf"ld\.param\.[ub]64\s+(%\w+), \[{name}\];", rf"mov.u64 \1, {name}; cvta.param.u64 \1, \1;", ptx
    )


def assemble(ptx: str, architecture: str) -> tuple[bytes, str]:
    """Return the cubin and ptxas's report. nvJitLink would put a wait after every wgmma."""
    toolchain = find_toolchain()
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [str(toolchain.ptxas), "-v", f"-arch={architecture}", str(source), "-o", str(cubin)]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode == 0:
            return cubin.read_bytes(), run.stderr
    if "Unsupported .version" in run.stderr:
        raise RuntimeError(
            f"{toolchain.ptxas} (CUDA {toolchain.ptxas_version}) is older than {toolchain.nvvm} and cannot "
            f"read its PTX. Take both from one toolkit: {INSTALL_HINT}, in an environment of its own"
        )
    raise RuntimeError(f"ptxas could not assemble a kernel for {architecture}:\n{run.stderr}")
