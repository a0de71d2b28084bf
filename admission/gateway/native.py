"""The bytes of the message that carries a request, as a Request.

The handlers take bytes and parse them here. Left to gRPC, a message that doesn't parse
would end as UNKNOWN, untyped and uncounted.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from admission.accounts.bill import Ending, Outcome
from admission.accounts.lease import Lease, Timing
from admission.bounds.findings import Checks
from admission.bounds.limits import Limits
from admission.bounds.validation import Submission
from admission.dialects.table import CHAT, COMPLETIONS, dialect_of, is_barred, unknown_path
from admission.request import (
    FLEX,
    Chat,
    Delivery,
    Lazy,
    Malformed,
    Message,
    Params,
    Prompt,
    Request,
    Text,
    Tokens,
    seems_flex,
)
from admission.v1 import generation_pb2
from admission.v1.admission_pb2 import AcquireRequest, CheckRequest, GenerateRequest, ReplyTimes
from admission.v1.generation_pb2 import GenerationRequest

Envelope = type[CheckRequest | GenerateRequest | AcquireRequest]
# A gateway's clock may be coarse, or run a little faster than ours.
CLOCK_SLACK_SECONDS = 1.0


def submission(kind: Envelope, wire: bytes) -> Submission:
    # Decoding empties the list, so that a large message is not kept beside its parsed copy.
    return Submission(len(wire), partial(_decode, kind, [wire]), seems_flex(wire))


def reported_usage(wire: bytes) -> tuple[Outcome, ReplyTimes | None] | None:
    try:
        sent = AcquireRequest.FromString(wire)
    except DecodeError:
        return None
    figures = sent.usage.prompt_tokens, sent.usage.completion_tokens, sent.usage.cached_tokens
    if not sent.HasField("usage") or min(figures) < 0:
        return None
    prompt, output, cached = figures
    # The message can't tell "none were cached" from "not known".
    ending = Ending.FINISHED if any(figures) else Ending.REJECTED
    times = sent.times if sent.HasField("times") else None
    return Outcome(ending, prompt, output, cached or None), times


def reported_timing(
    times: ReplyTimes, lease: Lease, answered_at: float, held_seconds: float
) -> Timing | None:
    """None for times that can't be true, such as milliseconds or a time of day."""
    first, last = times.first_token_seconds, times.last_token_seconds
    in_order = 0 <= first <= last <= held_seconds + CLOCK_SLACK_SECONDS
    if not (in_order and times.HasField("last_token_seconds")):
        return None
    first_at = answered_at + first if times.HasField("first_token_seconds") else None
    return lease.timing(first_at, answered_at + last)


def _decode(kind: Envelope, wire: list[bytes], limits: Limits) -> Checks[Request | None]:
    try:
        envelope = kind.FromString(wire.pop())
    except DecodeError as error:
        raise Malformed("", f"is not a {kind.__name__}, or has text that is not UTF-8") from error
    charged = isinstance(envelope, CheckRequest) and envelope.charge_quota
    if envelope.HasField("request"):
        return _read_request(envelope.request)._replace(charge_quota=charged)
    if endpoint := envelope.openai.WhichOneof("body"):
        dialect = CHAT if endpoint == "chat" else COMPLETIONS
        decode = dialect.submission(getattr(envelope.openai, endpoint)).take()
    elif not isinstance(envelope, GenerateRequest) and envelope.HasField("http"):
        path = envelope.http.path
        found = None if is_barred("POST", path, limits) else dialect_of(path)
        sent = envelope.http.body
        body = found.submission(sent) if found else unknown_path("POST", path, limits, sent)
        decode = body.take()
    else:
        raise Malformed("", "is empty. Set one of its inputs")
    # It holds one more copy of the body.
    del envelope
    request = yield from decode(limits)
    return request and request._replace(charge_quota=charged)


def _read_request(sent: GenerationRequest) -> Request:
    if not sent.prompts:
        raise Malformed("prompts", "is empty, but at least 1 prompt is needed")
    values = {field.name: value for field, value in sent.params.ListFields()}
    if biases := values.get("logit_bias"):
        values["logit_bias"] = Lazy(biases, biases.items)
    if sequences := values.get("bad_token_sequences"):
        values["bad_token_sequences"] = Lazy(sequences, lambda: (each.ids for each in sequences))
    return Request(
        model=sent.model,
        prompts=Lazy(sent.prompts, partial(_read_prompts, sent)),
        params=Params(**values),
        spell=_spell,
        rewrite=partial(_rewrite, sent),
        find=lambda name: name if name in values else None,
        delivery=Delivery(flex=sent.service_tier == FLEX),
    )


def _read_prompts(sent: GenerationRequest) -> Iterator[Prompt]:
    for position, prompt in enumerate(sent.prompts):
        field = f"prompts[{position}]"
        match prompt.WhichOneof("kind"):
            case "text":
                yield Text(f"{field}.text", prompt.text)
            case "tokens":
                yield Tokens(f"{field}.tokens", prompt.tokens.ids)
            case "chat":
                yield _read_chat(f"{field}.chat.messages", prompt.chat)
            case _:
                raise Malformed(field, "is empty. Set text, tokens or chat")


def _read_chat(field: str, chat: generation_pb2.Chat) -> Chat:
    if not chat.messages:
        raise Malformed(field, "is empty, but at least 1 message is needed")

    def read() -> Iterator[Message]:
        for position, message in enumerate(chat.messages):
            if not message.role:
                raise Malformed(f"{field}[{position}].role", "is empty")
            yield Message(message.role, [message.content])

    return Chat(field, Lazy(chat.messages, read))


def _spell(name: str) -> str:
    return name if name == "prompts" else f"params.{name}"


def _rewrite(sent: GenerationRequest, changes: Mapping[str, Any]) -> GenerationRequest:
    values = dict(changes)
    if "bad_token_sequences" in values:
        values["bad_token_sequences"] = [{"ids": ids} for ids in values["bad_token_sequences"]]
    rewritten = GenerationRequest()
    rewritten.CopyFrom(sent)
    rewritten.model = values.pop("model", sent.model)
    for field, _ in sent.params.ListFields():
        if field.name in values:
            rewritten.params.ClearField(field.name)  # type: ignore[arg-type]
    rewritten.params.MergeFrom(generation_pb2.SamplingParams(**values))
    return rewritten
