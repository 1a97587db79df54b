"""The report that `compare` returns, as text and as HTML."""

import html
from typing import NamedTuple

_HEADINGS = ("format", "bits/value", "SQNR (dB)", "largest error", "clipped", "flushed to zero")


class Measurement(NamedTuple):
    format: str
    bits: float
    sqnr: float
    max_error: float
    clipped: float
    flushed: float


class Comparison(tuple[Measurement, ...]):
    """A Measurement for each format. `pandas.DataFrame(comparison)` takes it as it is."""

    def __repr__(self) -> str:
        rows = [_HEADINGS, *map(_cells, self)]
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(line("td", _cells(row)) for row in self)
        return f"<table><thead>{line('th', _HEADINGS)}</thead><tbody>{body}</tbody></table>"


def _cells(row: Measurement) -> tuple[str, ...]:
    figures = f"{row.bits:.2f} {row.sqnr:.2f} {row.max_error:.4g} {row.clipped:.2%} {row.flushed:.2%}"
    return " ".join(row.format.split()), *figures.split()
