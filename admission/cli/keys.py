"""`admission keys`."""

import fcntl
import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from ruamel.yaml import YAML

from admission.accounts.keys import KeySource, digest, key_file, new_key
from admission.accounts.plain_keys import read_folder
from admission.cli.options import setting
from admission.cli.tables import print_table
from admission.process.errors import SetupError

keys_option = setting("--keys", "The key file.", type=click.Path(path_type=Path), required=True)


@click.group()
def keys() -> None:
    """Add, list, revoke and import the API keys in a file. A running service follows it."""


@keys.command()
@click.argument("tenant")
@keys_option
@click.option("--user", help="Every request with this key is this user's.")
@click.option("--expires", metavar="DATE", help="Such as 2030-01-31, or with a time. In UTC.")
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
    with _editing(keys) as entries:
        entries.append(key.model_dump(mode="json", exclude_none=True))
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
    with _editing(keys) as entries:
        found = [e for e in entries if id_ == str(e["id"]) or digest(id_) == e["sha256"].lower()]
        if not found:
            # It may be a whole key, which must not be printed.
            raise SetupError(f"{keys} has no such key. `admission keys list` shows their ids.")
        entries.remove(found[0])


@keys.command("import")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@keys_option
def import_keys(folder: Path, keys: Path) -> None:
    """Add the plain keys in FOLDER, which has a file for each tenant with one key on each line.

    The keys stay the same, and the folder is left as it is.
    """
    told = []
    with _editing(keys) as entries:
        tenants = {entry["sha256"].lower(): str(entry["tenant"]) for entry in entries}
        for file, found in read_folder(folder):
            if found is None or file.resolve() == key_file(keys).resolve():
                told.append(f"{file.name}: left out, since it is no tenant's list of keys")
                continue
            new = [key for key in found if key.sha256 not in tenants]
            for key in found:
                if tenants.setdefault(key.sha256, key.tenant) != key.tenant:
                    raise SetupError(f"{file} has a key that is also {tenants[key.sha256]}'s.")
            entries.extend(key.model_dump(mode="json", exclude_none=True) for key in new)
            told.append(f"{file.name}: {len(new)} added, {len(found) - len(new)} there already")
        if not told:
            raise SetupError(f"{folder} has no files of keys.")
    click.echo("\n".join(told))


@contextmanager
def _editing(path: Path) -> Iterator[list[Any]]:
    """The file's entries. Its comments stay, and a reader never sees half of a change."""
    path, yaml = key_file(path).resolve(), YAML()
    try:
        # The folder is locked, since the file itself is replaced.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            document = None
            if path.exists():
                KeySource(path)
                document = yaml.load(path.read_bytes())
            document = document or {"version": 1}
            document["keys"] = document.get("keys") or []
            yield document["keys"]
            yaml.dump(document, content := io.BytesIO())
            (draft := path.with_name(f".{path.name}.new")).write_bytes(content.getvalue())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            os.close(folder)
    except OSError as error:
        raise SetupError(f"Cannot change {path}: {error.strerror}.") from error
