"""The files beside a model's weights: which go into its quantised folder, and which of an old one stay."""

import os
import re
from collections.abc import Collection, Iterator, Set
from pathlib import Path

from numbafp4.checkpoints import container
from numbafp4.checkpoints.files import is_lfs_pointer

CONFIG, WEIGHTS = "config.json", "model.safetensors"

_OTHER_WEIGHTS = re.compile(r".*\.(bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|onnx_data|ot|index\.json)")
# Loaders look for these in a model's folder: weights, settings, tokenizers, templates and code.
_LOADED = re.compile(r".*\.(safetensors|json|jinja|model|tiktoken|py)|(vocab|merges)\.txt|.*chat_templates")


def sort_files(
    folder: Path, inputs: Collection[Path], tensors: Set[str], out: Path
) -> tuple[list[Path], dict[str, str]]:
    """Return the files to copy, and the others with the reason. All are relative to `folder`."""
    verdicts = {
        path.relative_to(folder): reason
        or (path.parent == folder and _reason_to_leave_weights(path, tensors))
        for path, reason in _verdicts(folder, out)
        if path not in (*inputs, folder / CONFIG)
    }
    left_out = {path.as_posix(): reason for path, reason in verdicts.items() if reason}
    return [path for path, reason in verdicts.items() if not reason], left_out


def _verdicts(folder: Path, out: Path) -> Iterator[tuple[Path, str | None]]:
    for path in sorted(folder.iterdir()):
        reason = _reason_to_leave(path)
        if reason or not path.is_dir():
            yield path, reason
        elif path.resolve() != out:
            yield from _verdicts(path, out)


def _reason_to_leave(path: Path) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    if not os.access(path, os.R_OK):
        return "unreadable" if path.exists() else "a link to nothing"
    if path.is_dir():
        return "a link to a folder" if path.is_symlink() else "another model" if _is_model(path) else None
    if not path.is_file():
        return "not a regular file"
    if is_lfs_pointer(path):
        return "a Git LFS pointer: run `git lfs pull`"
    return "weights or state in another format" if _OTHER_WEIGHTS.fullmatch(path.name) else None


def _reason_to_leave_weights(path: Path, tensors: Set[str]) -> str | None:
    """Servers read every safetensors file beside the model's, so only those that add to it are copied."""
    if path.suffix != ".safetensors":
        return None
    try:
        is_copy = (
            path.name.startswith(("model.", "consolidated")) or container.read(path).tensors.keys() & tensors
        )
    except ValueError:
        return "not a readable safetensors file"
    return "another copy of the weights" if is_copy else None


def _is_model(folder: Path) -> bool:
    config = folder / CONFIG
    return config.is_file() and bool(re.search(rb'"(model_type|quantization_config)"', config.read_bytes()))


def check_output(out: Path, overwrite: bool, sources: Collection[Path], copied: Collection[Path]) -> None:
    """Refuse a folder in which anything but an earlier result would be lost, or would join the new model."""
    if any(source.resolve().is_relative_to(out) for source in sources):
        raise ValueError(f"the output {out} holds the input, which is never overwritten")
    if not out.exists():
        return
    if not out.is_dir():
        raise FileExistsError(f"the output {out} exists, and is not a folder")
    if not overwrite:
        raise FileExistsError(f"the output {out} exists: pass --overwrite to replace it")
    names = {path.name for path in out.iterdir()}
    if names and not _is_model(out):
        raise FileExistsError(
            f"the output {out} has no model's config.json, and only a model's folder is ever replaced"
        )
    written = {CONFIG, WEIGHTS, *(path.parts[0] for path in copied)}
    if stale := sorted(name for name in names - written if _LOADED.fullmatch(name) and name[0] != "."):
        raise FileExistsError(
            f"the output {out} holds {', '.join(stale)}, which would be taken for part of the new model: "
            "move that away, or choose another folder"
        )
