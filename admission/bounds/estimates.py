"""Tokens that can't be counted: a fair guess at all that an engine might read."""

import json
import string
from collections.abc import Iterator
from typing import Any

from admission.bounds.request import Chat, Embedded, Media, Prompt, Text
from admission.model import Model
from admission.model.model import USUAL_HIDDEN_SIZE

TOKENS_PER_MESSAGE = 6
TOKENS_PER_CHAT = 32
# Without a tokenizer. Words run long, and digits, signs and other scripts short.
WORD_BYTES = (string.ascii_letters + " ").encode()
WORD_BYTES_PER_TOKEN = 5
OTHER_BYTES_PER_TOKEN = 1.75


def estimate(prompt: Prompt, like: Model | None) -> int:
    """`like` lends its tokenizer, which fits any model's better than a rule of thumb does."""
    if isinstance(prompt, Text):
        return 1 + of_text(prompt.text, like)
    if isinstance(prompt, Chat):
        framing = TOKENS_PER_CHAT + TOKENS_PER_MESSAGE * len(prompt.messages)
        return framing + of_text("\n".join(_texts(prompt)), like)
    if isinstance(prompt, Embedded):
        # A token is one row of 16-bit numbers.
        return 1 + prompt.size // (2 * (like.hidden_size if like else USUAL_HIDDEN_SIZE))
    return len(prompt.ids)


def of_media(prompt: Prompt, like: Model | None) -> int:
    """What the parts that are not text add. One of an unknown type may be read as it stands."""
    unknown = [part.value for part in media_of(prompt) if not part.kind]
    return of_text(as_text(unknown), like) if unknown else 0


def of_text(text: str, like: Model | None) -> int:
    counted = 0
    if like:
        encoded = like.tokenizer.encode_within(text, like.context_tokens)
        if encoded.whole:
            return encoded.length
        counted = encoded.length
    data = text.encode()
    other = len(data.translate(None, WORD_BYTES))
    guess = (len(data) - other) / WORD_BYTES_PER_TOKEN + other / OTHER_BYTES_PER_TOKEN
    return max(counted, round(guess))


def media_of(prompt: Prompt) -> list[Media]:
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    return [part for message in messages for part in message.media]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _texts(chat: Chat) -> Iterator[str]:
    for message in chat.messages:
        yield from (part for part in message.content or () if isinstance(part, str))
        yield from map(as_text, message.extra.values())
    yield from (as_text(value) for value in (chat.tools, *chat.variables.values()) if value)
