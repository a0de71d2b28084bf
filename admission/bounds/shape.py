"""How much work a request asks for: its prompts, messages, choices and beams."""

from admission.bounds.findings import Checks, Reading, count, invalid, show, violation
from admission.bounds.limits import Limits
from admission.model import Catalog
from admission.request import Chat, Prompt, Purpose, Request
from admission.v1 import verdict_pb2 as pb

NAME_CHARACTERS = 100


def not_served(name: str) -> pb.Violation:
    what = f"The model {name[:NAME_CHARACTERS]!r} is not served here" if name else "Name a model"
    message = f"{what}. GET /v1/models lists those that this tenant may call."
    return violation(pb.REASON_UNSUPPORTED, pb.BOUND_MODEL, "model", message)


def width(request: Request) -> int:
    """Sequences that run for each prompt."""
    params = request.params
    return max(request.largest("n"), params.beam_width or 1, params.best_of or 1)


def check_fan_out(request: Request) -> Checks[None]:
    params, spell = request.params, request.spell
    widest = "prompts"
    for name, bound, value in (
        ("n", pb.BOUND_N, params.n),
        ("best_of", pb.BOUND_N, params.best_of),
        ("beam_width", pb.BOUND_BEAM_WIDTH, params.beam_width),
    ):
        if value is None:
            continue
        if value < 1:
            yield invalid(bound, spell(name), value, "at least 1")
        else:
            yield Reading(bound, spell(name), value)
        if 1 < value == width(request):
            widest = name

    if params.n and params.beam_width and params.n > params.beam_width > 0:
        message = (
            f"{spell('n')} is {show(params.n)}, but {spell('beam_width')} is only "
            f"{show(params.beam_width)}. A search returns at most its own beams."
        )
        yield violation(pb.REASON_CONFLICT, pb.BOUND_N, spell("n"), message, observed=params.n)

    yield Reading(
        pb.BOUND_SEQUENCES,
        spell(widest),
        len(request.prompts) * width(request),
        "{field} makes {observed} sequences in all, but at most {limit} are allowed.",
    )


def check_fields(request: Request, models: Catalog, limits: Limits) -> Checks[None]:
    own = limits.models if request.has_body else None
    if own is not None and not models.is_among(request.model, own):
        yield not_served(request.model)
    if request.purpose is Purpose.UNKNOWN and limits.known_paths_only:
        message = (
            "This path is not served here, since its requests can't be checked. "
            "The policy's passed_paths can make an exception."
        )
        yield violation(pb.REASON_UNSUPPORTED, pb.BOUND_PATH, "", message)
    if request.tools:
        yield count(pb.BOUND_TOOLS, "tools", request.tools, "tools")
    for field in filter(None, map(request.find, limits.refused_fields)):
        message = f"{field} is not allowed for this tenant. Remove it."
        yield violation(pb.REASON_UNSUPPORTED, pb.BOUND_UNSUPPORTED_FIELD, field, message)


def read_prompts(request: Request, limits: Limits, observes: bool) -> Checks[list[Prompt]]:
    """The prompts with their messages read, or none if there are too many to read."""
    yield count(pb.BOUND_PROMPTS, request.spell("prompts"), len(request.prompts), "prompts")
    if len(request.prompts) > limits.of(pb.BOUND_PROMPTS) and not observes:
        return []
    prompts = list(request.prompts)
    chats = [prompt for prompt in prompts if isinstance(prompt, Chat)]
    if not chats:
        return prompts
    field = chats[0].field if len(chats) == 1 else request.spell("prompts")
    messages = sum(len(chat.messages) for chat in chats)
    yield count(pb.BOUND_MESSAGES, field, messages, "messages")
    if messages > limits.of(pb.BOUND_MESSAGES) and not observes:
        return []
    return [p._replace(messages=list(p.messages)) if isinstance(p, Chat) else p for p in prompts]
