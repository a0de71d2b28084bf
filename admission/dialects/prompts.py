"""`prompt` in its four forms, and `messages` with their parts and tool turns."""

from itertools import chain
from typing import Any

from admission.dialects import values
from admission.dialects.engine_fields import PATCH_COUNTS
from admission.request import (
    Embedded,
    Entries,
    Lazy,
    Malformed,
    Media,
    Message,
    Prompt,
    Text,
    Tokens,
)

# Keys of a message that chat templates read.
TEMPLATE_KEYS = (
    *("name", "task", "tools", "tool_calls", "tool_call_id"),
    *("reasoning", "reasoning_content"),
)
# Types of content part that are text, and the key that holds it.
TEXT_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **{"refusal": "refusal", "thinking": "thinking"},
}
# Keys that hold media, whatever their part's type says, and the kind that each holds.
MEDIA_KEYS = {
    **dict.fromkeys(("image_url", "image_embeds"), "image"),
    **dict.fromkeys(("audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video_url", "video_embeds"), "video"),
}


def read_prompt(field: str, value: Any, framed: bool) -> Entries[Prompt]:
    def one(field: str, value: Any) -> Prompt:
        if isinstance(value, str):
            return Text(field, value, framed)
        if isinstance(value, list):
            return Tokens(field, values.token_ids(field, value))
        raise Malformed(field, "must be a string or a list of token ids")

    if isinstance(values.present(field, value), list) and isinstance(value[0], str | list):
        return values.list_of(one)(field, value)
    return [one(field, value)]


def with_embeddings(prompts: Entries[Prompt], field: str, value: Any) -> Entries[Prompt]:
    """Each string of base64 is one more prompt."""
    sent = values.strings(field, values.present(field, value))
    embedded = (Embedded(field, len(each) * 3 // 4) for each in sent)
    return Lazy(range(len(prompts) + len(sent)), lambda: chain(prompts, embedded))


def read_messages(field: str, value: Any) -> Entries[Message]:
    return values.list_of(read_message)(field, values.present(field, value))


def read_message(field: str, value: Any) -> Message:
    role = values.mapping(field, value).get("role")
    if not role or not isinstance(role, str):
        raise Malformed(f"{field}.role", "must be a role's name, such as user")
    extra = {key: value[key] for key in TEMPLATE_KEYS if value.get(key) is not None}
    return Message(role, read_content(f"{field}.content", value.get("content")), extra)


def read_content(field: str, content: Any) -> list[str | Media] | None:
    if content is None:
        return None
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise Malformed(field, "must be a string or a list of parts")
    return [
        part if isinstance(part, str) else _part(f"{field}[{position}]", part)
        for position, part in enumerate(content)
    ]


def _part(field: str, part: Any) -> str | Media:
    kind = values.mapping(field, part).get("type")
    # vLLM ignores the type of a part that has a uuid.
    if isinstance(kind, str) and (key := TEXT_PARTS.get(kind)) and part.get("uuid") is None:
        return values.string(f"{field}.{key}", part.get(key))
    # An engine caches a part's content under its uuid, for every tenant alike.
    unsafe = ["uuid"] if part.get("uuid") is not None else []
    for source in (part, *(part[key] for key in MEDIA_KEYS.keys() & part.keys())):
        unsafe += filter(source.get, PATCH_COUNTS) if isinstance(source, dict) else ()
    for key in MEDIA_KEYS.keys() & part.keys():
        return Media(field, MEDIA_KEYS[key], part[key], unsafe)
    return Media(field, "", part, unsafe)
