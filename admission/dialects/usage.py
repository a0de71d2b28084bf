"""What a reply used, read from Envoy's report of it.

The meter, admission/envoy/meter.lua, passes on the engine's usage objects without knowing what
they mean. Each API counts in its own way, and that is known here.
"""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

from pydantic import BaseModel, NonNegativeInt

Json = Mapping[str, Any]

# Messages counts these parts of a prompt beside its input_tokens. The other APIs include them.
CACHE_KEYS = ("cache_read_input_tokens", "cache_creation_input_tokens")


class Metered(NamedTuple):
    # The reply's HTTP status, or 0 if no headers came.
    status: int = 0
    streamed: bool = False
    # The status was 300 or more, or the stream had an error event.
    failed: bool = False
    # With the cached ones. None if the engine gave nothing believable. Unless the figures are
    # final, this may leave out some prompts of a request that has several.
    prompt_tokens: int | None = None
    # None if the engine does not say.
    cached_tokens: int | None = None
    # The engine's last figure plus an estimate for the events after it, or for a stream without
    # usage the estimate alone. None for a whole reply without usage, and for no reply.
    output_tokens: int | None = None
    # These are the engine's closing figures, and nothing is estimated.
    final: bool = False
    # When the first and the last token passed, by Envoy's wall clock. 0 if none did.
    first_at: float = 0
    last_at: float = 0


class _Note(BaseModel):
    """What the meter saw."""

    status: int
    streamed: bool
    failed: bool
    # The stream came as far as its [DONE].
    done: bool
    # Tokens in all events, and in those after the last usage.
    estimate: NonNegativeInt
    unreported: NonNegativeInt
    # In milliseconds.
    first: float = 0
    last: float = 0
    # The usage of message_start, the last usage of the whole request, and each choice's last.
    opening: Json | None
    closing: Json | None
    choices: dict[int, Json]


class _Figures(NamedTuple):
    """An engine's own figures. It gave none if the prompt has no tokens."""

    prompt: int = 0
    cached: int | None = None
    output: int = 0


def read_report(entries: Mapping[str, str], api: str) -> Metered:
    """`api` is "openai", "responses" or "messages". Raises ValueError if no meter wrote this."""
    if not entries.get("metered"):
        # No reply began.
        return Metered()
    note = _Note.model_validate(json.loads(entries["metered"]))
    seen = Metered(note.status, note.streamed, note.failed)
    seen = seen._replace(first_at=note.first / 1000, last_at=note.last / 1000)
    figures, closed = _figures(note, api)
    if not figures.prompt:
        return seen._replace(output_tokens=note.estimate if note.streamed else None)
    # An engine that says it has made nothing is not believed against the text that it sent.
    estimated = note.unreported if figures.output else note.estimate
    return seen._replace(
        prompt_tokens=figures.prompt,
        cached_tokens=figures.cached and min(figures.cached, figures.prompt),
        output_tokens=figures.output + estimated,
        final=closed and not estimated,
    )


def _figures(note: _Note, api: str) -> tuple[_Figures, bool]:
    """The latest believable figures, and whether the engine has closed its count with them."""
    opening, closing = note.opening or {}, note.closing or {}
    # A server that translates another API to chat may pass the chat's usage on as it is.
    if (figures := _openai(closing)).prompt:
        return figures, True
    if api == "messages":
        later = {key: value for key, value in closing.items() if value is not None}
        figures = _messages({**opening, **later})
        return figures._replace(prompt=figures.prompt or _messages(opening).prompt), bool(later)
    if api == "responses":
        return _inclusive(closing, "input_tokens", "output_tokens"), True
    return _sum_of_choices(note.choices), note.done


def _sum_of_choices(usages: Mapping[int, Json]) -> _Figures:
    """Each choice counts its own output, and repeats the size of its prompt.

    The choices of one prompt are neighbours, so a change of size marks the next prompt. Two
    prompts of one size look like one, which makes the sum a lower bound.
    """
    choices = [_openai(usages[index]) for index in sorted(usages)]
    prompts = [next(alike) for _, alike in groupby(choices, key=lambda each: each.prompt)]
    cached = [each.cached for each in prompts if each.cached is not None]
    return _Figures(
        sum(each.prompt for each in prompts),
        sum(cached) if cached else None,
        sum(each.output for each in choices),
    )


def _openai(usage: Json) -> _Figures:
    return _inclusive(usage, "prompt_tokens", "completion_tokens")


def _inclusive(usage: Json, prompt_key: str, output_key: str) -> _Figures:
    cached = _stated(usage.get(f"{prompt_key}_details"), "cached_tokens")
    return _Figures(_count(usage, prompt_key), cached, _count(usage, output_key))


def _messages(usage: Json) -> _Figures:
    prompt = sum(_count(usage, key) for key in ("input_tokens", *CACHE_KEYS))
    return _Figures(prompt, _stated(usage, CACHE_KEYS[0]), _count(usage, "output_tokens"))


def _count(usage: object, key: str) -> int:
    return _stated(usage, key) or 0


def _stated(usage: object, key: str) -> int | None:
    value = usage.get(key) if isinstance(usage, Mapping) else None
    return value if type(value) is int and value >= 0 else None
