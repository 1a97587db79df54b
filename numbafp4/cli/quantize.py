"""`numbafp4 quantize`."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from numbafp4.checkpoints.export import Export
from numbafp4.checkpoints.hub import local_path
from numbafp4.cli.options import Device, check_device
from numbafp4.cli.terminal import AsJson, print_facts, printable, readable_size
from numbafp4.progress import progress_bar


def quantize(
    model: Annotated[
        str,
        typer.Argument(help="A Hugging Face model's id, or its folder with config.json and safetensors."),
    ],
    out: Annotated[Path, typer.Argument(help="The folder to make.")],
    format: Annotated[
        str | None, typer.Option(help="nvfp4, mxfp4 or mxfp8. The default is nvfp4, but mxfp4 for GPT-OSS.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            help="Also leave these modules alone, such as down_proj or 'layers.0'. May be repeated."
        ),
    ] = None,
    allow_experts: Annotated[
        bool,
        typer.Option("--allow-experts", help="Write experts in nvfp4 or mxfp8, which transformers misreads."),
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model in OUT, once the new one is whole.")
    ] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Write a quantised model that transformers loads, or warn that it will not.

    Embeddings, norms, routers and the head stay as they are, and so do rows that are not whole blocks.
    """
    check_device(device)
    export = Export(local_path(model, whole=True), format, ignore or [], allow_experts)
    before, after = (sum(t.nbytes for t in tensors.values()) for tensors in (export.tensors, export.slots))
    for warning in () if as_json else export.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    with progress_bar("Quantising") as progress:
        task = progress.add_task("", total=after)
        left_out = export.write(out, overwrite, device, lambda size: progress.advance(task, size))
    if as_json:
        record = {
            "out": str(out),
            "format": export.format.name,
            "quantized": export.chosen,
            "kept": export.kept,
            "nbytes_before": before,
            "nbytes": after,
            "left_out": left_out,
            "warnings": export.warnings,
            "notes": export.notes,
        }
        print(json.dumps(record, indent=1))
        return
    facts = {
        "wrote": f"{out}: {readable_size(after)} from {readable_size(before)}",
        "quantised": f"{len(export.chosen)} weights to {export.format.name}",
        "kept": "; ".join(f"{count}: {why}" for why, count in Counter(export.kept.values()).items())
        or "none",
        "left out": "; ".join(f"{name} ({why})" for name, why in left_out.items()),
        "notes": "; ".join(export.notes),
    }
    print_facts({name: fact for name, fact in facts.items() if fact})
