"""How much work a request asks for: its prompts, messages, choices and beams."""

from admission.bounds.findings import Findings, show
from admission.bounds.request import Chat, Message, Params, Prompt, Request
from admission.v1 import verdict_pb2 as pb


def width(params: Params) -> int:
    """Sequences that run for each prompt."""
    return max(1, params.n or 1, params.beam_width or 1, params.best_of or 1)


def check_fan_out(request: Request, findings: Findings) -> None:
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
            findings.invalid(bound, spell(name), value, "at least 1")
        else:
            findings.at_most(bound, spell(name), value)
        if 1 < value == width(params):
            widest = name

    if params.n and params.beam_width and params.n > params.beam_width > 0:
        message = (
            f"{spell('n')} is {show(params.n)}, but {spell('beam_width')} is only "
            f"{show(params.beam_width)}. A search returns at most its own beams."
        )
        findings.refuse(pb.REASON_CONFLICT, pb.BOUND_N, spell("n"), message, observed=params.n)

    findings.at_most(
        pb.BOUND_SEQUENCES,
        spell(widest),
        len(request.prompts) * width(params),
        "{field} makes {observed} sequences in all, but at most {limit} are allowed.",
    )


def read_prompts(request: Request, findings: Findings) -> list[Prompt]:
    """The prompts with their messages read, or none if there are too many to read."""
    if not findings.count(
        pb.BOUND_PROMPTS, request.spell("prompts"), len(request.prompts), "prompts"
    ):
        return []
    prompts = list(request.prompts)
    chats = [prompt for prompt in prompts if isinstance(prompt, Chat)]
    if chats:
        field = chats[0].field if len(chats) == 1 else request.spell("prompts")
        messages = sum(len(chat.messages) for chat in chats)
        if not findings.count(pb.BOUND_MESSAGES, field, messages, "messages"):
            return []
        for chat in chats:
            chat.messages = list(map(_with_known_role, chat.messages))
    return prompts


def check_supported(request: Request, prompts: list[Prompt], findings: Findings) -> None:
    """Our sampler drops no parameter silently, so it refuses what it can't do."""
    media = [
        message.media
        for prompt in prompts
        if isinstance(prompt, Chat)
        for message in prompt.messages
        if message.media
    ]
    if unsupported := request.foreign or media:
        message = f"{unsupported[0]} is not supported by this service's sampler. Remove it."
        findings.refuse(pb.REASON_UNSUPPORTED, pb.BOUND_UNSUPPORTED_FIELD, unsupported[0], message)


def _with_known_role(message: Message) -> Message:
    # Most templates predate this name for `system`, and would lose the message.
    if message.role == "developer":
        message.role = "system"
    return message
