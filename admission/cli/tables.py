"""Rows for a terminal."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from rich.console import Console
from rich.table import Table

from admission.bounds.findings import show


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Columns that no row fills are left out."""
    columns = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    table = Table(box=None, pad_edge=False)
    for key in columns:
        numeric = any(isinstance(row[key], int | float | Decimal) for row in rows)
        heading, wraps = key.replace("_", " "), key == "description"
        table.add_column(heading, justify="right" if numeric else "left", no_wrap=not wraps)
    for row in rows:
        table.add_row(*(_cell(row[key]) for key in columns))
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def _cell(value: str | float | Decimal | None) -> str:
    if isinstance(value, Decimal):
        return f"{value:f}"
    if value is None:
        return "-"
    if not isinstance(value, str):
        return show(value)
    # A user's name must not move the cursor or forge a row.
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in value)
