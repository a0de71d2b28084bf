"""One row for each wire API."""

import posixpath
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from admission.bounds.findings import Checks
from admission.bounds.limits import Limits
from admission.bounds.request import Request
from admission.bounds.review import Submission
from admission.dialects import document, errors, openai
from admission.v1 import verdict_pb2 as pb


class Dialect(NamedTuple):
    # How its paths end. Gateways put their own prefixes before that.
    path: str
    # Its Request also knows how a change is written back.
    read: Callable[[dict[str, Any]], Request]
    error: Callable[[pb.Refusal], errors.HttpError] = errors.openai_error

    def decode(self, body: bytes, limits: Limits) -> Checks[Request | None]:
        parsed = yield from document.parse(body, limits)
        return None if parsed is None else self.read(parsed)

    def submission(self, body: bytes) -> Submission:
        return Submission(len(body), partial(self.decode, body))


CHAT = Dialect("/chat/completions", partial(openai.read, chat=True))
COMPLETIONS = Dialect("/completions", partial(openai.read, chat=False))
DIALECTS = (CHAT, COMPLETIONS)


def dialect_of(path: str) -> Dialect | None:
    """Errs towards checking: any spelling that some server might route there counts."""
    plain = unquote(unquote(re.split("[?#]", path, maxsplit=1)[0]))
    plain = re.sub(r"[?#].*|;[^/]*|[\x00-\x20]", "", plain.replace("\\", "/"), flags=re.DOTALL)
    plain = posixpath.normpath("/" + plain).lower()
    return next((dialect for dialect in DIALECTS if plain.endswith(dialect.path)), None)
