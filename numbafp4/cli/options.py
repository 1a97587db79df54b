"""Options that several commands take."""

from typing import Annotated

import typer

from numbafp4.runtime.devices import open_queue, parse_device

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. The default is the CPU.")]


def check_device(device: str | None) -> None:
    if device is not None and (gpu := parse_device(device)) is not None:
        open_queue(gpu).close()
