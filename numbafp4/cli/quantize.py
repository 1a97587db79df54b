"""`numbafp4 quantize`."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from numbafp4.checkpoints.export import Export
from numbafp4.checkpoints.hub import local_path
from numbafp4.checkpoints.quantizers import Given, Rounding
from numbafp4.cli.models import CONTEXT, text_tools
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
    method: Annotated[
        str, typer.Option(help="nearest; search, for better scales; or gptq, for better codes too.")
    ] = "nearest",
    recipe: Annotated[
        str | None,
        typer.Option(help="The rule for scales, such as four-over-six. search and gptq use search."),
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="A file of UTF-8 text, which helps the search and which gptq needs.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="The most of that text to use.")] = 8192,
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
    _check_method(method, recipe, calibration)
    export = Export(local_path(model, whole=True), format, ignore or [], allow_experts)
    before, after = (sum(t.nbytes for t in tensors.values()) for tensors in (export.tensors, export.slots))
    for warning in () if as_json else export.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    recipe = recipe or (export.style.recipe if method == "nearest" else "search")
    quantizer: Rounding | Given = Rounding(export.format, recipe, device)
    if calibration:
        export.check_output(out, overwrite)
        tools, selection = text_tools("calibrating"), export.selection
        windows = tools.windows_of(calibration, export.folder, tokens, CONTEXT)
        aliases = {name: set(selection.aliases(export.sources[name])) for name in export.chosen}
        loaded = tools.load(export.folder, device or "auto")
        weights = tools.calibrated_weights(
            loaded, set().union(*aliases.values()), export.format, method, recipe, windows
        )
        if missed := [name for name, own in aliases.items() if not own & weights.keys()]:
            raise ValueError(f"{missed[0]} is not a layer that text can calibrate here: name it in --ignore")
        quantizer = Given(selection, export.groups, weights)
    with progress_bar("Writing" if calibration else "Quantising") as progress:
        task = progress.add_task("", total=after)
        left_out = export.write(out, overwrite, quantizer, lambda size: progress.advance(task, size))
    if as_json:
        record = {
            "out": str(out),
            "format": export.format.name,
            "method": method,
            "recipe": recipe,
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


def _check_method(method: str, recipe: str | None, calibration: Path | None) -> None:
    if method not in ("nearest", "search", "gptq"):
        raise ValueError(f"--method must be nearest, search or gptq, not {method!r}")
    if method == "search" and recipe not in (None, "search"):
        raise ValueError(f"--method search chooses the scales itself, so it cannot have --recipe {recipe}")
    if method == "gptq" and not calibration:
        raise ValueError("--method gptq needs --calibration, a file of text like what the model will read")
    if method == "nearest" and calibration:
        raise ValueError("--calibration is for --method search or --method gptq")
