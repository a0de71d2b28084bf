"""One row for each wire API."""

import posixpath
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from admission.bounds.findings import Checks
from admission.bounds.limits import Limits
from admission.bounds.validation import Submission
from admission.dialects import anthropic, errors, openai, passed, pooling, responses
from admission.dialects.document import Document, parse
from admission.request import Malformed, Purpose, Request, seems_flex
from admission.v1 import verdict_pb2 as pb


class Dialect(NamedTuple):
    # How its paths end. Gateways put their own prefixes before that.
    path: str
    # Its Request also knows how a change is written back.
    read: Callable[[Document], Request]
    error: Callable[[pb.Refusal], errors.HttpAnswer] = errors.openai_error
    # Set where the path says what the body is for, whatever that holds.
    purpose: Purpose | None = None
    # Whose spelling its replies have for their usage. See usage.py.
    usage: str = "openai"

    def decode(self, body: bytes, limits: Limits) -> Checks[Request | None]:
        if (document := (yield from parse(body, limits))) is None:
            return None
        request = self.read(document)
        return request._replace(purpose=self.purpose) if self.purpose else request

    def submission(self, body: bytes) -> Submission:
        return Submission(len(body), partial(self.decode, body))

    def received(self, body: bytes, encoding: str, size: int) -> Submission:
        """A body on its way to an engine. An oversized one is unread, and has only a size."""
        return Submission(size, partial(self._decode_received, body, encoding), seems_flex(body))

    def _decode_received(
        self, body: bytes, encoding: str, limits: Limits
    ) -> Checks[Request | None]:
        if encoding.lower() not in ("", "identity"):
            problem = "is compressed, and can't be checked. Send it without Content-Encoding"
            raise Malformed("", problem)
        request = yield from self.decode(body, limits)
        return request and request._replace(charge_quota=True)


DIALECTS = (
    CHAT := Dialect("/chat/completions", openai.read_chat),
    COMPLETIONS := Dialect("/completions", openai.read_completions),
    Dialect("/chat/completions/batch", openai.read_batch),
    EMBEDDINGS := Dialect("/embeddings", openai.read_embeddings),
    Dialect("/classify", openai.read_embeddings),
    Dialect("/pooling", openai.read_embeddings),
    Dialect("/rerank", pooling.read_pairs),
    Dialect("/score", pooling.read_pairs),
    Dialect("/v2/embed", pooling.read_cohere),
    Dialect("/invocations", openai.read_invocation),
    RESPONSES := Dialect("/responses", responses.read, errors.responses_error, usage="responses"),
    MESSAGES := Dialect("/v1/messages", anthropic.read, errors.anthropic_error, usage="messages"),
    Dialect("/tokenize", openai.read_tokenize, purpose=Purpose.COUNT),
    Dialect("/detokenize", openai.read_detokenize, purpose=Purpose.COUNT),
    Dialect("/responses/input_tokens", responses.read, purpose=Purpose.COUNT),
    Dialect("/messages/count_tokens", anthropic.read, errors.anthropic_error, Purpose.COUNT),
)

# What is let through for free must be spelled plainly, since a server might route an odd
# spelling somewhere else.
PLAIN = r"(/[\w-]+)*"
QUERY = r"/?(\?.*)?"
KNOWN_ENDS = "|".join(dialect.path for dialect in DIALECTS)
# A browser asks with OPTIONS before it calls a path.
HARMLESS = re.compile(
    rf"(GET|HEAD|OPTIONS) {PLAIN}/(models(/\w[\w.:-]*)*|health|healthz|ping|version){QUERY}"
    rf"|POST /ping"
    rf"|(GET|DELETE|OPTIONS) {PLAIN}/responses/[\w-]+{QUERY}"
    rf"|(POST|OPTIONS) {PLAIN}/responses/[\w-]+/cancel{QUERY}"
    rf"|OPTIONS (/\w[\w.-]*)*({KNOWN_ENDS}|/v1/usage){QUERY}",
    re.ASCII,
)
# vLLM and SGLang answer with their metrics to any method, on any path that begins like this. A
# gateway may first take a prefix of its own away.
METRICS = re.compile(r"^/+metrics|/metrics/", re.IGNORECASE)
ASKS_USAGE = re.compile(rf"GET {PLAIN}?/v1/usage{QUERY}", re.ASCII)
LISTS_MODELS = re.compile(rf"GET {PLAIN}?/models(/(?P<id>[^?]+?))?{QUERY}", re.ASCII)
NAMES_RESPONSE = re.compile(r"/responses/(resp_[^/]*)")
# No server takes such a path for another.
UNMISTAKABLE = re.compile(r"(/[\w-][\w.:-]*)+/?", re.ASCII)


def dialect_of(path: str) -> Dialect | None:
    """Errs towards checking: any spelling that some server might route there counts."""
    plain = _normalized(path).lower()
    found = next((dialect for dialect in DIALECTS if plain.endswith(dialect.path)), None)
    if found and found.purpose and not re.fullmatch(PLAIN + QUERY, path, re.ASCII):
        # It might reach a path that runs a model, so it is free only where unknown paths are.
        return found._replace(purpose=Purpose.UNKNOWN)
    return found


def response_named(path: str) -> str:
    """The id of the stored response that a path is about, or ""."""
    return found[1] if (found := NAMES_RESPONSE.search(_normalized(path))) else ""


def _normalized(path: str) -> str:
    plain = unquote(unquote(re.split("[?#]", path, maxsplit=1)[0]))
    plain = re.sub(r"[?#].*|;[^/]*|[\x00-\x20]", "", plain.replace("\\", "/"), flags=re.DOTALL)
    return posixpath.normpath("/" + plain)


def _is_passed(path: str, limits: Limits) -> bool:
    bare = path.partition("?")[0]
    listed = any(fnmatchcase(bare.rstrip("/"), each) for each in limits.passed_paths)
    return listed and bool(UNMISTAKABLE.fullmatch(bare))


def is_barred(method: str, path: str, limits: Limits) -> bool:
    """Whether a request is refused for its path, whatever its body holds."""
    if not limits.known_paths_only or _is_passed(path, limits):
        return False
    is_known = is_harmless(method, path) or (method == "POST" and dialect_of(path))
    return shows_metrics(path) or not is_known


def shows_metrics(path: str) -> bool:
    return bool(METRICS.search(unquote(path).partition("?")[0].partition("/models/")[0] + "/"))


def is_harmless(method: str, path: str) -> bool:
    return bool(HARMLESS.fullmatch(f"{method} {path}"))


def _barred(_: Limits) -> Checks[Request]:
    yield from ()
    return passed.UNREAD._replace(purpose=Purpose.UNKNOWN)


def unknown_path(
    method: str, path: str, limits: Limits, body: bytes = b"", kind: str = "", size: int = 0
) -> Submission:
    """A request to a path that no dialect reads. The policy says whether it passes.

    `kind` is its Content-Type. An oversized body is unread, and has only a size.
    """
    if is_barred(method, path, limits):
        return Submission(0, _barred)
    return Submission(size or len(body), partial(passed.decode, body, kind))
