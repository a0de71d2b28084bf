"""One row for each wire API."""

import posixpath
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from admission.bounds.findings import Checks, violation
from admission.bounds.limits import Limits
from admission.bounds.request import Request
from admission.bounds.review import Submission
from admission.dialects import document, errors, openai
from admission.v1 import verdict_pb2 as pb


class Dialect(NamedTuple):
    # How its paths end. Gateways put their own prefixes before that.
    path: str
    # Its Request also knows how a change is written back.
    read: Callable[[document.Document], Request]
    error: Callable[[pb.Refusal], errors.HttpError] = errors.openai_error

    def decode(self, body: bytes, limits: Limits) -> Checks[Request | None]:
        parsed = yield from document.parse(body, limits)
        return None if parsed is None else self.read(parsed)

    def submission(self, body: bytes) -> Submission:
        return Submission(len(body), partial(self.decode, body))


CHAT = Dialect("/chat/completions", openai.read_chat)
COMPLETIONS = Dialect("/completions", openai.read_completions)
DIALECTS = (CHAT, COMPLETIONS)

# What runs no model: listing models, health and counting tokens. Only a plain spelling counts,
# since a server might route an odd one somewhere else.
HARMLESS = re.compile(
    r"OPTIONS .*"
    r"|(GET|HEAD) (/[\w-]+)*/(models(/\w[\w.:-]*)*|health|healthz|ping|version)/?(\?.*)?"
    r"|POST (/[\w-]+)*/(tokenize|detokenize|count_tokens|input_tokens)(\?.*)?",
    re.ASCII,
)


def dialect_of(path: str) -> Dialect | None:
    """Errs towards checking: any spelling that some server might route there counts."""
    plain = unquote(unquote(re.split("[?#]", path, maxsplit=1)[0]))
    plain = re.sub(r"[?#].*|;[^/]*|[\x00-\x20]", "", plain.replace("\\", "/"), flags=re.DOTALL)
    plain = posixpath.normpath("/" + plain).lower()
    return next((dialect for dialect in DIALECTS if plain.endswith(dialect.path)), None)


def is_barred(method: str, path: str, limits: Limits) -> bool:
    """For a path that no dialect knows."""
    return limits.known_paths_only and not HARMLESS.fullmatch(f"{method} {path}")


def _refuse_path(_limits: Limits) -> Checks[None]:
    message = "This path is not served here. Requests to it can't be checked."
    yield violation(pb.REASON_UNSUPPORTED, pb.BOUND_PATH, "", message)


BARRED = Submission(0, _refuse_path)
