"""Changing the key file. Only the text of an entry is added or cut, so comments stay."""

import fcntl
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from admission.accounts.keys import Key, key_file, parse_keys
from admission.bounds.findings import printable
from admission.process.errors import SetupError

# A line that begins with a dash, and those below it that are indented further. Comments between
# them belong to the entry, and those after its last line don't.
ENTRY = re.compile(r"^( *)-(?=\s).*\n(?:(?:[ \t]*(?:#.*|\r)?\n)*\1 +[^\s#].*\n)*", re.MULTILINE)
# An anchor, an alias, or one of YAML's rarer ends of a line.
TANGLED = re.compile(r"\s[&*][\w-]|\r(?!\n)|[\x85\u2028\u2029]")


@contextmanager
def editing(path: Path) -> Iterator[list[Key]]:
    """Keys may be removed from the list or added at its end. No reader sees half of a change."""
    path = key_file(path).resolve()
    try:
        # The folder is locked, since the file itself is replaced.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            content = path.read_bytes() if path.exists() else b""
            try:
                before = parse_keys(content).keys
            except SetupError as error:
                raise SetupError(f"Bad key file {path}: {error}.") from error
            yield (after := list(before))
            text = _edited(content.decode(json.detect_encoding(content)), before, after)
            (draft := path.with_name(f".{path.name}.new")).write_bytes(text.encode())
            if path.exists():
                _copy_access(path, draft)
            draft.replace(path)
        finally:
            os.close(folder)
    except OSError as error:
        raise SetupError(f"Cannot change {path}: {error.strerror}.") from error


def _copy_access(path: Path, draft: Path) -> None:
    """A guard that could no longer read the file would keep its old keys."""
    shutil.copymode(path, draft)
    try:
        os.chown(draft, (old := path.stat()).st_uid, old.st_gid)
    except PermissionError:
        if not old.st_mode & stat.S_IROTH:
            draft.unlink()
            raise SetupError(f"Cannot keep the owner of {path}. Run this as that user.") from None


def _edited(text: str, before: tuple[Key, ...], after: list[Key]) -> str:
    text += "\n" * (not text.endswith("\n"))
    entries = list(ENTRY.finditer(text))
    if not (after and entries and len(entries) == len(before) and _entries_stand_alone(text)):
        comments = (f"{line}\n" for line in text.splitlines() if line.startswith("#"))
        return "".join((*comments, "version: 1\nkeys:\n", *(_entry(key, 0) for key in after)))
    kept, known = {key.id for key in after}, {key.id for key in before}
    end, indent = entries[-1].end(), len(entries[-1][1])
    added = (_entry(key, indent) for key in after if key.id not in known)
    text = "".join((text[:end], *added, text[end:]))
    for key, entry in zip(reversed(before), reversed(entries), strict=True):
        if key.id not in kept:
            text = text[: entry.start()] + text[entry.end() :]
    return text


def _entries_stand_alone(text: str) -> bool:
    """None refers to another, and none goes on past the lines that are taken for its own."""
    with suppress(SetupError):
        return not (TANGLED.search(text) or parse_keys(ENTRY.sub("", text).encode()).keys)
    return False


def _quoted(value: object) -> str:
    """As JSON, which YAML reads once all that can't be printed is escaped."""
    return printable(json.dumps(value, ensure_ascii=False))


def _entry(key: Key, indent: int) -> str:
    fields = key.model_dump(mode="json", exclude_none=True)
    lines = (f"{name}: {_quoted(value)}\n" for name, value in fields.items())
    return f"{' ' * indent}- " + f"{' ' * indent}  ".join(lines)
