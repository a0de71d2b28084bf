"""A body on a path that the policy lets through. Only its `model` is read, to route it."""

from collections.abc import Mapping
from contextlib import suppress
from email import message_from_bytes, message_from_string
from functools import partial
from typing import Any

from admission.bounds.findings import Checks
from admission.bounds.limits import Limits
from admission.dialects.document import parse
from admission.request import Malformed, Params, Purpose, Request

# A form with more parts, or with longer headers in one, is no upload of a few files.
MOST_PARTS, HEADER_BYTES = 1000, 8192

UNREAD = Request(
    "", (), Params(), str, lambda _: b"", lambda _: None, Purpose.PASSED, charge_quota=True
)


def decode(body: bytes, content_type: str, limits: Limits) -> Checks[Request | None]:
    if not body:
        return UNREAD._replace(has_body=False)
    if boundary := message_from_string(f"content-type: {content_type}").get_boundary():
        return _of_form(body, f"--{boundary}".encode())
    try:
        document = yield from parse(body, limits)
    except Malformed:
        # It would be unsafe to guess at a model that the engine may well find.
        if body.lstrip()[:1] == b"{" and limits.models is not None:
            raise
        return UNREAD
    if not document:
        return None
    model = document.fields.get("model")
    rewrite = partial(document.rewritten, {})
    return UNREAD._replace(model=model, rewrite=rewrite) if isinstance(model, str) else UNREAD


def _of_form(body: bytes, boundary: bytes) -> Request:
    if len(parts := body.split(boundary, MOST_PARTS)) > MOST_PARTS:
        raise Malformed("", f"is a form of over {MOST_PARTS} parts")
    found: list[tuple[int, int]] = []
    for position, part in enumerate(parts):
        with suppress(ValueError):
            start = part.index(b"\r\n\r\n", 0, HEADER_BYTES) + 4
            headers = message_from_bytes(part[:start].lstrip())
            if headers.get_param("name", header="content-disposition") == "model":
                found.append((position, start))
    if len(found) > 1:
        raise Malformed("model", "is in the form twice")
    if not found:
        return UNREAD
    ((position, start),) = found

    def rewrite(values: Mapping[str, Any]) -> bytes:
        parts[position] = parts[position][:start] + f"{values['model']}\r\n".encode()
        return boundary.join(parts)

    model = parts[position][start:].removesuffix(b"\r\n").decode(errors="replace")
    return UNREAD._replace(model=model, rewrite=rewrite)
