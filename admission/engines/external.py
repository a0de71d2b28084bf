"""Somebody else's engine, to which a gateway sends the caller's own bytes."""

from collections.abc import Iterable

from admission.bounds.findings import Checks, Findings, refusing, violation
from admission.bounds.prompts import for_template
from admission.bounds.request import Change, Chat, Request
from admission.bounds.terms import Output
from admission.engines.engine import Engine
from admission.model import Catalog, Model
from admission.model.chat import RenderError
from admission.model.tokenizer import Encoded
from admission.v1 import verdict_pb2 as pb


class ExternalRules:
    def read(self, request: Request, model: Model | None, models: Catalog) -> Checks[Request]:
        yield from ()
        # The engine may read either of two keys.
        older, spell = request.overridden_max_tokens, request.spell
        if older is None or older <= (request.params.max_tokens or 0):
            return request
        return request._replace(
            params=request.params._replace(max_tokens=older),
            spell=lambda name: name if name == "max_tokens" else spell(name),
        )

    def encode_chat(self, chat: Chat, model: Model, limit: int) -> Checks[Encoded | None]:
        yield from ()
        if not model.template or any(m.media or "tool_calls" in m.extra for m in chat.messages):
            return None
        try:
            return model.tokenizer.encode_within(model.template.render(for_template(chat)), limit)
        except RenderError:
            return None

    def ceiling(self, output: Output) -> int:
        return output.left

    def fill_in(self, request: Request, output: Output) -> Iterable[Change]:
        return ()

    def job(self, *_: object) -> None:
        return None


class External(Engine):
    rules = ExternalRules()

    def turns_away(self) -> Findings:
        return self.unavailable()

    def unavailable(self) -> Findings:
        message = "This service is a guard, and generates nothing. Call Check."
        return refusing(violation(pb.REASON_UNSUPPORTED, pb.BOUND_SAMPLER, "", message))
