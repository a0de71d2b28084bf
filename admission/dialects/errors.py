"""A Refusal as an HTTP error, in the shape that each API's clients expect."""

import json
import math
from collections.abc import Iterable
from typing import NamedTuple

from admission.bounds.table import NAMES, RULES
from admission.v1 import verdict_pb2 as pb

MAX_VIOLATIONS = 8
STATUSES = {pb.REASON_QUOTA_EXHAUSTED: 429, pb.REASON_OVERLOADED: 429, pb.REASON_UNAVAILABLE: 503}
OPENAI_TYPES = {429: "rate_limit_error", 503: "server_error"}


class HttpError(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def openai_error(refusal: pb.Refusal) -> HttpError:
    first = refusal.violations[0]
    status = 413 if first.bound == pb.BOUND_REQUEST_BYTES else STATUSES.get(first.reason, 400)
    overflow = first.bound == pb.BOUND_PROMPT_TOKENS and first.reason == pb.REASON_LIMIT_EXCEEDED
    headers = {"x-should-retry": "false"}
    if refusal.HasField("retry_after"):
        wait = refusal.retry_after.ToMilliseconds()
        headers = {"retry-after-ms": str(wait), "retry-after": str(math.ceil(wait / 1000))}
    return http_error(
        status,
        headers | rate_limit_headers(refusal.allowances),
        message=" ".join(each.message for each in refusal.violations[:MAX_VIOLATIONS]),
        type=OPENAI_TYPES.get(status, "invalid_request_error"),
        param=first.field or None,
        # The code that agents look for before they shorten their history.
        code="context_length_exceeded" if overflow else NAMES[first.bound],
    )


def rate_limit_headers(allowances: Iterable[pb.Allowance]) -> dict[str, str]:
    headers = {}
    for each in allowances:
        minutes, rest = divmod(each.full_after.ToMilliseconds(), 60_000)
        # OpenAI writes a time as Go does: 6m0s, 1.5s or 20ms.
        seconds = f"{rest / 1000:g}s" if minutes or rest >= 1000 else f"{rest}ms"
        reset = f"{minutes}m{seconds}" if minutes else seconds
        for name, value in (("limit", each.limit), ("remaining", each.remaining), ("reset", reset)):
            headers[f"x-ratelimit-{name}-{RULES[each.bound].unit}"] = str(value)
    return headers


def http_error(status: int, headers: dict[str, str], **error: str | None) -> HttpError:
    body = json.dumps({"error": error}).encode()
    return HttpError(status, {"content-type": "application/json", **headers}, body)
