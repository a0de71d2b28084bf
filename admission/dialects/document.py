"""A body's bytes as a JSON object that is safe to read, and back again."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic_core import from_json

from admission.bounds.findings import Checks
from admission.bounds.json_text import check_structure
from admission.bounds.limits import Limits
from admission.dialects.fields import KNOWN, NUMERIC
from admission.request import Malformed

SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
SURROGATE_PAIR = re.compile(rb"\\u[dD][89abAB]..\\u[dD][c-fC-F]")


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
    try:
        # It reads bytes. `json` first makes a string of them, which takes up to 4 times as much.
        fields = from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError:
        fields = _parse_to_explain(body)
    if not isinstance(fields, dict):
        raise Malformed("", "must be a JSON object")
    return Document(body, fields)


def _parse_to_explain(body: bytes) -> Any:
    """Takes NaN and lone surrogates, so that a refusal can say which field holds one.

    A NaN in a numeric field is left to that field's bound, and a byte order mark is no fault.
    """
    constants: list[str] = []

    def note_constant(name: str) -> float:
        constants.append(name)
        return float(name)

    try:
        document = json.loads(body.decode("utf-8-sig"), parse_constant=note_constant)
    except UnicodeDecodeError as error:
        raise Malformed("", f"is not UTF-8, at byte {error.start}") from error
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise Malformed("", f"is not JSON: {problem} at character {error.pos}") from error
    except ValueError as error:
        raise Malformed("", "holds a number with too many digits") from error
    if not isinstance(document, dict):
        return document

    if SURROGATE.search(SURROGATE_PAIR.sub(b"", body.replace(b"\\\\", b"__"))):
        problem = "holds half of a surrogate pair, as when an emoji is cut in two"
        raise Malformed(_culprit(document, KNOWN, UnicodeEncodeError), problem)
    if constants and not _culprit(document, NUMERIC, ValueError):
        problem = "holds NaN or Infinity, which JSON does not allow"
        raise Malformed(_culprit(document, KNOWN, ValueError), problem)
    return document


def _dump(fields: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except ValueError as error:
        raise Malformed("", "holds a number that is too large, such as 1e400") from error
    return text.encode()


def _culprit(document: dict[str, Any], keys: Iterable[str], fault: type[ValueError]) -> str:
    for key in keys:
        try:
            json.dumps(
                document.get(key), ensure_ascii=False, allow_nan=fault is not ValueError
            ).encode()
        except fault:
            return key
    return ""
