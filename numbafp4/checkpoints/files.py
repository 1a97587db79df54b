"""What every reader and writer asks of a file."""

import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

# Of a header, an index or a config. It is the limit of the safetensors format itself.
MOST_HEADER_BYTES = 100_000_000


def first_bytes(path: Path) -> bytes:
    """Enough to tell what a regular file holds."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    return start


def parse_object(text: str | bytes, what: object) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{what} must hold a JSON object, not a {type(content).__name__}")
    return content


def read_object(path: Path) -> dict[str, Any]:
    first_bytes(path)
    if path.stat().st_size > MOST_HEADER_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MOST_HEADER_BYTES} bytes")
    return parse_object(path.read_bytes(), path)


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """A file to write, which takes its place only if the block ends well."""
    path = path.resolve()
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"the output {path} must be a regular file in a folder that exists")
    with tempfile.TemporaryDirectory(prefix=".numbafp4-", dir=path.parent) as staging:
        with Path(staging, "draft").open("wb") as draft:
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
        Path(draft.name).replace(path)


@contextlib.contextmanager
def whole_folder(path: Path, replaces: bool) -> Iterator[Path]:
    """A folder to fill, likewise. Any old one stays until the new one is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".numbafp4-", dir=path.parent) as staging:
        draft, old = Path(staging, "draft"), Path(staging, "old")
        draft.mkdir()
        yield draft
        try:
            if replaces and path.exists():
                path.rename(old)
            draft.rename(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
