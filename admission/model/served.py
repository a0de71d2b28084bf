"""Learning a model and its context from an engine that serves it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic import BaseModel

from admission.model.model import Model, load_model
from admission.process.errors import SetupError

TIMEOUT_SECONDS = 3.0


class Served(BaseModel):
    """An entry of GET /v1/models. Only the id is OpenAI's. The rest is vLLM's and SGLang's."""

    id: str
    # The folder or hub name that the engine was given.
    root: str | None = None
    # Set for an adapter.
    parent: str | None = None
    max_model_len: int | None = None


class Listing(BaseModel):
    data: list[Served]


class NoAnswer(SetupError):
    """No replica could be reached, as while an engine is still loading."""


def ask_engine(urls: Sequence[str], headers: Mapping[str, str]) -> list[Served]:
    """What the first replica to answer serves. It is empty if that one won't say."""
    # Imported here so that a guard that follows no engine doesn't pay for an HTTP client.
    import httpx2

    cause: object = None
    for url in urls:
        try:
            reply = httpx2.get(
                f"{url}/v1/models", headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False
            )
            if reply.status_code < 500:
                return Listing.model_validate_json(reply.content).data
            cause = f"status {reply.status_code}"
        except (httpx2.HTTPError, UnicodeError) as error:
            cause = error
        except ValueError:
            return []
    raise NoAnswer(f"The engine at {urls[0]} does not answer ({cause})")


def load_served(
    served: Sequence[Served], path: str | None, revision: str | None, context_tokens: int | None
) -> Model:
    """The engine fills in what the operator has left out."""
    base = next((each for each in served if not each.parent), None)
    context_tokens = context_tokens or (base.max_model_len if base else None)
    if path:
        return load_model(path, revision, context_tokens)
    if not base:
        raise SetupError("Its engine does not list its models")
    try:
        return replace(load_model(base.root or base.id, revision, context_tokens), name=base.id)
    except SetupError:
        # Its root may be a folder that only the engine has.
        if base.root in (None, base.id):
            raise
        return load_model(base.id, revision, context_tokens)
