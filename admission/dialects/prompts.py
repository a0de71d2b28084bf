"""`prompt` in its four forms, and `messages` with their parts and tool turns."""

from typing import Any

from admission.bounds.request import Chat, Entries, Malformed, Message, Prompt, Text, Tokens
from admission.dialects import values

# Keys of a message that chat templates read.
TEMPLATE_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
# Types of content part that are text, and the key that holds it.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def read_prompt(value: Any) -> Entries[Prompt]:
    if value is None or value == []:
        raise Malformed("prompt", "is missing or empty")
    if isinstance(value, list) and isinstance(value[0], str | list):
        return values.list_of(_one_prompt)("prompt", value)
    return [_one_prompt("prompt", value)]


def read_messages(value: Any) -> Entries[Prompt]:
    if value is None or value == []:
        raise Malformed("messages", "is missing or empty")
    return [Chat("messages", values.list_of(_message)("messages", value))]


def _one_prompt(field: str, value: Any) -> Prompt:
    if isinstance(value, str):
        return Text(field, value)
    if isinstance(value, list):
        return Tokens(field, values.token_ids(field, value))
    raise Malformed(field, "must be a string or a list of token ids")


def _message(field: str, value: Any) -> Message:
    if not isinstance(value, dict):
        raise Malformed(field, "must be an object")
    role, content = value.get("role"), value.get("content")
    if not role or not isinstance(role, str):
        raise Malformed(f"{field}.role", "must be a role's name, such as user")
    extra = {key: value[key] for key in TEMPLATE_KEYS if value.get(key)}
    if content is None or isinstance(content, str):
        return Message(role, content or "", extra)
    if not isinstance(content, list):
        raise Malformed(f"{field}.content", "must be a string or a list of parts")
    texts, media = [], None
    for position, part in enumerate(content):
        if isinstance(part, str):
            texts.append(part)
        elif not isinstance(part, dict):
            raise Malformed(f"{field}.content[{position}]", "must be an object")
        elif isinstance(kind := part.get("type"), str) and (key := TEXT_PARTS.get(kind)):
            texts.append(values.string(f"{field}.content[{position}].{key}", part.get(key)))
        else:
            media = media or f"{field}.content[{position}]"
    return Message(role, "\n".join(texts), extra, media)
