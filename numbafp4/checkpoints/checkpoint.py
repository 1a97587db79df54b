"""Opening a checkpoint."""

import html
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from numbafp4.checkpoints import folders, modules, own, weights
from numbafp4.checkpoints.config import read_config
from numbafp4.checkpoints.container import File
from numbafp4.checkpoints.entries import Entry, Summary, Value
from numbafp4.formats.checks import check_flag

_HTML_ROWS = 200


class Row(NamedTuple):
    """It has a summary, or else the reason why the tensor cannot be read."""

    name: str
    summary: Summary | None
    error: str | None


class Checkpoint(Mapping[str, Value]):
    """`open_checkpoint` returns this mapping, which reads a tensor only when its values are used."""

    def __init__(self, path: Path, entries: dict[str, Entry], files: Sequence[File] = ()) -> None:
        self._path, self._entries, self._files = path, entries, files

    def __getitem__(self, name: str) -> Value:
        return self._read(name, self._entries[name].load)

    def _outline(self, name: str) -> Value:
        entry = self._entries[name]
        return self._read(name, entry.outline or entry.load)

    def _release(self) -> None:
        """Give back the memory of the pages that have been read."""
        for file in self._files:
            for tensor in itertools.islice(file.tensors.values(), 1):
                tensor.release()

    def _read(self, name: str, load: Callable[[], Value]) -> Value:
        try:
            return load()
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name!r} in {self._path} cannot be read: {error}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} tensors from {str(self._path)!r}>"

    def _rows(self) -> Iterator[Row]:
        for name, entry in self._entries.items():
            try:
                yield Row(name, entry.summarise(), None)
            except (TypeError, ValueError) as error:
                yield Row(name, None, str(error))

    def _repr_html_(self) -> str:
        lines = [("name", "format", "shape", "bytes")]
        for _, (name, summary, error) in zip(range(_HTML_ROWS), self._rows(), strict=False):
            lines.append((name, *map(str, summary)) if summary else (name, "unreadable", str(error), ""))  # type: ignore[arg-type]
        lines += [(f"and {len(self) - _HTML_ROWS} more", "", "", "")] * (len(self) > _HTML_ROWS)
        cells = ("".join(f"<td>{html.escape(cell)}</td>" for cell in line) for line in lines)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def open_checkpoint(
    path: str | os.PathLike[str], *, raw: bool = False, swizzled: bool | None = None
) -> Checkpoint:
    """Map a model's files, and give its tensors by name. Nothing is requantised or unpickled.

    A quantised weight's tensors come joined, as one QuantizedArray, and others as read-only NumPy arrays.
    Reading a weight of an unknown scheme raises ValueError, and the rest can still be read. The files must
    not be changed in place while their tensors are in use.

    Args:
        path: A folder, a .safetensors file, an index of shards, or a .gguf file. Any config.json beside
            the files is read too.
        raw: Whether to give each safetensors tensor as it is stored, with none joined.
        swizzled: Whether ModelOpt exported NVFP4 with `enable_swizzle_layout`, which it does not record.
            None tells from the shapes, and refuses the weights where they cannot show it.
    """
    if swizzled is not None:
        swizzled = check_flag(swizzled, "swizzled")
    path = Path(path)
    paths = folders.entry_points(path)
    if folders.is_gguf(paths[0]):
        if raw:
            raise ValueError(f"raw=True is for safetensors, but {paths[0]} is GGUF")
        return Checkpoint(path, _gguf_entries(folders.all_shards(paths[0])))
    files = folders.read_safetensors(paths)
    ours = [file for file in files if own.KEY in file.metadata and not raw]
    tensors = {
        name: tensor
        for file in files
        if raw or own.KEY not in file.metadata
        for name, tensor in file.tensors.items()
    }
    if raw or not tensors:
        entries = {name: Entry(tensor.array) for name, tensor in tensors.items()}
    else:
        is_mistral = paths[0].name.startswith("consolidated") or any("qscale_weight" in n for n in tensors)
        held = modules.take_entries(tensors)
        entries = weights.entries_of(tensors, read_config(paths[0].parent, is_mistral), files, swizzled)
        entries = modules.with_exact_scales(entries, files) | held
    for file in ours:
        added = own.entries_of(file)
        if clash := added.keys() & entries.keys():
            raise ValueError(f"the tensor {min(clash)!r} is in {file.path} and in another file")
        entries |= added
    return Checkpoint(path, entries, files)


def _gguf_entries(paths: list[Path]) -> dict[str, Entry]:
    try:
        from numbafp4.checkpoints import gguf
    except ModuleNotFoundError as error:
        raise RuntimeError(
            f"reading {paths[0]} needs {error.name}: install numbafp4 with its gguf extra"
        ) from None
    return gguf.read(paths)
