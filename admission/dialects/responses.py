"""OpenAI's Responses, turned into a chat as vLLM turns it."""

import json
from collections.abc import Iterator
from typing import Any

from admission.dialects import reading, values
from admission.dialects.document import Document
from admission.dialects.prompts import read_content, read_message
from admission.request import Lazy, Media, Message, Request

# The engine adds a stored history that we never see.
STORED = ("previous_response_id", "conversation", "prompt", "previous_input_messages")
# A custom tool is shown to the model as a function that takes one string.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": ["input"],
    "additionalProperties": False,
}


def read(document: Document) -> Request:
    body, sent = document.fields, reading.known(document, without=reading.ONLY_IN_CHAT)
    stored = [body[key] for key in STORED if body.get(key)]
    items = body.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    items = values.sequence("input", items or [] if stored else values.present("input", items))

    sent["tools"] = list(_tools(values.sequence("tools", sent.get("tools", []))))
    sent |= {field: list(_tools(tools)) for field, tools in reading.tools_in("input", items)}
    sent["reasoning_effort"] = values.mapping("reasoning", body.get("reasoning") or {}).get(
        "effort"
    )
    sent["text.format"] = values.mapping("text", body.get("text") or {}).get("format")
    if body.get("truncation") == "auto":
        sent["truncate_prompt_tokens"] = -1
    last = items[-1] if items and isinstance(items[-1], dict) else {}
    unfinished = last.get("status") in ("in_progress", "incomplete")
    continues = unfinished and last.get("type", "message") in ("message", "reasoning")
    sent |= {"continue_final_message": continues, "add_generation_prompt": not continues}
    sent = {key: value for key, value in sent.items() if value is not None}

    messages = Lazy(items, lambda: _messages(body.get("instructions"), items))
    chat = reading.chat("input", messages, sent)
    request = reading.request(
        document, sent, [chat], prompts="input", max_tokens="max_output_tokens"
    )
    previous = values.string("previous_response_id", body.get("previous_response_id") or "")
    return request._replace(
        unplaced=[*request.unplaced, *stored],
        delivery=request.delivery._replace(continues=previous),
        # vLLM makes this the response's id.
        response_id=str(body.get("request_id") or ""),
    )


def _messages(instructions: Any, items: list[Any]) -> list[Message]:
    messages = []
    if instructions:
        messages.append(Message("system", [values.string("instructions", instructions)]))
    for position, item in enumerate(items):
        new = _message(f"input[{position}]", values.mapping(f"input[{position}]", item))
        if messages and (joined := _joined(messages[-1], new)):
            messages[-1] = joined
        else:
            messages.append(new)
    return messages


def _message(field: str, item: dict[str, Any]) -> Message:
    match item.get("type"):
        case "function_call" | "custom_tool_call" as kind:
            name, arguments = item.get("name"), item.get("arguments")
            if item.get("namespace"):
                name = f"{item['namespace']}__{name}"
            if kind == "custom_tool_call":
                arguments = json.dumps({"input": item.get("input") or ""})
            function = {"name": name, "arguments": arguments}
            call = {"id": item.get("call_id"), "function": function, "type": "function"}
            return Message("assistant", None, {"tool_calls": [call]})
        case "function_call_output" | "custom_tool_call_output":
            output = item.get("output")
            text = output if isinstance(output, str | list) else json.dumps(output)
            content = read_content(f"{field}.output", text)
            return Message("tool", content, {"tool_call_id": item.get("call_id")})
        case "reasoning":
            parts = item.get("content") or item.get("summary")
            first = parts[0] if parts and isinstance(parts, list) else None
            thought = first.get("text") if isinstance(first, dict) else first
            return Message("assistant", None, {"reasoning": thought or ""})
        case "message" | None if "role" in item:
            return read_message(field, item)
    return Message("user", [Media(field, "", item)])


def _joined(last: Message, new: Message) -> Message | None:
    """The reasoning, text and calls of one turn are separate items, and one message."""
    if not last.role == new.role == "assistant":
        return None
    if last.content is not None and new.content is not None:
        return None
    if "reasoning" in last.extra and "reasoning" in new.extra:
        return None
    extra = {**last.extra, **new.extra}
    earlier, later = last.extra.get("tool_calls"), new.extra.get("tool_calls")
    if isinstance(earlier, list) and isinstance(later, list):
        extra["tool_calls"] = earlier + later
    return Message("assistant", last.content if new.content is None else new.content, extra)


def _tools(tools: list[Any], prefix: str = "") -> Iterator[Any]:
    """In the chat API's form. A tool that the server would run stays as it is."""
    for tool in tools:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind == "namespace" and isinstance(tool.get("tools"), list) and not prefix:
            yield from _tools(tool["tools"], f"{tool.get('name')}__")
        elif kind in ("function", "custom"):
            function = tool | {"name": f"{prefix}{tool.get('name')}"}
            if kind == "custom":
                function["parameters"] = CUSTOM_PARAMETERS
            yield {"type": "function", "function": function}
        else:
            yield tool
