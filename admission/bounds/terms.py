"""All that a request is judged under. It holds no live state, so a stage can run anywhere."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from admission.bounds.findings import Checks
from admission.bounds.limits import Limits, Room
from admission.bounds.request import Change, Chat, Purpose, Request
from admission.internal.v1.sampler_pb2 import Job
from admission.model import Catalog, Model
from admission.model.tokenizer import Encoded


class Output(NamedTuple):
    """The tokens that each sequence of a request may make."""

    max_tokens: int
    # The most that the longest prompt can leave of the context.
    left: int
    # What it leaves if its estimate is right.
    likely_left: int


class Rules(Protocol):
    """How one kind of engine treats a request."""

    def read(self, request: Request, model: Model | None, terms: "Terms") -> Checks[Request]:
        """The request as the engine understands it. Refuses what it would not run."""

    def encode_chat(
        self, chat: Chat, model: Model, limit: int, tenant: str
    ) -> Checks[Encoded | None]:
        """None where the engine's own count can't be known."""

    def ceiling(self, output: Output) -> int:
        """The most that min_tokens may be."""

    def fill_in(self, request: Request, output: Output, limits: Limits) -> Iterable[Change]:
        """What is changed in a request for this engine, and told to its caller."""

    def job(
        self, request: Request, model: Model | None, ids: list[list[int]], most: int
    ) -> Job | None:
        """What to send to our sampler. Any other engine gets the caller's own bytes."""


class Terms(NamedTuple):
    tenant: str
    limits: Limits
    models: Catalog
    rules: Rules
    # By a model's name, and under "" for any other. None where it is not known.
    rooms: Mapping[str, Room | None] = {}

    def limits_for(self, model: Model | None, purpose: Purpose = Purpose.GENERATE) -> Limits:
        if purpose is not Purpose.GENERATE:
            return self.limits.without_output(model)
        room = self.rooms.get(model.name if model else "", self.rooms.get(""))
        return self.limits.within(model, room)
