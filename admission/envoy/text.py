"""A configuration as YAML.

People and start.sh edit the result by its text, so its layout must not change with the version
of a library. Short collections of scalars take one line, and all else is in block style.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from admission.envoy.parts import Config

WIDTH = 100
# What YAML reads as a string without quotes: a word or a path, a duration, or an IPv4 address.
PLAIN = re.compile(r"[A-Za-z/][A-Za-z0-9_./-]*|[0-9.]+s|[0-9]+(\.[0-9]+){3}")
KEYWORDS = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}


def as_yaml(config: Config) -> str:
    return "".join(f"{line}\n" for line in _block(config, ""))


def _block(value: Config | list[Any], indent: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _member(f"{indent}{_scalar(key)}:", item, f"{indent}  ")
        return
    for item in value:
        head, inside = f"{indent}-", f"{indent}  "
        if isinstance(item, dict) and (len(item) == 1 or not _one_line(head, item)):
            first, *others = _block(item, inside)
            yield from (f"{head} {first.lstrip()}", *others)
        else:
            yield from _member(head, item, inside)


def _member(head: str, value: Any, indent: str) -> Iterator[str]:
    if isinstance(value, str) and value.endswith("\n") and not value[0].isspace():
        yield f"{head} |"
        yield from (indent + line if line else "" for line in value.splitlines())
    elif line := _one_line(head, value):
        yield line
    else:
        yield head
        yield from _block(value, indent)


def _one_line(head: str, value: Any) -> str | None:
    if not isinstance(value, dict | list):
        return f"{head} {_scalar(value)}"
    items = value.values() if isinstance(value, dict) else value
    if any(isinstance(item, dict | list) for item in items):
        return None
    if isinstance(value, dict):
        members = ", ".join(f"{_scalar(key)}: {_scalar(item)}" for key, item in value.items())
        line = f"{head} {{{members}}}"
    else:
        line = f"{head} [{', '.join(map(_scalar, value))}]"
    return line if len(line) <= WIDTH or not value else None


def _scalar(value: object) -> str:
    if isinstance(value, str) and PLAIN.fullmatch(value) and value.lower() not in KEYWORDS:
        return value
    return json.dumps(value, ensure_ascii=False)
