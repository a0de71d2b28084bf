"""How a request is judged for somebody else's engine, which may be any of several."""

import hmac
from collections.abc import Iterator

from admission.bounds.config import Output, ValidationConfig
from admission.bounds.estimates import as_text
from admission.bounds.findings import Checks, violation
from admission.bounds.table import MIB
from admission.model import Model
from admission.request import Change, Chat, Purpose, Request
from admission.v1 import verdict_pb2 as pb

MOST_REPEATED = 16 * MIB


class ExternalRules:
    takes_ids = False

    def read(
        self, request: Request, model: Model | None, config: ValidationConfig
    ) -> Checks[Request]:
        runs = request.purpose in (Purpose.GENERATE, Purpose.EMBED)
        if runs and not model and config.limits.known_models_only:
            message = "model is not served here. GET /v1/models lists those that are."
            yield violation(pb.REASON_UNSUPPORTED, pb.BOUND_MODEL, "model", message)
        chats = [prompt for prompt in request.prompts if isinstance(prompt, Chat)]
        if chats and _repeated_characters(chats) > MOST_REPEATED:
            field = request.spell("prompts")
            message = f"The chat template's arguments are too large to repeat for all of {field}."
            yield violation(pb.REASON_LIMIT_EXCEEDED, pb.BOUND_CHAT_TEMPLATE, field, message)
        return request

    def ceiling(self, output: Output) -> int:
        return output.left

    def fill_in(
        self, request: Request, output: Output, config: ValidationConfig
    ) -> Iterator[Change]:
        if config.hides_usage and request.asking_usage:
            says = "now asks for the usage, which is not passed on"
            kind = pb.ADJUSTMENT_KIND_FILLED_IN
            yield request.change(kind, "stream_options", says, request.asking_usage)
        if config.cache_secret and request.cache_salt is not None:
            # A caller's own salt goes on dividing its tenant's cache, and can't name another's.
            whose = repr((config.tenant, request.cache_salt)).encode()
            salt = hmac.digest(config.cache_secret.encode(), whose, "sha256").hex()
            says = "now keeps this tenant's prompts apart in the engine's cache"
            yield request.change(pb.ADJUSTMENT_KIND_FILLED_IN, "cache_salt", says, salt)
        # Without max_tokens an engine runs to the end of its context, past any limit of ours.
        limit = config.limits.enforced.get(pb.BOUND_MAX_TOKENS)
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
