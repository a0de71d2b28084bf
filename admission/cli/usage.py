"""`admission usage`."""

import csv
import json
import re
import sys
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

import click

from admission.accounts.budget import month_after
from admission.accounts.place import default_store
from admission.accounts.record import today
from admission.accounts.totals import StoreError, Totals, UsageKey, in_currency
from admission.cli.options import setting, usage_store
from admission.cli.tables import print_table
from admission.process.errors import SetupError

# A spreadsheet takes a cell that begins so for a formula, a number or a date.
NOT_TEXT = re.compile(r"\s*[=+\-@'\d]|[\t\r]")


def _month(_context: click.Context, _option: click.Parameter, value: str) -> date:
    this = today().replace(day=1)
    named = {"this": this, "last": (this - timedelta(1)).replace(day=1)}
    try:
        return named.get(value) or datetime.strptime(value, "%Y-%m").date()
    except ValueError:
        raise click.BadParameter("give YYYY-MM, this or last.") from None


def _columns(_context: click.Context, _option: click.Parameter, value: str) -> list[str]:
    columns = list(dict.fromkeys(value.lower().replace(",", " ").split()))
    if not columns or set(columns) - set(UsageKey._fields):
        raise click.BadParameter(f"give some of {','.join(UsageKey._fields)}.")
    return columns


@click.command()
@usage_store
@setting("--policy", "The guard's policy, to find its record.", type=click.Path(path_type=Path))
@click.option("--month", default="this", callback=_month, help="YYYY-MM, this or last. In UTC.")
@click.option("--by", default="tenant", callback=_columns, help="Any of tenant,user,model,day.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV instead of a table.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def usage(
    usage_store: str | None,
    policy: Path | None,
    month: date,
    by: list[str],
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show the requests that were served in a month, and their tokens. Needs no server.

    The prompt tokens include the cached ones. `timed` counts the requests that were held to a
    target, and `on_time` those that met it.
    """
    # Imported here so that the other commands start quickly.
    from admission.accounts.store import UsageStore

    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    store = UsageStore(usage_store or str(default_store(policy)))
    if store.file and not store.file.is_file():
        fix = "Give the service's own --policy or --usage-store."
        raise SetupError(f"There is no file {store.file}. {fix}")
    try:
        found = store.report(month, month_after(month), by)
    except StoreError as error:
        raise SetupError(f"Cannot read the usage store: {error}.") from error
    finally:
        store.close()
    rows = [row | ({"day": row["day"].isoformat()} if "day" in row else {}) for row in found]
    rows = [row | {"engine_seconds": round(row["engine_seconds"], 3)} for row in rows]
    rows = [row | {"cost": in_currency(row["cost"])} for row in rows]
    if as_json:
        click.echo(json.dumps(rows, indent=2, default=float))
    elif as_csv:
        writer = csv.DictWriter(sys.stdout, [*by, *Totals._fields])
        writer.writeheader()
        writer.writerows(map(_as_text, rows))
    elif rows:
        print_table(rows)
    else:
        click.echo(f"Nothing was used in {month:%Y-%m}.")


def _as_text(row: dict[str, Any]) -> dict[str, Any]:
    names = (key for key in ("tenant", "user", "model") if NOT_TEXT.match(row.get(key, "")))
    return row | {"cost": f"{row['cost']:f}"} | {key: f"'{row[key]}" for key in names}
