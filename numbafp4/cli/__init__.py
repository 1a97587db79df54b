"""The `numbafp4` command."""

import signal
import sys
from typing import Annotated

import typer

from numbafp4 import __version__
from numbafp4.cli import checkpoints, patch
from numbafp4.cli.demo import demo
from numbafp4.cli.evaluate import evaluate
from numbafp4.cli.generate import generate
from numbafp4.cli.info import info
from numbafp4.cli.quantize import quantize
from numbafp4.cli.selftest import selftest
from numbafp4.cli.terminal import printable
from numbafp4.cli.warm_up import warm_up

app = typer.Typer(
    help="FP8 and FP4 quantisation and matrix products.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command()(info)
app.command()(checkpoints.inspect)
app.command()(checkpoints.compare)
app.command()(quantize)
app.command()(evaluate)
app.command()(generate)
app.command()(selftest)
app.command()(warm_up)
app.add_typer(patch.app, name="patch")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"numbafp4 {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _stop(number: int, _: object) -> None:
    """Raise, so that unfinished output is removed. A closing terminal signals twice."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    for number in signal.Signals:
        # Windows has no SIGHUP, and nohup asks for it to be ignored.
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        app(prog_name="numbafp4")
    except (MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        sys.exit(f"error: {printable(str(error))}")
