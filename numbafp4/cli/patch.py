"""`numbafp4 patch`: list and rewrite the narrow-float instructions of a cubin."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import numbafp4_patch as patcher
from numbafp4.checkpoints.files import whole_file
from numbafp4.cli.terminal import AsJson, printable

_MOST_BYTES = 1 << 30

app = typer.Typer(help="List and rewrite the narrow-float instructions of a cubin.", no_args_is_help=True)

File = Annotated[Path, typer.Argument(help="A cubin from any compiler.")]
Pairs = list[str] | None


def _formats_option(name: str, help: str) -> Any:
    return typer.Option(f"--{name}", metavar="OLD:NEW", help=help)


@app.command("list")
def list_instructions(file: File, as_json: AsJson = False) -> None:
    """Show each FP8, FP6 and FP4 multiply and convert: its kernel, offset, opcode and formats."""
    cubin = _read(file)
    instructions, architecture = patcher.list_instructions(cubin), patcher.architecture_of(cubin)
    if as_json:
        print(json.dumps({"architecture": architecture, "instructions": _records(instructions)}, indent=1))
        return
    for instruction in instructions:
        print(_located(instruction))
    print(f"narrow-float instructions for {architecture}: {len(instructions)}")


@app.command()
def apply(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where the patched copy goes.")],
    a: Annotated[Pairs, _formats_option("a", "The A operand of multiplies, such as e5m2:e3m4.")] = None,
    b: Annotated[Pairs, _formats_option("b", "Their B operand.")] = None,
    scales: Annotated[Pairs, _formats_option("scales", "The scales of OMMA: e4m3 or e8m0.")] = None,
    destination: Annotated[Pairs, _formats_option("destination", "What converts encode to.")] = None,
    source: Annotated[Pairs, _formats_option("source", "What converts decode from.")] = None,
    kernel: Annotated[list[str] | None, typer.Option(help="Patch only this kernel. May be repeated.")] = None,
    opcode: Annotated[str | None, typer.Option(help="Patch only QMMA, QMMA.SF, OMMA.SF or F2FP.")] = None,
    marked: Annotated[
        bool,
        typer.Option("--marked", help="Change only the destinations of .relu converts, and clear .relu."),
    ] = False,
    any_architecture: Annotated[
        bool,
        typer.Option(
            "--any-architecture", help="Allow e4m3 and e5m2 converts to swap outside sm_120a and sm_121a."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a copy of a cubin for sm_120a or sm_121a in which instructions have other formats."""
    if marked and not destination:
        raise ValueError("--marked needs --destination")
    given = {"a": a, "b": b, "scales": scales, "destination": destination, "source": source}
    rewrites = [
        patcher.Rewrite(
            operand, *_split(operand, pair), opcode=opcode, marked=marked and operand == "destination"
        )
        for operand, pairs in given.items()
        for pair in pairs or []
    ]
    if not rewrites:
        raise ValueError(f"give at least one of {', '.join(f'--{operand}' for operand in given)}")
    original = _read(file)
    if output.exists() and output.samefile(file):
        raise ValueError(f"the output {output} is the input, which is never changed")
    cubin, changes = patcher.patch(original, rewrites, kernels=kernel, any_architecture=any_architecture)
    with whole_file(output) as draft:
        draft.write(cubin)
    if as_json:
        print(json.dumps({"changes": _records(changes)}, indent=1))
        return
    for change in changes:
        print(f"{_located(change.before)}  ->  {change.after}")
    print(f"instructions changed in {printable(str(output))}: {len(changes)}")


def _records(items: list[Any]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(item) for item in items]


def _located(instruction: patcher.Instruction) -> str:
    return f"{printable(instruction.kernel)}  {instruction.offset:#06x}  {instruction}"


def _split(operand: str, pair: str) -> tuple[str, str]:
    old, colon, new = pair.lower().partition(":")
    if not colon:
        raise ValueError(f"--{operand} takes OLD:NEW, such as e5m2:e3m4, not {pair!r}")
    return old, new


def _read(file: Path) -> bytes:
    if file.stat().st_size > _MOST_BYTES or not file.is_file():
        raise ValueError(f"{file} is not a cubin: it must be a regular file of at most 1 GiB")
    return file.read_bytes()
