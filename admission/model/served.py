"""Learning a model and its context from what its engine lists."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pydantic import BaseModel

from admission.model.model import Model, load_model
from admission.process.errors import SetupError


class Served(BaseModel, extra="allow"):
    """An entry of GET /v1/models. Only the id is OpenAI's. The rest is vLLM's and SGLang's."""

    id: str
    owned_by: str | None = None
    # The folder or hub name that the engine was given.
    root: str | None = None
    # Set for an adapter.
    parent: str | None = None
    max_model_len: int | None = None


class Listing(BaseModel):
    data: list[Served]


class Base(NamedTuple):
    """What an engine says of a model that is no adapter."""

    id: str
    root: str | None
    context_tokens: int | None


# By an engine's URL. One that has never answered is left out.
Facts = Mapping[str, Sequence[Base]]


def bases_of(entries: Iterable[Served]) -> tuple[Base, ...]:
    return tuple(Base(e.id, e.root, e.max_model_len) for e in entries if not e.parent)


def base_for(name: str, bases: Sequence[Base]) -> Base | None:
    """An engine has one model, though it may list it under several names."""
    return min(bases, key=lambda each: each.id != name, default=None)


def load_served(
    base: Base | None, path: str | None, revision: str | None, context_tokens: int | None
) -> Model:
    """The engine fills in what the operator has left out."""
    context_tokens = context_tokens or (base.context_tokens if base else None)
    if path:
        return load_model(path, revision, context_tokens)
    if not base:
        raise SetupError("Its engine does not list its models.")
    try:
        return replace(load_model(base.root or base.id, revision, context_tokens), name=base.id)
    except SetupError:
        # Its root may be a folder that only the engine has.
        if base.root in (None, base.id):
            raise
        return load_model(base.id, revision, context_tokens)
