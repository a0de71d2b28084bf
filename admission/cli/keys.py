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

from admission.cli.options import setting
from admission.cli.tables import print_table
from admission.errors import SetupError
from admission.policy.keys import NAME_IN_FOLDER, KeySource, digest, new_key

key_file = setting("--keys", "The key file.", type=click.Path(path_type=Path), required=True)


@click.group()
def keys() -> None:
    """Add, list and revoke the API keys in a file. A running service follows it."""


@keys.command()
@click.argument("tenant")
@key_file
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
@key_file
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
@key_file
def revoke(id_: str, keys: Path) -> None:
    """Remove the key that has this ID, or that is ID. Replies that are under way go on."""
    for key in KeySource(keys).current.values() if keys.is_dir() else ():
        if key.sha256.startswith(key.id) and key.id in (id_, digest(id_)[: len(key.id)]):
            raise SetupError(f"That key is a line of {keys / key.tenant}. Delete it there.")
    with _editing(keys) as entries:
        found = [e for e in entries if id_ == str(e["id"]) or digest(id_) == e["sha256"].lower()]
        if not found:
            # It may be a whole key, which must not be printed.
            raise SetupError(f"{keys} has no such key. `admission keys list` shows their ids.")
        entries.remove(found[0])


@contextmanager
def _editing(path: Path) -> Iterator[list[Any]]:
    """The file's entries. Its comments stay, and a reader never sees half of a change."""
    path, yaml = (path / NAME_IN_FOLDER if path.is_dir() else path).resolve(), YAML()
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
