"""`numbafp4 inspect` and `compare`."""

import json
import math
from collections import Counter
from typing import Annotated, Any

import numpy as np
import typer

import numbafp4 as nf
from numbafp4.checkpoints.checkpoint import Row
from numbafp4.checkpoints.hub import local_path
from numbafp4.cli.folding import folded, without_indices
from numbafp4.cli.options import Device, check_device
from numbafp4.cli.terminal import AsJson, print_table, readable_size
from numbafp4.formats import BLOCK_FORMATS
from numbafp4.progress import progress_bar

CheckpointPath = Annotated[
    str, typer.Argument(help="A folder, a .safetensors file, an index, a .gguf file or a Hugging Face id.")
]
All = Annotated[bool, typer.Option("--all", help="Give every tensor a row, with no layers folded.")]

_MATRIX_FORMATS = (*BLOCK_FORMATS, "bfloat16", "float16", "float32", "float64")


def holds_matrices(row: Row) -> bool:
    summary = row.summary
    return (
        summary is not None
        and summary.format in _MATRIX_FORMATS
        and len(summary.shape) > 1
        and summary.nbytes > 0
    )


def inspect(path: CheckpointPath, as_json: AsJson = False, every_row: All = False) -> None:
    """List a checkpoint's tensors with their formats, shapes and sizes, and say why any cannot be read."""
    rows = list(nf.open_checkpoint(local_path(path))._rows())
    sizes: Counter[str] = Counter()
    for summary in filter(None, (row.summary for row in rows)):
        sizes[summary.format] += summary.nbytes
    if as_json:
        tensors = [
            {"name": name, **(summary._asdict() if summary else {"error": error})}
            for name, summary, error in rows
        ]
        print(json.dumps({"tensors": tensors, "nbytes": sizes.total()}, indent=1))
        return
    named = {row.name: row for row in rows}
    sets = folded(
        {name: summary or without_indices(str(error)) for name, summary, error in rows}, not every_row
    )
    lines = [_cells(label, named[names[0]], len(names)) for label, names in sets]
    print_table([("tensor", "format", "shape", "count", "size"), *lines], left=3)
    shares = [f"{readable_size(size)} of {format}" for format, size in sizes.most_common()]
    shares += [f"{count} unreadable"] if (count := sum(not row.summary for row in rows)) else []
    print(f"\n{len(rows)} tensors, {readable_size(sizes.total())}: {', '.join(shares)}")


def _cells(label: str, row: Row, count: int) -> tuple[str, ...]:
    if row.summary is None:
        return label, f"unreadable: {row.error}"
    format, shape, nbytes = row.summary
    return label, format, " x ".join(map(str, shape)) or "scalar", str(count), readable_size(count * nbytes)


def compare(
    path: CheckpointPath,
    more_formats: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option(help="Separated by spaces or commas. The default is mxfp4 nvfp4 mxfp8."),
    ] = None,
    only: Annotated[str, typer.Option(help="Only the tensors whose names contain this.")] = "",
    device: Device = None,
    as_json: AsJson = False,
    every_row: All = False,
) -> None:
    """Show what each format would cost each matrix, as a signal-to-noise ratio in decibels: higher is better.

    A row of several layers shows their lowest. Weights that are quantised already are decoded first.
    --json has the other measures too.
    """
    given = ",".join([*(formats or []), *(more_formats or [])]).replace(",", " ").split()
    names = list(dict.fromkeys(nf.get_format(name).name for name in given or ("mxfp4", "nvfp4", "mxfp8")))
    check_device(device)
    checkpoint = nf.open_checkpoint(local_path(path))
    rows = [row for row in checkpoint._rows() if only in row.name and (row.error or holds_matrices(row))]
    results: dict[str, Any] = {}
    with progress_bar("Comparing") as progress:
        for row in progress.track(rows):
            try:
                value = checkpoint[row.name]
                values = nf.dequantize(value) if isinstance(value, nf.QuantizedArray) else value
                results[row.name] = nf.compare(values, names, device=device)
            except ValueError as error:
                results[row.name] = row.error or str(error)
    if all(isinstance(result, str) for result in results.values()):
        reason = "".join(f": {name!r}: {error}" for name, error in list(results.items())[:1])
        raise ValueError(
            f"{path} has no matrix to compare{f' whose name contains {only!r}' if only else ''}{reason}"
        )
    if as_json:
        print(json.dumps({"tensors": [_record(name, result) for name, result in results.items()]}, indent=1))
        return
    errors = {name: result for name, result in results.items() if isinstance(result, str)}
    ratios = {name: [row.sqnr for row in results[name]] for name in results if name not in errors}
    lines = [
        (label, errors[members[0]])
        if members[0] in errors
        else (label, str(len(members)), *[f"{r:.2f}" for r in np.min([ratios[m] for m in members], axis=0)])
        for label, members in folded({n: without_indices(errors.get(n, "")) for n in results}, not every_row)
    ]
    print_table([("lowest SQNR in dB", "count", *names), *lines], left=1)
    print(f"\n{len(ratios)} compared" + f", {len(errors)} could not be" * bool(errors))
    summary = [_extremes(name, {n: row[i] for n, row in ratios.items()}) for i, name in enumerate(names)]
    print_table([("format", "lowest in", "lowest", "median"), *summary], left=2)


def _extremes(format: str, ratios: dict[str, float]) -> tuple[str, ...]:
    """A NaN, from a matrix that is not finite, counts as the lowest."""
    ranked = sorted(ratios, key=lambda name: -math.inf if math.isnan(ratios[name]) else ratios[name])
    middle = [ratios[name] for name in ranked[(len(ranked) - 1) // 2 : len(ranked) // 2 + 1]]
    return format, ranked[0], f"{ratios[ranked[0]]:.2f}", f"{sum(middle) / len(middle):.2f}"


def _record(name: str, result: Any) -> dict[str, Any]:
    """JSON has no infinity, which is the ratio where there is no error."""
    if isinstance(result, str):
        return {"name": name, "error": result}
    rows = [row._asdict().items() for row in result]
    return {
        "name": name,
        "formats": [
            {k: v if isinstance(v, str) or math.isfinite(v) else None for k, v in row} for row in rows
        ],
    }
