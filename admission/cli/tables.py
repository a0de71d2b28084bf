"""Rows for a terminal. rich's own tables take seconds for the rows of a month's users."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import click
from rich.cells import cell_len

from admission.bounds.findings import printable, show

GAP = "  "


def table_lines(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Columns that no row fills are left out."""
    columns = []
    for key in rows[0]:
        if kinds := {type(row[key]) for row in rows} - {type(None)}:
            cells = [key.replace("_", " "), *(_cell(row[key]) for row in rows)]
            sizes = [len(each) if each.isascii() else cell_len(each) for each in cells]
            pads = [" " * (width - size) for width in [max(sizes)] for size in sizes]
            columns.append(map(str.__add__, *((cells, pads) if str in kinds else (pads, cells))))
    return (GAP.join(line).rstrip() for line in zip(*columns, strict=True))


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    lines = list(table_lines(rows))
    if "description" in rows[0] and sys.stdout.isatty():
        start, width = lines[0].index("description"), shutil.get_terminal_size().columns
        wrap = textwrap.TextWrapper(max(width, start + 30), subsequent_indent=" " * start)
        lines = list(map(wrap.fill, lines))
    click.echo("\n".join(lines))


def _cell(value: str | float | Decimal | None) -> str:
    if isinstance(value, str):
        # A user's name must not move the cursor or forge a row.
        return printable(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    return "-" if value is None else show(value)
