"""How a request is judged for somebody else's engine, which may be any of several."""

from collections.abc import Iterator
from contextlib import suppress

from admission.bounds.conversation import conversation, system_first, variables
from admission.bounds.estimates import as_text
from admission.bounds.findings import Checks, violation
from admission.bounds.limits import Limits
from admission.bounds.request import Change, Chat, Purpose, Request
from admission.bounds.table import MIB
from admission.bounds.terms import Output, Terms
from admission.model import Model
from admission.model.chat import RenderError
from admission.model.tokenizer import Encoded
from admission.v1 import verdict_pb2 as pb

MOST_REPEATED = 16 * MIB


class ExternalRules:
    def read(self, request: Request, model: Model | None, terms: Terms) -> Checks[Request]:
        runs = request.purpose in (Purpose.GENERATE, Purpose.EMBED)
        if runs and not model and terms.limits.known_models_only:
            message = "model is not served here. GET /v1/models lists those that are."
            yield violation(pb.REASON_UNSUPPORTED, pb.BOUND_MODEL, "model", message)
        chats = [prompt for prompt in request.prompts if isinstance(prompt, Chat)]
        if chats and _repeated_characters(chats) > MOST_REPEATED:
            field = request.spell("prompts")
            message = f"The chat template's arguments are too large to repeat for all of {field}."
            yield violation(pb.REASON_LIMIT_EXCEEDED, pb.BOUND_CHAT_TEMPLATE, field, message)
        return request

    def encode_chat(
        self, chat: Chat, model: Model, limit: int, tenant: str
    ) -> Checks[Encoded | None]:
        template, tokenizer = model.template, model.tokenizer
        if not (template and tokenizer) or chat.own_template:
            return None
        yield from ()
        messages = conversation(chat, template.takes_parts, template.knows_developer)
        # Some templates take a system message only at the start, and vLLM then moves it there.
        for arrange in (list, system_first):
            with suppress(RenderError):
                text = template.render(arrange(messages), variables(chat))
                # Only the ids show whether one is past the model's vocabulary.
                if chat.framed or tokenizer.size > model.vocabulary:
                    return tokenizer.encode_within(text, limit, framed=chat.framed)
                return tokenizer.count_chat(text, limit, tenant)
        return None

    def ceiling(self, output: Output) -> int:
        return output.left

    def fill_in(self, request: Request, output: Output, limits: Limits) -> Iterator[Change]:
        """Without max_tokens an engine runs to the end of its context, past any limit of ours."""
        limit = limits.enforced.get(pb.BOUND_MAX_TOKENS)
        generates = request.purpose is Purpose.GENERATE
        if limit is None or request.params.max_tokens is not None or not generates:
            return
        # It must not raise the API's own default, nor ask for more than fits, which vLLM refuses.
        unset = max(request.default_max_tokens or limit, request.largest("max_tokens"))
        value = int(min(limit, unset, max(output.likely_left, request.params.min_tokens or 0)))
        says = f"was not set, and is now {value}, within this tenant's limit"
        yield request.change(pb.ADJUSTMENT_KIND_FILLED_IN, "max_tokens", says, value)

    def job(self, *_: object) -> None:
        return None


def _repeated_characters(chats: list[Chat]) -> int:
    """The most that rendering can add to a body's own size. Chats share their arguments."""
    first = chats[0]
    # A template may write an argument, such as `eos_token`, once for every message.
    arguments = {key: value for key, value in first.variables.items() if key != "documents"}
    repeated = len(as_text(arguments)) * sum(len(chat.messages) for chat in chats)
    if len(chats) > 1:
        repeated += len(as_text([first.tools, first.variables])) * (len(chats) - 1)
    return repeated
