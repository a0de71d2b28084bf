"""Anthropic's Messages, turned into a chat as vLLM turns it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from admission.dialects import reading, values
from admission.dialects.document import Document
from admission.model.messages import BILLING_LINE
from admission.request import Lazy, Malformed, Media, Message, Request
from admission.v1.generation_pb2 import GenerationRequest

TOOL_CHANGES = ("tool_addition", "tool_removal")
# Blocks that are no part of a message's content.
SILENT = ("redacted_thinking", *TOOL_CHANGES)
# A thinking budget is at least this, and less than max_tokens.
LEAST_THINKING = 1024


def read(document: Document) -> Request:
    body, sent = document.fields, reading.known(document, without=reading.ONLY_IN_CHAT)
    turns = values.sequence("messages", values.present("messages", sent.get("messages")))
    output = values.mapping("output_config", body.get("output_config") or {})
    thinking = values.mapping("thinking", body.get("thinking") or {})
    choice = values.mapping("tool_choice", sent.get("tool_choice", {}))
    sent |= {
        "tools": [
            *map(_tool, _final_tools(values.sequence("tools", sent.get("tools", [])), turns))
        ],
        "tool_choice": {"any": "required", "none": "none", "tool": choice}.get(
            str(choice.get("type"))
        ),
        "reasoning_effort": "none" if thinking.get("type") == "disabled" else output.get("effort"),
        "output_config.format": output.get("format"),
        "output_format": body.get("output_format"),
    }
    sent = {key: value for key, value in sent.items() if value is not None}
    chat = reading.chat("messages", Lazy(turns, lambda: _messages(body.get("system"), turns)), sent)
    request = reading.request(document, sent, [chat], prompts="messages", stop="stop_sequences")
    if not isinstance(thinks := thinking.get("budget_tokens"), int):
        return request

    def rewrite(new: Mapping[str, Any]) -> GenerationRequest | bytes:
        if (most := new.get("max_tokens", math.inf)) <= thinks:
            new = {**new, "thinking": thinking | {"budget_tokens": most - 1}}
        return request.rewrite(new)

    return request._replace(rewrite=rewrite, least_max_tokens=LEAST_THINKING + 1)


def _final_tools(declared: list[Any], turns: list[Any]) -> list[Any]:
    """System turns add and remove tools, and vLLM gives the model those that are left."""
    contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
    blocks = (block for each in contents if isinstance(each, list) for block in each)
    changes = [b for b in blocks if isinstance(b, dict) and b.get("type") in TOOL_CHANGES]
    if not changes:
        return declared
    tools = {str(tool.get("name")): dict(tool) for tool in declared if isinstance(tool, dict)}
    is_removed = {}
    for block in changes:
        if not isinstance(change := block.get("tool"), dict):
            raise Malformed("messages", f"has a {block['type']} block without a tool")
        if change.get("type") != "tool_reference" and isinstance(change.get("definition"), dict):
            tools[name := str(change["definition"].get("name"))] = dict(change["definition"])
        elif (name := str(change.get("name"))) in tools:
            tools[name]["defer_loading"] = None
        is_removed[name] = block["type"] == "tool_removal"
    return [tool for name, tool in tools.items() if not is_removed.get(name)]


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    return {"type": "function", "function": tool | {"parameters": tool.get("input_schema")}}


def _messages(system: Any, turns: list[Any]) -> Iterator[Message]:
    if system and isinstance(system, str):
        yield Message("system", [system])
    elif system:
        yield from _system("system", system)
    for position, turn in enumerate(turns):
        field = f"messages[{position}]"
        role, content = values.mapping(field, turn).get("role"), turn.get("content")
        if not role or not isinstance(role, str):
            raise Malformed(f"{field}.role", "must be user or assistant")
        if role == "system":
            yield from _system(f"{field}.content", content)
        else:
            yield from _turn(f"{field}.content", role, content)


def _system(field: str, content: Any) -> Iterator[Message]:
    parts = [_part(*each) for each in _blocks(field, content) if each[1].get("type") not in SILENT]
    texts = [part for part in parts if isinstance(part, str) and not part.startswith(BILLING_LINE)]
    if others := [part for part in parts if not isinstance(part, str)]:
        yield Message("system", ["".join(texts), *others])
    elif any(texts):
        yield Message("system", ["".join(texts)])


def _turn(field: str, role: str, content: Any) -> Iterator[Message]:
    parts: list[str | Media] = []
    thoughts, calls = [], []
    for place, block in _blocks(field, content):
        match block.get("type"):
            case "thinking":
                thoughts.append(values.string(f"{place}.thinking", block.get("thinking") or ""))
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case "tool_result":
                result = _blocks(f"{place}.content", block.get("content") or "")
                answers = {"tool_call_id": block.get("tool_use_id")}
                yield Message("tool", [_part(*each) for each in result], answers)
            case kind if kind not in SILENT:
                parts.append(_part(place, block))
    extra: dict[str, Any] = {"tool_calls": calls} if calls else {}
    if thoughts:
        extra["reasoning"] = "".join(thoughts)
    if parts or role != "user":
        yield Message(role, parts, extra)


def _blocks(field: str, content: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(content, str):
        yield field, {"type": "text", "text": content}
    else:
        for position, block in enumerate(values.sequence(field, content)):
            yield f"{field}[{position}]", values.mapping(f"{field}[{position}]", block)


def _part(field: str, block: dict[str, Any]) -> str | Media:
    match block.get("type"):
        case "text":
            return values.string(f"{field}.text", block.get("text") or "")
        case "image":
            return Media(field, "image", block.get("source"))
    return Media(field, "", block)
