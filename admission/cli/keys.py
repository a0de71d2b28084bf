"""`admission keys`."""

import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click

from admission.accounts.key_editing import editing
from admission.accounts.keys import KeySource, digest, key_file, new_key
from admission.accounts.plain_keys import read_folder
from admission.cli.options import setting
from admission.cli.tables import print_table
from admission.policy.amounts import duration
from admission.process.errors import SetupError

keys_option = setting("--keys", "The key file.", type=click.Path(path_type=Path), required=True)


@click.group()
def keys() -> None:
    """Add, list, revoke and import the API keys in a file. A running service follows it."""


def _moment(_context: click.Context, _option: click.Parameter, value: str | None) -> object:
    """A duration counts from now. Anything else is left to be read as a date."""
    if not (value and re.fullmatch(r"([\d.]+\s*[A-Za-z]+\s*)+", value)):
        return value
    if re.fullmatch(r"[\d.]+\s*[mM]", value):
        raise click.BadParameter(f"{value} is ambiguous, as minutes or months. Write 30min or 90d.")
    try:
        return datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=duration(value))
    except (ValueError, OverflowError):
        raise click.BadParameter("give a date, or a duration such as 12h or 90d.") from None


@keys.command()
@click.argument("tenant")
@keys_option
@click.option("--user", help="Every request with this key is this user's.")
@click.option("--expires", callback=_moment, help="Such as 90d, or 2030-01-31 in UTC.")
@click.option("--gateway", is_flag=True, help="Its requests name their tenant and user in headers.")
@click.option("--tenant-header", metavar="NAME", help="A gateway's. x-tenant if unset.")
@click.option("--user-header", metavar="NAME", help="A gateway's. x-user if unset.")
def add(
    keys: Path, gateway: bool, tenant_header: str | None, user_header: str | None, **fields: Any
) -> None:
    """Make a key for TENANT, and print it. It is not stored, so it can't be shown again."""
    headers = {"tenant_header": tenant_header, "user_header": user_header}
    secret, key = new_key(**fields, gateway=headers if gateway or any(headers.values()) else None)
    if key.expired:
        raise SetupError(f"--expires is in the past: {key.expires}.")
    with editing(keys) as entries:
        entries.append(key)
    click.echo(secret)


@keys.command("list")
@keys_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def list_keys(keys: Path, as_json: bool) -> None:
    """Show each key's id and owner."""
    rows = [
        key.model_dump(mode="json", exclude={"sha256"}) for key in KeySource(keys).current.values()
    ]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif rows:
        print_table(
            [
                row | {"gateway": row["gateway"] and ", ".join(row["gateway"].values())}
                for row in rows
            ]
        )


@keys.command()
@click.argument("id_", metavar="ID")
@keys_option
def revoke(id_: str, keys: Path) -> None:
    """Remove the key that has this ID, or that is ID. Replies that are under way go on."""
    with editing(keys) as entries:
        hashed = digest(id_)
        found = [n for n, key in enumerate(entries) if id_ == key.id or hashed == key.sha256]
        if not found:
            # It may be a whole key, which must not be printed.
            raise SetupError(f"{keys} has no such key. `admission keys list` shows their ids.")
        del entries[found[0]]


@keys.command("import")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@keys_option
def import_keys(folder: Path, keys: Path) -> None:
    """Add the plain keys in FOLDER, which has a file for each tenant with one key on each line.

    The keys stay the same, and the folder is left as it is.
    """
    told = []
    with editing(keys) as entries:
        tenants = {key.sha256: key.tenant for key in entries}
        for file, found in read_folder(folder):
            if found is None or file.resolve() == key_file(keys).resolve():
                told.append(f"{file.name}: left out, since it is no tenant's list of keys")
                continue
            new = [key for key in found if key.sha256 not in tenants]
            for key in found:
                if tenants.setdefault(key.sha256, key.tenant) != key.tenant:
                    raise SetupError(f"{file} has a key that is also {tenants[key.sha256]}'s.")
            entries.extend(new)
            told.append(f"{file.name}: {len(new)} added, {len(found) - len(new)} there already")
        if not told:
            raise SetupError(f"{folder} has no files of keys.")
    click.echo("\n".join(told))
