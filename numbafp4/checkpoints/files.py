"""What every reader and writer asks of a file."""

import contextlib
import errno
import json
import os
import shutil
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
    if is_lfs_pointer(path):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    with path.open("rb") as file:
        return file.read(32)


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(32).startswith(b"version https://git-lfs")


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
    """Give a file to write, which takes its place only if the block ends well."""
    path = path.resolve()
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"the output {path} must be a regular file in a folder that exists")
    with tempfile.TemporaryDirectory(prefix=".numbafp4-", dir=path.parent) as staging:
        with Path(staging, "draft").open("wb") as draft:
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
        if path.exists():
            _copy_access(path, Path(draft.name))
        Path(draft.name).replace(path)


@contextlib.contextmanager
def whole_folder(path: Path, replaces: bool) -> Iterator[Path]:
    """Give a folder to fill, likewise. What an old one holds stays in it, unless it is written anew."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".numbafp4-", dir=path.parent) as staging:
        draft, old = Path(staging, "draft"), Path(staging, "old")
        draft.mkdir()
        yield draft
        try:
            if replaces and path.exists():
                _inherit(path, draft)
                path.rename(old)
            draft.rename(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)


def _inherit(old: Path, new: Path) -> None:
    """Give `new` what only `old` has, and its permissions. `old` stays whole, should this be interrupted."""
    if new.exists() and old.is_dir() != new.is_dir():
        raise FileExistsError(f"{old} is in the way of a new {'folder' if new.is_dir() else 'file'}")
    if old.is_dir() and (new.exists() or not old.is_symlink()):
        new.mkdir(exist_ok=True)
        for child in old.iterdir():
            _inherit(child, new / child.name)
    elif not new.exists():
        shutil.copy2(old, new, follow_symlinks=False)
    if old.exists() and not new.is_symlink():
        _copy_access(old, new)


def _copy_access(old: Path, new: Path) -> None:
    if hasattr(os, "chown"):
        # Only root may give a file away, but any member may keep its group.
        with contextlib.suppress(OSError):
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
    shutil.copymode(old, new)
