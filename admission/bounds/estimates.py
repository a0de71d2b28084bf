"""Tokens that can't be counted: a fair guess at all that an engine might read."""

import json
import re
import string
from collections.abc import Iterator
from typing import Any

from admission.bounds.images import pixels
from admission.model import Model
from admission.model.model import USUAL_HIDDEN_SIZE
from admission.request import Chat, Embedded, Media, Prompt, Text

TOKENS_PER_MESSAGE = 6
TOKENS_PER_CHAT = 32
# Without a tokenizer. Words run long, and digits, signs and other scripts short.
WORD_BYTES = (string.ascii_letters + " ").encode()
WORD_BYTES_PER_TOKEN = 5
OTHER_BYTES_PER_TOKEN = 1.75

# A token for each patch of 28 by 28 pixels, up to where models scale an image down.
PIXELS_PER_TOKEN = 28 * 28
IMAGE_TOKENS = (16, 16_384)
# A recording, or an image whose size we can't see.
UNSEEN_MEDIA_TOKENS = 1000
# Files and secrets, which no engine reads as text.
OPAQUE = re.compile(r'"(?:data|file_data|encrypted_content|signature)": "[^" ]*+"')


def estimate(prompt: Prompt, like: Model | None) -> int:
    """`like` lends its tokenizer, which fits any model's better than a rule of thumb does."""
    if isinstance(prompt, Text):
        return 1 + of_text(prompt.text, like)
    if isinstance(prompt, Chat):
        framing = TOKENS_PER_CHAT + TOKENS_PER_MESSAGE * len(prompt.messages)
        return framing + of_text("\n".join(texts_of(prompt)), like)
    if isinstance(prompt, Embedded):
        # A token is one row of 16-bit numbers.
        return 1 + prompt.size // (2 * (like.hidden_size if like else USUAL_HIDDEN_SIZE))
    return len(prompt.ids)


def of_media(part: Media, model: Model | None, like: Model | None) -> int:
    if not part.kind:
        # An engine that knows the type may read all of it.
        return of_text(readable(part), like)
    if part.kind == "image" and model and model.image_tokens:
        return model.image_tokens
    if part.kind == "image" and (size := pixels(part)) > 0:
        return max(IMAGE_TOKENS[0], min(size // PIXELS_PER_TOKEN, IMAGE_TOKENS[1]))
    return UNSEEN_MEDIA_TOKENS


def of_text(text: str, like: Model | None) -> int:
    counted = 0
    if like and like.tokenizer:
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


def readable(part: Media) -> str:
    return OPAQUE.sub("", as_text(part.value))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def texts_of(chat: Chat) -> Iterator[str]:
    for message in chat.messages:
        yield from (part for part in message.content or () if isinstance(part, str))
        yield from map(as_text, message.extra.values())
    yield from (as_text(value) for value in (chat.tools, *chat.variables.values()) if value)
