"""Safetensors files, mapped into memory.

The safetensors package checks headers here. Its NumPy interface has no narrow floats and copies whole
tensors, so the data is handled directly: 8 bytes of header length, the JSON, and then the tensors.
"""

import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from numbafp4.checkpoints.files import MOST_HEADER_BYTES, first_bytes, parse_object

DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "UI" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "C64": np.dtype("<c8"),
}
FLOATS = ("BF16", "F16", "F32", "F64")
METADATA = "__metadata__"
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs


class Tensor(NamedTuple):
    """`dtype` and `shape` are the header's."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    memory: mmap.mmap
    start: int
    nbytes: int

    def bytes(self) -> np.ndarray:
        """Return a byte for each item, or for each pair of F4, if the shape allows, and otherwise flat."""
        flat = np.frombuffer(self.memory, np.uint8, self.nbytes, self.start)
        if self.dtype == "F4" and self.shape and self.shape[-1] % 2 == 0:
            return flat.reshape(*self.shape[:-1], self.shape[-1] // 2)
        return flat.reshape(self.shape) if self.nbytes == math.prod(self.shape) else flat

    def array(self) -> np.ndarray:
        """Read-only. Only F4, which has to be unpacked, is copied."""
        if self.dtype == "F4":
            pairs = self.bytes().reshape(-1, 1)
            return np.hstack([pairs & 15, pairs >> 4]).view(ml_dtypes.float4_e2m1fn).reshape(self.shape)
        if self.dtype not in DTYPES:
            raise ValueError(f"NumPy has no counterpart of its dtype, {self.dtype}")
        return np.ndarray(self.shape, DTYPES[self.dtype], self.memory, self.start)

    def release(self) -> None:
        """Give back the memory of the file's pages. They are read again if they are needed."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.memory.madvise(mmap.MADV_DONTNEED)


class File(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def mapped(path: Path) -> mmap.mmap:
    """Map a file for reading, and keep no descriptor, since a model may have more shards than are allowed."""
    with path.open("rb") as file:
        if sys.platform == "win32":
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        # Before Python 3.13 a file's mmap always keeps one, so the file is laid over an anonymous mapping.
        memory = mmap.mmap(-1, os.fstat(file.fileno()).st_size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        address = np.frombuffer(memory, np.uint8).ctypes.data
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _libc_mmap()(address, len(memory), mmap.PROT_READ, flags, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return memory


@functools.cache
def _libc_mmap() -> Callable[..., int]:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    function.restype = ctypes.c_void_p
    return function


def read(path: Path) -> File:
    start, refusal = first_bytes(path), f"{path} is not a readable safetensors file"
    length = int.from_bytes(start[:8], "little")
    if start.startswith((b"PK\3\4", b"\x80\2\x8a")):
        raise ValueError(f"{refusal}: it looks like a pickle or a zip archive, which are never loaded")
    if length > MOST_HEADER_BYTES:
        raise ValueError(f"{refusal}: its header claims {length} bytes, and the limit is {MOST_HEADER_BYTES}")
    if path.stat().st_size < 8 + length:
        raise ValueError(f"{refusal}: it is truncated inside its header")
    try:
        safe_open(path, "np")
    except SafetensorError as error:
        hint = (
            "it is truncated, or its header is wrong"
            if "incomplete" in str(error).lower()
            else "its header is wrong"
        )
        raise ValueError(f"{refusal}: {hint} ({error})") from None
    memory = mapped(path)
    header = parse_object(memory[8 : 8 + length], f"the header of {path}")
    metadata, tensors = header.pop(METADATA, None) or {}, {}
    for name, entry in header.items():
        if not isinstance(entry, dict):
            raise ValueError(f"{refusal}: the entry of {name!r} is not a JSON object")
        first, end = entry["data_offsets"]
        tensors[name] = Tensor(
            name, entry["dtype"], tuple(entry["shape"]), memory, 8 + length + first, end - first
        )
    return File(path, tensors, metadata)
