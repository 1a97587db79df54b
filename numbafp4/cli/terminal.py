"""Printing to a terminal, where text from users' files must stay text."""

from collections.abc import Mapping

from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """One line, with control characters spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_facts(facts: Mapping[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, fact in facts.items():
        table.add_row(Text(name), Text(printable(fact)))
    Console().print(table)
