"""A chat as vLLM hands it to the model's template, so that both render the same text."""

import json
from collections.abc import Mapping
from typing import Any

from admission.model.chat import ChatTemplate, RenderError
from admission.model.controls import ControlTokens
from admission.request import Chat, Media, Message

# Claude Code begins its system prompt with a line that changes in every request.
BILLING_LINE = "x-anthropic-billing-header"


def render(chat: Chat, template: ChatTemplate, controls: ControlTokens | None = None) -> str:
    """With `controls`, the control tokens that a caller typed are marked, to be kept as text."""
    messages = [_message(message, template.takes_parts) for message in chat.messages]
    if not template.knows_developer and any(each["role"] == "developer" for each in messages):
        messages = _system_first(messages)
    messages = controls.disarm(messages) if controls else messages
    try:
        return template.render(messages, _variables(chat))
    except RenderError:
        # Some templates take a system message only at the start, and vLLM then moves it there.
        return template.render(_system_first(messages), _variables(chat))


def _system_first(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With one system message, at the start. `developer` is a newer name for that role."""
    system = [message for message in messages if message["role"] in ("developer", "system")]
    if not system:
        return messages
    if len(system) == 1 and system[0] is messages[0]:
        return [messages[0] | {"role": "system"}, *messages[1:]]
    merged = "\n\n".join(filter(None, (_text(message["content"]) for message in system)))
    others = [message for message in messages if message["role"] not in ("developer", "system")]
    return [{"role": "system", "content": merged}, *others]


def _variables(chat: Chat) -> dict[str, Any]:
    # A tool that is no function, such as web search, is the server's to run, and is not shown.
    tools = [_tool(each["function"]) for each in chat.tools if _has_function(each)]
    return ({"tools": tools} if tools else {}) | dict(chat.variables)


def _message(message: Message, takes_parts: bool) -> dict[str, Any]:
    role, sent = message.role, message.content or ()
    if role == "system":
        sent = list(filter(None, map(without_billing_line, sent)))
    content: Any
    if takes_parts and (role != "tool" or message.media):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
            for part in sent
            if isinstance(part, str) or part.kind
        ]
    else:
        content = "\n".join(part for part in sent if isinstance(part, str) and part)
    return {"role": role, "content": content, **_extra(role, message.extra)}


def _extra(role: str, sent: Mapping[str, Any]) -> dict[str, Any]:
    if not sent:
        return {}
    own = {"tool": "tool_call_id", "developer": "tools"}.get(role)
    extra = {key: sent[key] for key in sent if key in ("name", "task", own)}
    if role == "assistant":
        if calls := sent.get("tool_calls"):
            extra["tool_calls"] = list(map(_call, calls)) if isinstance(calls, list) else calls
        if (thought := sent.get("reasoning", sent.get("reasoning_content"))) is not None:
            extra |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), thought)
    return extra


def _call(call: Any) -> Any:
    """Templates expect a call's arguments as an object, and clients send them as a string."""
    if not _has_function(call):
        return call
    function = call["function"]
    arguments = function.get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    return call | {"function": function | {"arguments": parsed if isinstance(parsed, dict) else {}}}


def _has_function(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("function"), dict)


def _tool(sent: dict[str, Any]) -> dict[str, Any]:
    function = {key: sent.get(key) for key in ("name", "description", "parameters")}
    function |= {key: sent[key] for key in ("strict", "defer_loading") if sent.get(key) is not None}
    return {"type": "function", "function": function}


def without_billing_line(part: str | Media) -> str | Media:
    if isinstance(part, str) and part.startswith(BILLING_LINE):
        return part.partition("\n")[2]
    return part


def _text(content: str | list[dict[str, str]]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)
