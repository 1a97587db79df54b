"""Printing a benchmark's table, and keeping its figures as JSON."""

import importlib.metadata
import json
import math
from pathlib import Path
from typing import Any


def geometric_mean(values: list[float]) -> float:
    return math.exp(sum(map(math.log, values)) / len(values))


def print_ratios(label: str, ratios: list[float]) -> dict[str, float]:
    if not ratios:
        return {}
    print(f"{label}: {geometric_mean(ratios):.3f} (from {min(ratios):.2f} to {max(ratios):.2f})")
    return {"geometric_mean": geometric_mean(ratios), "lowest": min(ratios), "highest": max(ratios)}


def print_row(*cells: Any, widths: tuple[int, ...] = (), width: int = 12) -> None:
    """Rows are printed as they are measured, so columns have fixed widths. None is a missing figure."""
    texts = [
        "-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells
    ]
    sizes = [*widths, *[width] * len(cells)]
    print(" ".join(text.rjust(size) for text, size in zip(texts, sizes, strict=False)), flush=True)


def versions(*distributions: str) -> dict[str, str]:
    found = {}
    for name in distributions:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")
    print(f"wrote {path}")
