"""How a request is judged for somebody else's engine, which may be any of several."""

from collections.abc import Iterator

from admission.bounds.config import Output, ValidationConfig
from admission.bounds.estimates import as_text, media_of
from admission.bounds.findings import Checks, violation
from admission.bounds.shape import not_served
from admission.bounds.table import MIB
from admission.engines.external import privacy
from admission.model import Model
from admission.request import Change, Chat, Purpose, Request
from admission.scheduler.ticket import FLEX_PRIORITY
from admission.v1 import verdict_pb2 as pb

MOST_REPEATED = 16 * MIB
FILLED_IN = pb.ADJUSTMENT_KIND_FILLED_IN


class ExternalRules:
    takes_ids = False

    def read(
        self, request: Request, model: Model | None, config: ValidationConfig
    ) -> Checks[Request]:
        runs = request.purpose in (Purpose.GENERATE, Purpose.EMBED)
        runs |= request.purpose is Purpose.PASSED and bool(request.model)
        known = model or config.models.lists(request.model)
        if runs and not known and config.limits.known_models_only:
            yield not_served(request.model)
        if privacy.is_anothers(request.delivery.continues, config.owner, config.marks_responses):
            yield privacy.not_found("previous_response_id")
        # An observer's body goes on as it is, where it could replace another's response.
        if config.observes and privacy.is_anothers(request.response_id or "", config.owner, False):
            yield privacy.not_found("request_id")
        chats = [prompt for prompt in request.prompts if isinstance(prompt, Chat)]
        if chats and _repeated_characters(chats) > MOST_REPEATED:
            field = request.spell("prompts")
            message = f"The chat template's arguments are too large to repeat for all of {field}."
            yield violation(pb.REASON_LIMIT_EXCEEDED, pb.BOUND_CHAT_TEMPLATE, field, message)
        if history := privacy.history_tokens(request.delivery.continues):
            return request._replace(delivery=request.delivery._replace(history_tokens=history))
        return request

    def check_fields(self, request: Request, config: ValidationConfig) -> Checks[None]:
        parts = (part for prompt in request.prompts for part in media_of(prompt))
        # One part is named for each key.
        in_parts = {key: f"{part.field}.{key}" for part in parts for key in part.unsafe}
        for field in (*request.unsafe, *in_parts.values()):
            if (name := field.rpartition(".")[2]) not in config.limits.allowed_fields:
                message = (
                    f"{field} is not allowed with this value. Remove it, or ask for {name} in "
                    "this tenant's allowed_fields."
                )
                yield violation(pb.REASON_UNSUPPORTED, pb.BOUND_UNSUPPORTED_FIELD, field, message)

    def ceiling(self, output: Output) -> int:
        return output.left

    def fill_in(
        self, request: Request, output: Output, config: ValidationConfig
    ) -> Iterator[Change]:
        if config.hides_usage and request.asking_usage:
            says = "now asks for the usage, which is not passed on"
            yield request.change(FILLED_IN, "stream_options", says, request.asking_usage)
        # vLLM takes the lowest number first. The odd ones are for tenants above their share.
        rank = -2 * (FLEX_PRIORITY if request.delivery.flex else config.priority)
        if request.priority not in (None, rank) and "priority" not in config.limits.allowed_fields:
            yield request.change(FILLED_IN, "priority", "is now this tenant's", rank)
        yield from _keep_apart(request, output, config)
        # Without max_tokens an engine runs to the end of its context, past any limit of ours.
        limit = config.limits.enforced.get(pb.BOUND_MAX_TOKENS)
        generates = request.purpose is Purpose.GENERATE
        if limit is None or request.params.max_tokens is not None or not generates:
            return
        # It must not raise the API's own default, nor ask for more than fits, which vLLM refuses.
        unset = max(request.default_max_tokens or limit, request.largest("max_tokens"))
        value = int(min(limit, unset, max(output.likely_left, request.params.min_tokens or 0)))
        says = f"was not set, and is now {value}, within this tenant's limit"
        yield request.change(FILLED_IN, "max_tokens", says, value)

    def job(self, *_: object) -> None:
        return None


def _keep_apart(request: Request, output: Output, config: ValidationConfig) -> Iterator[Change]:
    """Callers who name no tenant have nothing written for them, unless they set it themselves."""
    owner = config.owner if config.isolates_cache else ""
    if request.cache_salt is not None and (owner or request.cache_salt):
        salt = privacy.cache_salt(owner, request.cache_salt, config.cache_secret)
        says = "now keeps this tenant's prompts apart in the engine's cache"
        yield request.change(FILLED_IN, "cache_salt", says, salt)
    if request.response_id is not None and (config.owner or request.response_id):
        says = "now marks the response as this tenant's"
        id_ = privacy.response_id(config.owner, output.prompt_tokens)
        yield request.change(FILLED_IN, "request_id", says, id_)


def _repeated_characters(chats: list[Chat]) -> int:
    """The most that rendering can add to a body's own size. Chats share their arguments."""
    first = chats[0]
    # A template may write an argument, such as `eos_token`, once for every message.
    arguments = {key: value for key, value in first.variables.items() if key != "documents"}
    repeated = len(as_text(arguments)) * sum(len(chat.messages) for chat in chats)
    if len(chats) > 1:
        repeated += len(as_text([first.tools, first.variables])) * (len(chats) - 1)
    return repeated
