"""Prompts as tokens, counted no further than the answer needs."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from admission.bounds.findings import Findings
from admission.bounds.request import Chat, Prompt, Request, Text, Tokens
from admission.bounds.vocabulary import check_ids
from admission.model import Model
from admission.model.chat import RenderError
from admission.model.tokenizer import Encoded, decoded
from admission.v1 import verdict_pb2 as pb

# For estimates. They lean high, so that a retry timed by one is seldom early.
CHARACTERS_PER_TOKEN = 3
TOKENS_PER_MESSAGE = 6
TOKENS_PER_CHAT = 32

# Agents shorten their history when they see the words "maximum context length".
OVERFLOW = (
    "This model's maximum context length allows a prompt of {limit} tokens, "
    "but {field} has at least {observed}. Shorten it."
)


@dataclass(slots=True)
class Counted:
    lengths: list[int] = field(default_factory=list)
    # Only a sampler needs these, and a guard's may be missing.
    ids: list[list[int]] = field(default_factory=list)
    estimated: bool = False


def count_prompts(
    request: Request, prompts: list[Prompt], model: Model | None, guard: bool, findings: Findings
) -> Counted:
    counted = Counted()
    budget = min(findings.limit(pb.BOUND_REQUEST_TOKENS), findings.limit(pb.BOUND_CACHE_TOKENS))
    kept = _kept_tokens(request, model)
    extras = _estimate(request.prompt_extras, model) if request.prompt_extras else 0
    for prompt in prompts:
        limit = int(min(findings.limit(pb.BOUND_PROMPT_TOKENS), kept, budget))
        encoded = _encode(request, prompt, limit, model, guard, findings)
        if findings.violations.keys() & {pb.BOUND_CHAT_TEMPLATE, pb.BOUND_VOCABULARY}:
            break
        if encoded is None:
            counted.estimated = True
            own = _estimate("\n".join(_texts(prompt)), model) if model else guess_tokens(prompt)
            length = int(min(extras + own, kept, model.context_tokens - 1 if model else math.inf))
            # Overflow is left to the engine, but adding a tool lifts no operator's limit.
            fits = not model or findings.at_most(
                pb.BOUND_PROMPT_TOKENS, prompt.field, length, OVERFLOW
            )
        else:
            length = int(min(encoded.length, kept))
            fits = _check_length(prompt.field, length, findings)
            counted.ids.append(encoded.ids)
        counted.lengths.append(length)
        budget -= length
        # Past the budget, the cost's own bounds refuse on what has been counted so far.
        if not fits or budget < 0:
            break
    return counted


def guess_tokens(prompt: Prompt) -> int:
    """A prompt's length without a tokenizer."""
    if isinstance(prompt, Tokens):
        return len(prompt.ids)
    framing = 1
    if isinstance(prompt, Chat):
        framing = TOKENS_PER_CHAT + TOKENS_PER_MESSAGE * len(prompt.messages)
    return framing + sum(map(len, _texts(prompt))) // CHARACTERS_PER_TOKEN


def _kept_tokens(request: Request, model: Model | None) -> float:
    """The most of a prompt that the engine keeps. -1 asks it to keep what fits."""
    wanted = request.params.truncate_prompt_tokens
    if wanted is None:
        return math.inf
    fits = model.context_tokens - 1 if model else math.inf
    return min(wanted, fits) if wanted > 0 else fits


def _encode(
    request: Request,
    prompt: Prompt,
    limit: int,
    model: Model | None,
    guard: bool,
    findings: Findings,
) -> Encoded | None:
    """None where the count is uncertain."""
    if isinstance(prompt, Tokens):
        if len(prompt.ids) > limit and request.params.truncate_prompt_tokens is None:
            return Encoded([], len(prompt.ids))
        ids = list(prompt.ids)
        check_ids(prompt.field, ids, model, findings)
        return Encoded(ids, len(ids))
    if not model or request.prompt_extras is not None:
        return None
    if isinstance(prompt, Text):
        encoded: Encoded | None = model.tokenizer.encode_within(prompt.text, limit, framed=True)
    elif guard:
        encoded = _encode_chat_as_engine(prompt, limit, model)
    else:
        encoded = _encode_chat(prompt, limit, model, findings)
    if encoded and model.tokenizer.size > model.vocabulary:
        check_ids(prompt.field, encoded.ids, model, findings)
    return encoded


def _encode_chat(chat: Chat, limit: int, model: Model, findings: Findings) -> Encoded | None:
    problem = "The model has no chat template. Send the prompt as text."
    if model.template:
        try:
            rendered = model.template.render(model.tokenizer.controls.disarm(_messages(chat)))
        except RenderError as error:
            problem = f"The model's chat template rejects {chat.field}: {error}"
        else:
            return model.tokenizer.encode_chat(rendered, limit)
    reason = pb.REASON_INVALID_VALUE if model.template else pb.REASON_UNSUPPORTED
    findings.refuse(reason, pb.BOUND_CHAT_TEMPLATE, chat.field, problem)
    return None


def _encode_chat_as_engine(chat: Chat, limit: int, model: Model) -> Encoded | None:
    uncertain = any(m.media or (m.extra and m.extra.get("tool_calls")) for m in chat.messages)
    if uncertain or not model.template:
        return None
    try:
        return model.tokenizer.encode_within(model.template.render(_messages(chat)), limit)
    except RenderError:
        return None


def _estimate(text: str, model: Model | None) -> int:
    if not model:
        return len(text) // CHARACTERS_PER_TOKEN
    return model.tokenizer.encode_within(text, model.context_tokens).length


def _check_length(field: str, length: int, findings: Findings) -> bool:
    if length == 0:
        message = f"{field} has no tokens, but at least 1 is needed."
        findings.refuse(pb.REASON_INVALID_VALUE, pb.BOUND_PROMPT_TOKENS, field, message, observed=0)
        return False
    return findings.at_most(pb.BOUND_PROMPT_TOKENS, field, length, OVERFLOW)


def _messages(chat: Chat) -> list[dict[str, Any]]:
    return [{"role": m.role, "content": m.content, **(m.extra or {})} for m in chat.messages]


def _texts(prompt: Prompt) -> list[str]:
    if isinstance(prompt, Chat):
        return [
            each.content + json.dumps(each.extra, ensure_ascii=False)
            if each.extra
            else each.content
            for each in prompt.messages
        ]
    return [decoded(prompt.text)] if isinstance(prompt, Text) else []
