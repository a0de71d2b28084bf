"""Prompts as tokens, counted no further than the answer needs."""

import json
import math
from typing import Any, NamedTuple

from admission.bounds.findings import Checks, Reading, violation
from admission.bounds.limits import Limits
from admission.bounds.request import Chat, Prompt, Request, Text, Tokens
from admission.bounds.terms import Rules
from admission.bounds.vocabulary import check_ids
from admission.model import Model
from admission.model.tokenizer import Encoded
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


class Length(NamedTuple):
    """A prompt's tokens, as a range. Where the count is exact, its ends are equal."""

    least: int
    most: int
    ids: list[int]


def count_prompts(
    request: Request, model: Model | None, rules: Rules, limits: Limits
) -> Checks[list[Length]]:
    lengths: list[Length] = []
    budget = min(limits.of(pb.BOUND_REQUEST_TOKENS), limits.of(pb.BOUND_CACHE_TOKENS))
    fits = model.context_tokens - 1 if model else math.inf
    # The most of a prompt that the engine keeps. -1 asks it to keep what fits.
    cut = request.params.truncate_prompt_tokens
    kept = math.inf if cut is None else min(cut, fits) if cut > 0 else fits
    extras = _estimate(request.prompt_extras, model) if request.prompt_extras else 0
    for prompt in request.prompts:
        limit = int(min(limits.of(pb.BOUND_PROMPT_TOKENS), kept, budget))
        if encoded := (yield from _encode(request, prompt, limit, model, rules)):
            tokens = int(min(encoded.length, kept))
            length = Length(tokens, tokens, encoded.ids)
        else:
            own = _estimate("\n".join(_texts(prompt)), model) if model else guess_tokens(prompt)
            length = Length(0, int(min(extras + own, kept, fits)), [])
        if encoded and not length.most:
            message = f"{prompt.field} has no tokens, but at least 1 is needed."
            reason, bound = pb.REASON_INVALID_VALUE, pb.BOUND_PROMPT_TOKENS
            yield violation(reason, bound, prompt.field, message, observed=0)
        elif model or encoded:
            yield Reading(pb.BOUND_PROMPT_TOKENS, prompt.field, length.most, OVERFLOW)
        lengths.append(length)
        budget -= length.most
        # Past the budget, the cost's own bounds refuse on what has been counted so far.
        if length.most > limits.of(pb.BOUND_PROMPT_TOKENS) or budget < 0:
            break
    return lengths


def guess_tokens(prompt: Prompt) -> int:
    """A prompt's length without a tokenizer."""
    if isinstance(prompt, Tokens):
        return len(prompt.ids)
    framing = 1
    if isinstance(prompt, Chat):
        framing = TOKENS_PER_CHAT + TOKENS_PER_MESSAGE * len(prompt.messages)
    return framing + sum(map(len, _texts(prompt))) // CHARACTERS_PER_TOKEN


def for_template(chat: Chat) -> list[dict[str, Any]]:
    # Most templates predate `developer` as a name for `system`, and would lose the message.
    return [
        {"role": "system" if m.role == "developer" else m.role, "content": m.content, **m.extra}
        for m in chat.messages
    ]


def _encode(
    request: Request, prompt: Prompt, limit: int, model: Model | None, rules: Rules
) -> Checks[Encoded | None]:
    """None where the count is uncertain."""
    if isinstance(prompt, Tokens):
        if len(prompt.ids) > limit and request.params.truncate_prompt_tokens is None:
            return Encoded([], len(prompt.ids))
        ids = list(prompt.ids)
        yield from check_ids(prompt.field, ids, model)
        return Encoded(ids, len(ids))
    if not model or request.prompt_extras is not None:
        return None
    if isinstance(prompt, Text):
        encoded: Encoded | None = model.tokenizer.encode_within(prompt.text, limit, framed=True)
    else:
        encoded = yield from rules.encode_chat(prompt, model, limit)
    if encoded and model.tokenizer.size > model.vocabulary:
        yield from check_ids(prompt.field, encoded.ids, model)
    return encoded


def _estimate(text: str, model: Model | None) -> int:
    if not model:
        return len(text) // CHARACTERS_PER_TOKEN
    return model.tokenizer.encode_within(text, model.context_tokens).length


def _texts(prompt: Prompt) -> list[str]:
    if isinstance(prompt, Chat):
        return [
            m.content + json.dumps(m.extra, ensure_ascii=False) if m.extra else m.content
            for m in prompt.messages
        ]
    return [prompt.text] if isinstance(prompt, Text) else []
