"""What the doctor asks one replica. Each call raises NoReply if it gets no good answer."""

import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx2
from pydantic import BaseModel

from admission.engines.external.client import TIMEOUT_SECONDS, cause_of, trust_of
from admission.model.served import Facts, Listing, Served, bases_of
from admission.policy.schema import EngineSection, authorization

# A busy engine may take this long to make one token.
GENERATION_SECONDS = 60.0


class NoReply(Exception):
    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class _Details(BaseModel):
    cached_tokens: int | None = None


class PromptUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Completion(BaseModel):
    usage: PromptUsage


@dataclass
class Probe:
    url: str
    address: str
    engine: EngineSection

    def get(self, path: str) -> str:
        return self._call("GET", path, None, TIMEOUT_SECONDS)

    def models(self) -> list[Served]:
        try:
            return Listing.model_validate_json(self.get("/v1/models")).data
        except ValueError as error:
            raise NoReply("the answer is no list of models") from error

    def complete(self, path: str, body: Mapping[str, Any]) -> PromptUsage:
        """Has the engine make one token, unless the body asks for more."""
        reply = self._call("POST", path, {"max_tokens": 1, **body}, GENERATION_SECONDS)
        try:
            return _Completion.model_validate_json(reply).usage
        except ValueError as error:
            raise NoReply("the answer has no usage") from error

    def _call(self, method: str, path: str, body: object, seconds: float) -> str:
        parts = urlsplit(self.url)
        user, at, host = parts.netloc.rpartition("@")
        try:
            with httpx2.Client(trust_env=False, verify=trust_of(self.engine) or False) as client:
                reply = client.request(
                    method,
                    f"{parts.scheme}://{user}{at}{self.address}{path}",
                    json=body,
                    headers={"host": host, **authorization(self.engine.api_key_file)},
                    timeout=seconds,
                    extensions={"sni_hostname": parts.hostname},
                )
        except httpx2.HTTPError as error:
            raise NoReply(cause_of(error)) from error
        if not reply.is_success:
            raise NoReply(f"status {reply.status_code}", reply.status_code)
        return reply.text


def facts_of(engines: Iterable[EngineSection]) -> Facts:
    """Of those that answer."""
    facts = {}
    for url, engine in {url: each for each in engines for url in each.url}.items():
        with suppress(NoReply):
            facts[url] = bases_of(Probe(url, urlsplit(url).netloc, engine).models())
    return facts


def new_text(words: int) -> str:
    """A prompt that no engine has cached, of about one token for each word."""
    return secrets.token_hex(8) + " word" * words
