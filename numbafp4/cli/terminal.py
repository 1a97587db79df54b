"""Printing to a terminal, where text from users' files must stay text."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def printable(text: str) -> str:
    """Return one line, with control characters spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_facts(facts: Mapping[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, fact in facts.items():
        table.add_row(Text(name), Text(printable(fact)))
    Console().print(table)


def print_table(rows: Sequence[Sequence[str]], left: int) -> None:
    """The first `left` columns are text and the others numbers. A short row's last cell runs on."""
    cells = [[printable(cell) for cell in row] for row in rows]
    columns = max(map(len, cells))
    widths = [
        max(len(row[i]) for row in cells if len(row) == columns or i < len(row) - 1) for i in range(columns)
    ]
    for row in cells:
        padded = (
            cell.ljust(w) if i < left else cell.rjust(w)
            for i, (cell, w) in enumerate(zip(row, widths, strict=False))
        )
        print("  ".join(padded).rstrip())


def readable_size(nbytes: int) -> str:
    return decimal(nbytes).replace(" bytes", " B").replace(" byte", " B")
