"""Changing the key file. Only the text of an entry is added or cut, so comments stay."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from yaml import Node, ScalarNode

from admission.accounts.keys import Key, KeyFile, key_file
from admission.policy.documents import compose, plain, validate
from admission.process.errors import SetupError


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
                before = validate(KeyFile, plain(root := compose(content)), content).keys
            except SetupError as error:
                raise SetupError(f"Bad key file {path}: {error}.") from error
            yield (after := list(before))
            text = _edited(content.decode(json.detect_encoding(content)), root, before, after)
            (draft := path.with_name(f".{path.name}.new")).write_bytes(text.encode())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            os.close(folder)
    except OSError as error:
        raise SetupError(f"Cannot change {path}: {error.strerror}.") from error


def _edited(text: str, root: Any, before: tuple[Key, ...], after: list[Key]) -> str:
    pairs = root.value if root and not isinstance(root, ScalarNode) else []
    name, listed = next(((k, v) for k, v in pairs if k.value == "keys"), (None, None))
    if (
        not (name and listed and before and after)
        or listed.flow_style
        or re.search(r"\s[&*]\w", text)
    ):
        # No entry has lines that are its own alone, so all are written anew.
        comments = re.findall(r"^#.*\n", text, re.MULTILINE)
        return "".join((*comments, "version: 1\nkeys:\n", *(_entry(key, 0) for key in after)))
    kept, known = {key.id for key in after}, {key.id for key in before}
    text += "\n" * (not text.endswith("\n"))
    end = _end_of(listed, text)
    added = (_entry(key, listed.start_mark.column) for key in after if key.id not in known)
    text = "".join((text[:end], *added, text[end:]))
    for key, node in reversed(list(zip(before, listed.value, strict=True))):
        if key.id not in kept:
            dash = "\n" + " " * listed.start_mark.column + "-"
            text = (
                text[: text.rindex(dash, 0, node.start_mark.index) + 1]
                + text[_end_of(node, text) :]
            )
    return text


def _end_of(node: Node, text: str) -> int:
    """The end of its last line. The end that the parser gives lies past any comments below."""
    while not (isinstance(node, ScalarNode) or getattr(node, "flow_style", False)):
        node = node.value[-1] if isinstance(node.value[-1], Node) else node.value[-1][1]
    return text.index("\n", node.end_mark.index - 1) + 1


def _entry(key: Key, indent: int) -> str:
    fields = key.model_dump(mode="json", exclude_none=True)
    lines = (f"{name}: {json.dumps(value, ensure_ascii=False)}\n" for name, value in fields.items())
    return f"{' ' * indent}- " + f"{' ' * indent}  ".join(lines)
