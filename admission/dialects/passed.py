"""A body on a path that the policy lets through. Only its `model` is read, to route it."""

import re
from collections.abc import Mapping
from email import message_from_bytes, message_from_string
from email.utils import collapse_rfc2231_value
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
    kind = message_from_string(f"content-type: {content_type}")
    if kind.get_content_type() == "multipart/form-data" and (boundary := kind.get_boundary()):
        return _of_form(body, f"\r\n--{boundary}".encode())
    try:
        document = yield from parse(body, limits)
    except Malformed:
        # It would be unsafe to guess at a model that the engine may well find.
        if limits.models is not None:
            raise
        return UNREAD
    if not document:
        return None
    model = document.fields.get("model")
    rewrite = partial(document.rewritten, {})
    return UNREAD._replace(model=model, rewrite=rewrite) if isinstance(model, str) else UNREAD


def _of_form(body: bytes, boundary: bytes) -> Request:
    parts = re.split(re.escape(boundary) + rb"(?=\r\n)", b"\r\n" + body, maxsplit=MOST_PARTS)
    if len(parts) > MOST_PARTS:
        raise Malformed("", f"is a form of over {MOST_PARTS} parts")
    found: list[tuple[int, int]] = []
    for position, part in enumerate(parts[1:], 1):
        if (start := part.find(b"\r\n\r\n", 0, HEADER_BYTES) + 4) < 4:
            raise Malformed("", f"is a form with over {HEADER_BYTES} bytes of headers in one part")
        headers = message_from_bytes(part[2:start])
        names = [
            collapse_rfc2231_value(value)
            for key, value in headers.get_params([], "content-disposition")
            if key == "name"
        ]
        if len(names) > 1 or len(headers.get_all("content-disposition", ())) > 1:
            raise Malformed("", "is a form with a part that has two names")
        found += [(position, start)] * (names == ["model"])
    if len(found) > 1:
        raise Malformed("model", "is in the form twice")
    if not found:
        return UNREAD
    ((position, start),) = found

    head, (model, *end) = (
        parts[position][:start],
        parts[position][start:].partition(boundary + b"--"),
    )

    def rewrite(values: Mapping[str, Any]) -> bytes:
        parts[position] = b"".join((head, values["model"].encode(), *end))
        return boundary.join(parts)[2:]

    return UNREAD._replace(model=model.decode(errors="replace"), rewrite=rewrite)
