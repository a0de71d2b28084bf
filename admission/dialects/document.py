"""A body's bytes as a JSON object that is safe to read, and back again."""

import json
import re
from array import array
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from admission.bounds.findings import Checks, Reading
from admission.bounds.limits import Limits
from admission.bounds.request import Malformed
from admission.dialects.fields import KNOWN, NUMERIC
from admission.v1 import verdict_pb2 as pb

NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
SURROGATE_PAIR = re.compile(rb"\\u[dD][89abAB]..\\u[dD][c-fC-F]")


class Document(NamedTuple):
    body: bytes
    fields: dict[str, Any]

    def rewritten(self, spellings: Mapping[str, str], values: Mapping[str, Any]) -> bytes:
        """The body with new values for some parameters, each under the caller's key for it."""
        changed = {spellings.get(name, name): value for name, value in values.items()}
        if self.fields.keys().isdisjoint(changed):
            # New keys alone leave the caller's own bytes as they are.
            start = memoryview(self.body)[: self.body.rindex(b"}")]
            return b"".join((start, b",", _dump(changed)[1:]))
        return _dump(self.fields | changed)


def parse(body: bytes, limits: Limits) -> Checks[Document | None]:
    """None if it nests too deeply.

    The parser takes NaN and lone surrogates, so that a refusal can say which
    field holds one. A NaN in a numeric field is left to that field's bound.
    """
    # With escaped backslashes and quotes gone, each one that is left means what it seems to.
    plain = body.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in body else body
    says = "The body nests {observed} levels deep, but at most {limit} are allowed."
    yield Reading(pb.BOUND_JSON_DEPTH, "", depth := _depth(plain), says)
    if depth > limits.of(pb.BOUND_JSON_DEPTH):
        return None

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
        raise Malformed("", "must be a JSON object")

    if b"\\" in plain and SURROGATE.search(SURROGATE_PAIR.sub(b"", plain)):
        problem = "holds half of a surrogate pair, as when an emoji is cut in two"
        raise Malformed(_culprit(document, KNOWN, UnicodeEncodeError), problem)
    if constants and not _culprit(document, NUMERIC, ValueError):
        problem = "holds NaN or Infinity, which JSON does not allow"
        raise Malformed(_culprit(document, KNOWN, ValueError), problem)
    return Document(body, document)


def _dump(fields: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except ValueError as error:
        raise Malformed("", "holds a number that is too large, such as 1e400") from error
    return text.encode()


def _depth(plain: bytes) -> int:
    # Two quotes side by side can go whether they are one string's or two strings'.
    marks = plain.translate(None, NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2]).translate(DEPTH_STEPS)
    return max(accumulate(array("b", brackets)), default=0)


def _culprit(document: dict[str, Any], keys: Iterable[str], fault: type[ValueError]) -> str:
    for key in keys:
        try:
            json.dumps(
                document.get(key), ensure_ascii=False, allow_nan=fault is not ValueError
            ).encode()
        except fault:
            return key
    return ""
