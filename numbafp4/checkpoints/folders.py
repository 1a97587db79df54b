"""Finding a checkpoint's files."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath

from numbafp4.checkpoints import container
from numbafp4.checkpoints.files import first_bytes, read_object

_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.\w+)")
# In order of preference. The first two are in the order in which transformers looks for them.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
    "*.gguf",
)


def entry_points(path: Path) -> list[Path]:
    """Return the index, or else the data files, that a path stands for."""
    if not path.is_dir():
        return [path]
    sets = candidates([file.name for file in path.iterdir()], path)
    if len(sets) > 1 and not sets[0].endswith(".safetensors"):
        raise ValueError(f"{path} holds both {sets[0]} and {sets[1]}: open one of them")
    return [shard for name in sets for shard in all_shards(path / name)]


def candidates(names: Collection[str], folder: object) -> list[str]:
    """Pick the files of the most preferred kind among a folder's, with one for each set of shards."""
    for pattern in _ENTRY_POINTS:
        if found := sorted(name for name in names if fnmatchcase(name, pattern) and name[0] != "."):
            return sorted({set_of(name): name for name in reversed(found)}.values())
    raise ValueError(
        f"{folder} holds no .safetensors or .gguf file, and pickles such as .bin are never loaded"
    )


def set_of(name: str) -> str:
    """Return what the names of all the shards in a set have in common."""
    named = _SHARD.fullmatch(name)
    return f"{named[1]}/{named[3]}" if named else name


def all_shards(path: Path) -> list[Path]:
    """Return the set that a name such as `model-00001-of-00004.safetensors` belongs to."""
    named = _SHARD.fullmatch(path.name)
    if not named:
        return [path]
    first = 0 if path.with_name(f"{named[1]}00000{named[3]}").exists() else 1
    shards = [path.with_name(f"{named[1]}{i:05}{named[3]}") for i in range(first, int(named[4]) + 1)]
    if missing := [shard for shard in shards[: int(named[4])] if not shard.exists()]:
        raise FileNotFoundError(f"the shard {missing[0]} is missing")
    return [shard for shard in shards if shard.exists()]


def is_gguf(path: Path) -> bool:
    return first_bytes(path).startswith(b"GGUF")


def read_safetensors(paths: list[Path]) -> list[container.File]:
    """Map the files of `entry_points`, and check that no tensor is in two of them."""
    files = _read_index(paths[0]) if paths[0].suffix == ".json" else [container.read(path) for path in paths]
    homes: dict[str, Path] = {}
    for file in files:
        for name in file.tensors:
            if homes.setdefault(name, file.path) != file.path:
                raise ValueError(f"the tensor {name!r} is in both {homes[name]} and {file.path}")
    return files


def weight_map(index: Path) -> dict[str, str]:
    """Read an index: for each tensor, the name of its shard, which is inside the index's folder."""
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise ValueError(f"{index} is not an index: it needs a weight_map from tensor names to file names")
    for shard in dict.fromkeys(places.values()):
        # By name, not by where links lead: Hugging Face's cache links every file to another folder.
        if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts or "\0" in shard:
            raise ValueError(f"{index} names the shard {shard!r}, which is outside its folder")
    return places


def _read_index(index: Path) -> list[container.File]:
    places, files = weight_map(index), {}
    for shard in dict.fromkeys(places.values()):
        if not (index.parent / shard).exists():
            raise FileNotFoundError(f"the shard {shard!r} that {index} names is missing")
        files[shard] = container.read(index.parent / shard)
    for name, shard in places.items():
        if name not in files[shard].tensors:
            raise ValueError(f"{index} puts the tensor {name!r} in {shard!r}, which does not hold it")
    return [
        file._replace(
            tensors={name: t for name, t in file.tensors.items() if places.get(name, shard) == shard}
        )
        for shard, file in files.items()
    ]
