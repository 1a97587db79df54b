"""Finding a model by its path, or by its id on the Hugging Face Hub."""

import glob
import os
import posixpath
import re
from pathlib import Path
from typing import Any

from numbafp4.checkpoints import folders

# An id, and then perhaps a file or folder in its repository.
_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[^/]*)*)/?", re.ASCII)
_CONFIGS = ("config.json", "hf_quant_config.json", "params.json")
# Repositories hold the same weights again for other programs, and training logs.
_UNNEEDED = (
    *("pytorch_model*", "consolidated*", "training_args.bin", "optimizer.pt", ".*"),
    *("*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.onnx*", "*.ot", "*.pth", "*.tflite"),
    *("coreml/*", "metal/*", "onnx/*", "openvino/*", "original/*", "runs/*"),
)


def local_path(model: str | os.PathLike[str], *, whole: bool = False, **options: Any) -> Path:
    """Return a path that exists as it is, and otherwise download the model of that id to the Hub's cache.

    Args:
        model: A path, `owner/name`, or `owner/name/path` for one file or folder of a repository. Pass the
            text as it was typed, since `Path` drops the `./` that marks a path.
        whole: Whether to download the tokenizer, subfolders and so on too, and not only what
            `open_checkpoint` reads. Copies of the weights for other programs are never downloaded.
        options: `revision`, `token`, `cache_dir` and `local_files_only`, as the Hub takes them.
    """
    name = os.fspath(model)
    if name and os.path.lexists(name):
        return Path(name)
    named = _ID.fullmatch(name)
    if (
        not named
        or named[1].endswith((".safetensors", ".gguf", ".json"))
        or (named[2] and Path(name.partition("/")[0]).exists())
    ):
        raise FileNotFoundError(f"No such file or folder: {name!r}. A Hugging Face model's id is owner/name")
    try:
        import huggingface_hub.errors
    except ModuleNotFoundError:
        raise RuntimeError(
            f"No such file or folder: {name!r}. "
            "If it is a Hugging Face model's id, install numbafp4 with its hub extra"
        ) from None
    inner = named[2].lstrip("/")
    try:
        return _download(huggingface_hub, named[1], inner, whole, options) / inner
    except (huggingface_hub.errors.HTTPError, ConnectionError) as error:
        reason = _reason(huggingface_hub.errors, error)
        raise FileNotFoundError(f"No such file or folder: {name!r}, and {reason}") from None


def _download(hub: Any, repository: str, inner: str, whole: bool, shared: dict[str, Any]) -> Path:
    """Return the repository's snapshot, with the files that `inner` needs in it."""

    def fetch(**options: Any) -> Path:
        return Path(hub.snapshot_download(repository, **shared | options))

    try:
        if shared.get("local_files_only"):
            raise ConnectionError("local_files_only is set")
        names = hub.HfApi().list_repo_files(
            repository, revision=shared.get("revision"), token=shared.get("token")
        )
    except (hub.errors.HTTPError, ConnectionError) as error:
        # Without the Hub the cache serves. The reader names any weights that it lacks.
        wanted = {"ignore_patterns": [*_UNNEEDED, "*.safetensors"]} if whole else {"allow_patterns": []}
        try:
            return fetch(local_files_only=True, **wanted)
        except hub.errors.LocalEntryNotFoundError:
            raise error from None
    folder = posixpath.dirname(inner) if inner in names else inner
    prefix = f"{folder}/" if folder else ""
    beside = [name.removeprefix(prefix) for name in names if posixpath.dirname(name) == folder]
    where = posixpath.join(repository, folder).rstrip("/")
    if not beside:
        raise FileNotFoundError(f"the Hugging Face model {repository} has no file at {inner!r}")
    entry, *others = [posixpath.basename(inner)] if inner in names else folders.candidates(beside, where)
    if others:
        raise ValueError(f"{where} holds {', '.join([entry, *others])}: name one, as in {where}/{entry}")
    needed = [name for name in beside if name in _CONFIGS or folders.set_of(name) == folders.set_of(entry)]
    snapshot = fetch(allow_patterns=[glob.escape(prefix + name) for name in needed])
    if entry.endswith(".json"):
        shards = sorted(set(folders.weight_map(snapshot / folder / entry).values()))
        fetch(allow_patterns=[glob.escape(prefix + shard) for shard in shards])
    if whole:
        start = glob.escape(prefix)
        fetch(allow_patterns=[f"{start}*"], ignore_patterns=[start + pattern for pattern in _UNNEEDED])
    return snapshot


def _reason(errors: Any, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "the Hugging Face model of that id is gated: ask for access to it, and run `hf auth login`"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"Hugging Face has no model of that id (HTTP {status}). A private one needs `hf auth login`"
    return f"Hugging Face cannot be reached, nor is all of that model in its cache: {error}"
