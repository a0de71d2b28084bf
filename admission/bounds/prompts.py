"""Prompts as tokens, counted no further than the answer needs."""

import math
from typing import NamedTuple

from admission.bounds import estimates
from admission.bounds.config import ValidationConfig
from admission.bounds.findings import Checks, Reading, violation
from admission.bounds.limits import Limits, longest_prompt
from admission.bounds.table import DEFAULTS
from admission.bounds.vocabulary import check_ids
from admission.model import Model
from admission.model.chat import RenderError
from admission.model.messages import render
from admission.model.tokenizer import Encoded
from admission.request import Chat, Embedded, Prompt, Purpose, Request, Text, Tokens
from admission.v1 import verdict_pb2 as pb

BOUND = pb.BOUND_PROMPT_TOKENS
FRAME = 2 * estimates.TOKENS_PER_MESSAGE


class Length(NamedTuple):
    """A prompt's tokens, as a range."""

    least: int
    most: int
    exact: bool
    # Set where the prompt was encoded whole.
    ids: list[int]


def count_prompts(
    request: Request, model: Model | None, config: ValidationConfig, limits: Limits
) -> Checks[list[Length]]:
    lengths: list[Length] = []
    like = model if model and model.tokenizer else config.models.any()
    fits = longest_prompt(model, request.purpose is Purpose.GENERATE)
    budget = min(limits.of(pb.BOUND_REQUEST_TOKENS), limits.of(pb.BOUND_CACHE_TOKENS))
    longest = limits.of(BOUND)
    if config.observes:
        # The request runs whatever limit it passes, so all of it is counted.
        budget, longest = max(budget, DEFAULTS[pb.BOUND_REQUEST_TOKENS]), fits
    # The most of a prompt that the engine keeps. -1 asks it to keep what fits beside the output.
    cut = request.params.truncate_prompt_tokens
    kept = math.inf if cut is None else min(cut, fits) if cut > 0 else fits
    unplaced = sum(estimates.of_text(estimates.as_text(each), like) for each in request.unplaced)
    for other in request.other_prompts:
        if len(other.ids) <= min(longest, budget):
            yield from check_ids(other.field, list(other.ids), model)

    for prompt in request.prompts:
        limit = int(min(longest, kept, budget))
        encoded = yield from _encode(request, prompt, limit, model, config)
        least = encoded.length if encoded else 0
        most = least if encoded else estimates.estimate(prompt, like)
        most += unplaced
        for part in (media := estimates.media_of(prompt)):
            most += estimates.of_media(part, model, like) if most <= min(limit, fits) else 0
        # An engine may leave out a part that it doesn't know, with the message around it.
        least = least if all(part.kind for part in media) else max(0, least - FRAME * len(media))
        if most > kept:
            # What fits depends on the output, which may take all but one token.
            least, most = min(least, int(kept)) if kept < fits else 1, int(kept)
        field = prompt.field
        for other in request.other_prompts:
            field = other.field if len(other.ids) > most else field
            least, most = min(least, len(other.ids)), max(most, len(other.ids))
        whole = encoded is not None and (encoded.whole or encoded.length > kept)
        exact = whole and least == most and not (request.unplaced or media)
        length = Length(least, int(min(most, fits)), exact, encoded.ids if encoded else [])

        if exact and not most:
            message = f"{field} has no tokens, but at least 1 is needed."
            yield violation(pb.REASON_INVALID_VALUE, BOUND, field, message, observed=0)
        yield (reading := _reading(field, length, limits.of(BOUND), fits))
        lengths.append(length)
        budget -= length.most
        # Past the budget, the cost's own bounds refuse on what has been counted so far.
        if reading.observed > longest or budget < 0:
            break
    return lengths


def _reading(field: str, length: Length, limit: float, fits: float) -> Reading:
    """The context refuses only what is sure to overflow it, and a tenant's limit what is likely."""
    if length.exact:
        has, observed = "has", length.least
    elif length.least > limit:
        has, observed = "has at least", length.least
    else:
        has, observed = "has about", length.most
    # Agents shorten their history on "maximum context length" or "prompt is too long".
    says = (
        f"This {'model' if observed > limit == fits else 'tenant'}'s maximum context length allows "
        f"a prompt of {{limit}} tokens, but {{field}} {has} {{observed}}. "
        "The prompt is too long: shorten it."
    )
    return Reading(BOUND, field, observed, says)


def _encode(
    request: Request, prompt: Prompt, limit: int, model: Model | None, config: ValidationConfig
) -> Checks[Encoded | None]:
    """None where the engine's own count can't be known."""
    if isinstance(prompt, Tokens):
        if len(prompt.ids) > limit and request.params.truncate_prompt_tokens is None:
            return Encoded([], len(prompt.ids))
        ids = list(prompt.ids)
        yield from check_ids(prompt.field, ids, model)
        return Encoded(ids, len(ids))
    if not (model and model.tokenizer) or isinstance(prompt, Embedded):
        return None
    encoded: Encoded | None
    if isinstance(prompt, Text):
        encoded = model.tokenizer.encode_within(prompt.text, limit, framed=prompt.framed)
    else:
        encoded = yield from _encode_chat(prompt, model, limit, config)
    if encoded and model.tokenizer.size > model.vocabulary:
        yield from check_ids(prompt.field, encoded.ids, model)
    return encoded


def _encode_chat(
    chat: Chat, model: Model, limit: int, config: ValidationConfig
) -> Checks[Encoded | None]:
    tokenizer, ours = model.tokenizer, config.rules.takes_ids
    assert tokenizer
    reason, problem = (
        pb.REASON_UNSUPPORTED,
        "The model has no chat template. Send the prompt as text.",
    )
    if model.template and not chat.own_template:
        try:
            text = render(chat, model.template, tokenizer.controls if ours else None)
        except RenderError as error:
            reason = pb.REASON_INVALID_VALUE
            problem = f"The model's chat template rejects {chat.field}: {error}"
        else:
            if ours:
                return tokenizer.encode_chat(text, limit)
            # Only the ids show whether one is past the model's vocabulary.
            if chat.framed or tokenizer.size > model.vocabulary:
                return tokenizer.encode_within(text, limit, framed=chat.framed)
            return tokenizer.count_chat(text, limit, config.tenant)
    # Another engine may have a template that works, so its count is estimated.
    if ours:
        yield violation(reason, pb.BOUND_CHAT_TEMPLATE, chat.field, problem)
    return None
