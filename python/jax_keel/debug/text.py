"""A report as text of a fixed width."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jax_keel.debug.tables import Table, headline, tables

if TYPE_CHECKING:
    from jax_keel.debug.report import Report

WIDTH = 120
_GAP, _INDENT = "  ", " " * 6


def text(report: Report) -> str:
    lines = textwrap.wrap(_printable(f"{report.name}: {headline(report)}"), WIDTH, subsequent_indent=_GAP)
    for table in tables(report):
        lines += ["", table.title, *_lines(table)]
    return "\n".join(lines)


def _printable(cell: str) -> str:
    return cell if cell.isprintable() else ascii(cell)


def _lines(table: Table) -> Iterator[str]:
    """The columns that do not fit go below their row, each after its name."""
    header, *rows = cells = [list(map(_printable, row)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    count = max(n for n in range(len(widths) + 1) if sum(widths[:n]) + n * len(_GAP) <= WIDTH)
    for row in (header, *rows):
        padded = (x.rjust(widths[n]) if n in table.numeric else x.ljust(widths[n]) for n, x in enumerate(row[:count]))
        yield "".join(_GAP + cell for cell in padded).rstrip()
        if row is not header:
            rest = "; ".join(f"{name}: {cell}" for name, cell in zip(header[count:], row[count:], strict=True) if cell)
            yield from textwrap.wrap(rest, WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
