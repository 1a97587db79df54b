"""`numbafp4 inspect` and `compare`."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import numbafp4 as nf
from numbafp4.checkpoints.checkpoint import Row
from numbafp4.cli.options import Device, check_device
from numbafp4.cli.terminal import AsJson, print_table, progress_bar, readable_size
from numbafp4.formats import BLOCK_FORMATS

CheckpointPath = Annotated[
    Path, typer.Argument(help="A folder, a .safetensors file, an index or a .gguf file.")
]

_MATRIX_FORMATS = (*BLOCK_FORMATS, "bfloat16", "float16", "float32", "float64")


def holds_matrices(row: Row) -> bool:
    summary = row.summary
    return (
        summary is not None
        and summary.format in _MATRIX_FORMATS
        and len(summary.shape) > 1
        and summary.nbytes > 0
    )


def inspect(path: CheckpointPath, as_json: AsJson = False) -> None:
    """List a checkpoint's tensors with their formats, shapes and sizes, and say why any cannot be read."""
    rows = list(nf.open_checkpoint(path)._rows())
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
    print_table([("tensor", "format", "shape", "size"), *map(_cells, rows)], left=3)
    shares = [f"{readable_size(size)} of {format}" for format, size in sizes.most_common()]
    shares += [f"{count} unreadable"] if (count := sum(not row.summary for row in rows)) else []
    print(f"\n{len(rows)} tensors, {readable_size(sizes.total())}: {', '.join(shares)}")


def _cells(row: Row) -> tuple[str, ...]:
    if row.summary is None:
        return row.name, f"unreadable: {row.error}"
    format, shape, nbytes = row.summary
    return row.name, format, " x ".join(map(str, shape)) or "scalar", readable_size(nbytes)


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
) -> None:
    """Show what each format would cost each matrix, as a signal-to-noise ratio in decibels: higher is better.

    Weights that are quantised already are decoded first. --json has the other measures too.
    """
    given = ",".join([*(formats or []), *(more_formats or [])]).replace(",", " ").split() or [
        "mxfp4",
        "nvfp4",
        "mxfp8",
    ]
    names, checkpoint = (
        list(dict.fromkeys(nf.get_format(name).name for name in given)),
        nf.open_checkpoint(path),
    )
    check_device(device)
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
    lines = [
        (name, result) if isinstance(result, str) else (name, *[f"{row.sqnr:.2f}" for row in result])
        for name, result in results.items()
    ]
    print_table([("SQNR in dB", *names), *lines], left=1)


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
