"""Compiled code on disk, for the CPU and the GPU. A cache that fails only costs a compilation."""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from pathlib import Path

import numba
import numpy as np
import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    return Path(os.environ.get("NUMBAFP4_CACHE_DIR") or platformdirs.user_cache_dir("numbafp4"))


def load(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if _checksum(key, content) == checksum else None


def save(key: str, content: bytes) -> None:
    """The entry appears whole or not at all, whoever else is writing it."""
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging, path.name)
            draft.write_bytes(_checksum(key, content) + content)
            draft.replace(path)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(f"{_SOURCE} {key}".encode() + content).digest()


def _path(key: str) -> Path:
    return directory() / _SOURCE / hashlib.sha256(key.encode()).hexdigest()


@functools.cache
def fingerprint(package: Path) -> str:
    """Changes with any source file, since a kernel is compiled from helpers all over the package."""
    digest = hashlib.sha256(f"{sys.implementation.cache_tag} {numba.__version__} {np.__version__}".encode())
    for source in sorted(package.rglob("*.py")):
        digest.update(source.relative_to(package).as_posix().encode() + b"\0" + source.read_bytes())
    return digest.hexdigest()[:20]


# Taken at import: files edited later are not the code that this process compiles.
_SOURCE = fingerprint(Path(__file__).parents[1])
