"""`numbafp4 quantize`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from numbafp4.checkpoints.export import Export
from numbafp4.cli.options import Device, check_device
from numbafp4.cli.terminal import AsJson, print_facts, progress_bar, readable_size


def quantize(
    model: Annotated[
        Path, typer.Argument(help="A transformers model's folder, with config.json and safetensors.")
    ],
    out: Annotated[Path, typer.Argument(help="The folder to make.")],
    format: Annotated[str, typer.Option(help="nvfp4, mxfp4 or mxfp8.")] = "nvfp4",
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
    """Write a compressed-tensors model that transformers loads.

    Embeddings, norms, routers and the head stay as they are, and so do rows that are not whole blocks.
    """
    export = Export(model, format, ignore or [], allow_experts)
    check_device(device)
    before, after = (sum(t.nbytes for t in tensors.values()) for tensors in (export.tensors, export.slots))
    with progress_bar("Quantising") as progress:
        task = progress.add_task("", total=before)
        left_out = export.write(out, overwrite, device, lambda size: progress.advance(task, size))
    if as_json:
        record = {"format": export.format.name, "quantized": export.chosen, "kept": export.kept}
        sizes = {"nbytes_before": before, "nbytes": after}
        print(json.dumps({"out": str(out), **record, **sizes, "left_out": left_out}, indent=1))
        return
    reasons = Counter(export.kept.values())
    print_facts(
        {
            "wrote": f"{out}: {readable_size(after)} from {readable_size(before)}",
            "quantised": f"{len(export.chosen)} weights to {export.format.name}",
            "kept": "; ".join(f"{count}: {reason}" for reason, count in reasons.items()) or "none",
        }
        | ({"left out": "; ".join(f"{name} ({why})" for name, why in left_out.items())} if left_out else {})
    )
