"""A body's bytes as a JSON object that is safe to read, and back again."""

import json
from codecs import BOM_UTF8
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import from_json

from admission.bounds.findings import Checks
from admission.bounds.json_text import check_structure
from admission.bounds.limits import Limits
from admission.dialects.fields import KNOWN, NUMERIC
from admission.request import Malformed

HALF_A_PAIR = "holds half of a surrogate pair, as when an emoji is cut in two"
# Plainer words for some of the parser's.
PROBLEMS = {
    "unexpected end of hex escape": HALF_A_PAIR,
    "lone leading surrogate in hex escape": HALF_A_PAIR,
    "invalid unicode code point": "is not UTF-8",
    "number out of range": "holds a number with too many digits",
}


class Document(NamedTuple):
    body: bytes
    fields: dict[str, Any]

    def has(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def rewritten(self, spellings: Mapping[str, str], values: Mapping[str, Any]) -> bytes:
        """The body with new values for some parameters, each under the caller's key for it."""
        changed = {spellings.get(name, name): value for name, value in values.items()}
        if self.fields.keys().isdisjoint(changed):
            # New keys alone leave the caller's own bytes as they are.
            start = memoryview(self.body)[: self.body.rindex(b"}")]
            return b"".join((start, b",", _dump(changed)[1:]))
        return _dump(self.fields | changed)


def parse(body: bytes, limits: Limits) -> Checks[Document | None]:
    """None if it nests too deeply."""
    if not (yield from check_structure("", body, limits)):
        return None
    body = body.removeprefix(BOM_UTF8)
    try:
        # It reads bytes. `json` first makes a string of them, which takes up to 4 times as much.
        fields = from_json(body, cache_strings="keys")
    except ValueError as error:
        raise _explained(body, str(error)) from error
    if not isinstance(fields, dict):
        raise Malformed("", "must be a JSON object")
    if b"NaN" in body or b"Infinity" in body:
        _refuse_constants(fields)
    return Document(body, fields)


def _explained(body: bytes, error: str) -> Malformed:
    problem, *_, line, _, column = error.rsplit(" ", 5)
    problem, field = PROBLEMS.get(problem, f"is not JSON: {problem}"), ""
    if problem == HALF_A_PAIR:
        # The field is the last of those that begin before it.
        offset = len(body) - len(body.split(b"\n", int(line) - 1)[-1]) + int(column)
        before = body[: body.rindex(b"\\u", 0, offset) + 1]
        with suppress(ValueError, TypeError):
            *_, field = from_json(before, allow_partial="trailing-strings")
    place = f"at line {line}, column {column}"
    return Malformed(field if str(field) in KNOWN else "", f"{problem}, {place}")


def _refuse_constants(fields: dict[str, Any]) -> None:
    """A NaN in a numeric field is left to that field's bound."""
    for key in (key for key in fields if key not in NUMERIC):
        try:
            json.dumps(fields[key], allow_nan=False)
        except ValueError as error:
            problem = "holds NaN or Infinity, which JSON does not allow"
            raise Malformed(key if key in KNOWN else "", problem) from error


def _dump(fields: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except ValueError as error:
        raise Malformed("", "holds a number that is too large, such as 1e400") from error
    return text.encode()
