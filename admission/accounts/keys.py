"""The key file: who each API key belongs to. It holds hashes, and never a key.

A folder, as Kubernetes mounts a Secret, may hold that file as keys.yaml. Nothing else is read.
"""

import hashlib
import secrets
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, StringConstraints, field_validator

from admission.policy.documents import Section, load_yaml, validate
from admission.process.errors import SetupError
from admission.process.reloading import Reloaded

ID_CHARACTERS = 12
NAME_IN_FOLDER = "keys.yaml"

HeaderName = Annotated[str, StringConstraints(to_lower=True, pattern=r"^[A-Za-z0-9_-]+$")]


def _moment(written: object) -> object:
    """A date alone means its start. A number would be taken for seconds since 1970."""
    if str(written).isdecimal():
        raise ValueError("must be a date, such as 2030-01-31")
    return datetime.combine(written, time()) if type(written) is date else written


Moment = Annotated[datetime, BeforeValidator(_moment)]


class Gateway(Section):
    """The headers in which a gateway names each request's tenant and user."""

    tenant_header: HeaderName = "x-tenant"
    user_header: HeaderName = "x-user"


class Key(Section):
    id: str
    # A key has 192 random bits, so a fast hash is as good as a slow one.
    sha256: Annotated[str, StringConstraints(to_lower=True, pattern=r"^[0-9a-fA-F]{64}$")]
    tenant: Annotated[str, StringConstraints(min_length=1)]
    user: str | None = None
    expires: Moment | None = None
    gateway: Gateway | None = None

    @field_validator("expires")
    @classmethod
    def _in_utc_by_default(cls, at: datetime) -> datetime:
        return at if at.tzinfo else at.replace(tzinfo=UTC)

    @property
    def expired(self) -> bool:
        return bool(self.expires and self.expires <= datetime.now(UTC))


class KeyFile(Section):
    version: Literal[1] = 1
    keys: tuple[Key, ...] = ()

    @field_validator("keys")
    @classmethod
    def _each_once(cls, keys: tuple[Key, ...]) -> tuple[Key, ...]:
        # Otherwise revoking one entry would leave its key working.
        if len({key.id for key in keys}) < len(keys) or len({k.sha256 for k in keys}) < len(keys):
            raise ValueError("two entries have the same id or hash")
        return keys


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def new_key(**fields: Any) -> tuple[str, Key]:
    """The secret, and its entry. Raises SetupError."""
    secret = f"sk-{secrets.token_hex(24)}"
    entry = {"id": secret[:ID_CHARACTERS], "sha256": digest(secret), **fields}
    return secret, validate(Key, entry)


def parse_keys(content: bytes) -> KeyFile:
    return validate(KeyFile, load_yaml(content), content)


def key_file(path: Path) -> Path:
    return path / NAME_IN_FOLDER if path.is_dir() else path


def other_files(folder: Path) -> list[Path]:
    """Without Kubernetes' own folders, and an editor's backups."""
    files = (each for each in sorted(folder.glob("[!.]*")) if each.is_file())
    return [each for each in files if each.name != NAME_IN_FOLDER and each.name[-1] != "~"]


class KeySource(Reloaded[Mapping[str, Key]]):
    """The keys in force, by their hashes."""

    kind = "key file"
    # A script that adds key after key must not hold a revocation up.
    most_polls = 7

    def __init__(self, path: Path) -> None:
        if path.is_dir() and not (path / NAME_IN_FOLDER).exists():
            raise SetupError(
                f"The folder {path} has no {NAME_IN_FOLDER}. If it holds plain keys, run "
                f"`admission keys import {path} --keys {path / NAME_IN_FOLDER}`."
            )
        super().__init__(key_file(path))

    def build(self, content: bytes) -> Mapping[str, Key]:
        return {key.sha256: key for key in parse_keys(content).keys}

    def describe_change(self, before: Mapping[str, Key]) -> str:
        now = self.current.keys()
        return f"({len(now - before.keys())} added, {len(before.keys() - now)} revoked)."
