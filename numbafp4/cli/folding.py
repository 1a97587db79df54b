"""Showing a model's repeated layers as one row."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import groupby

# A whole word of a name, so that `w1` and `w2` stay apart.
_INDEX = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
_DIGITS = re.compile(r"([0-9]{1,18})")
_MOST_RUNS = 4


def folded(kinds: Mapping[str, Hashable], folds: bool) -> list[tuple[str, list[str]]]:
    """Sort names, and give a label to each set that differs only in indices and is of one kind."""
    sets = defaultdict(list)
    for name in sorted(kinds, key=_with_numbers):
        sets[(*_INDEX.split(name)[::2], kinds[name]) if folds else name].append(name)
    return [(_label(names), names) for names in sets.values()]


def without_indices(text: str) -> str:
    return _INDEX.sub("", text)


def _with_numbers(name: str) -> list[str | int]:
    return [int(piece) if i % 2 else piece for i, piece in enumerate(_DIGITS.split(name))]


def _label(names: list[str]) -> str:
    places = zip(*map(_INDEX.split, names), strict=True)
    return "".join(_runs(sorted(map(int, set(p)))) if len(set(p)) > 1 else p[0] for p in places)


def _runs(indices: list[int]) -> str:
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda p: p[1] - p[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "{" + ",".join(texts if len(texts) <= _MOST_RUNS else [*texts[:2], "...", texts[-1]]) + "}"
