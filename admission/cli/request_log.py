"""Reading recorded requests: one JSON body, or JSON Lines or an array in any of three shapes."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from admission.bounds.table import TRANSPORT_BYTES
from admission.bounds.validation import Submission
from admission.dialects.table import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    MESSAGES,
    RESPONSES,
    Dialect,
    dialect_of,
)

OPENS_AN_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*([{\]]|$)")
ONLY_IN_MESSAGES = {"system", "stop_sequences", "output_config"}
ONLY_IN_RESPONSES = {"instructions", "max_output_tokens", "tools", "text", "reasoning", "stream"}


class Entry(NamedTuple):
    # In an array, the position.
    line: int
    # None for a request to a path that no dialect knows.
    submission: Submission | None
    tenant: str = ""
    method: str = "POST"
    path: str = ""


def read_log(file: BinaryIO) -> Iterator[Entry]:
    """Holds one line at a time. A line that isn't JSON goes to the decoder, which says why."""
    lines: Iterator[tuple[int, bytes]] = enumerate(file, start=1)
    number, first = next(((n, line) for n, line in lines if not _blank(line)), (0, b""))
    if not first:
        return
    head: Iterable[bytes] = [first]
    if OPENS_AN_ARRAY.match(first):
        rest = file.read()
        if isinstance(records := _parse(first + rest), list):
            for position, record in enumerate(records, start=1):
                yield _entry(position, _as_sent(record), record)
            return
        if not isinstance(_parse(io.BytesIO(rest.lstrip()).readline()), dict):
            # It is an array that is broken, and the decoder says where.
            yield _entry(number, first + rest, None)
            return
        head = chain(head, io.BytesIO(rest))
    elif _parse(first) is None:
        # Either one body that spans many lines, or a log whose first line is bad.
        rest = file.read(TRANSPORT_BYTES) + file.readline()
        whole, second = _parse(first + rest), _parse(io.BytesIO(rest.lstrip()).readline())
        if whole is not None or (first.rstrip().endswith(b"{") and not isinstance(second, dict)):
            yield _entry(number, first + rest, whole)
            return
        head = chain(head, io.BytesIO(rest))
    for line_number, line in enumerate(chain(head, file), start=number):
        if not _blank(line):
            yield _entry(line_number, line.rstrip(b"\r\n"), _parse(line))


def _blank(line: bytes) -> bool:
    return not line.decode("utf-8-sig", "replace").strip()


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None


def _entry(line: int, text: bytes, record: Any) -> Entry:
    if not isinstance(record, dict):
        return Entry(line, COMPLETIONS.submission(text))
    if "body" not in record or "prompt" in record or "messages" in record:
        return Entry(line, _dialect_by_shape(record).submission(text))

    # {"path", "body"} or a batch file's {"url", "body"}. Access logs hold the body as a string.
    body, path, tenant = (
        record["body"],
        record.get("path") or record.get("url"),
        record.get("tenant"),
    )
    wire = _as_sent(body)
    if isinstance(path, str):
        dialect = dialect_of(path)
        submission = dialect.submission(wire) if dialect else None
    else:
        submission = _entry(line, wire, _parse(wire)).submission
    method = str(record.get("method") or ("POST" if body or submission else "GET"))
    tenant, path = (each if isinstance(each, str) else "" for each in (tenant, path))
    return Entry(line, submission, tenant, method, path)


def _as_sent(body: Any) -> bytes:
    if not isinstance(body, str):
        body = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    # A lone surrogate goes back to being the escape that it was.
    return str(body).encode(errors="backslashreplace")


def _dialect_by_shape(body: dict[str, Any]) -> Dialect:
    """For a body without its path. Where two APIs share a shape, the older one is taken."""
    if body.get("messages") is not None:
        return MESSAGES if body.keys() & ONLY_IN_MESSAGES else CHAT
    if body.get("input") is None:
        return COMPLETIONS
    items = body["input"]
    has_items = isinstance(items, list) and any(isinstance(item, dict) for item in items[:1])
    return RESPONSES if has_items or body.keys() & ONLY_IN_RESPONSES else EMBEDDINGS
