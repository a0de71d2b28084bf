"""A tool is held to the same bounds wherever a request declares it."""

import json

import pytest

from tests.cases.guard import QUESTION, tool
from tests.support.requests import judge

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SMALL = {"type": "object"}
SLOW = SMALL | {"properties": {f"p{n}": {"type": "string"} for n in range(3000)}}


def functions(schemas):
    return [tool(f"f{n}", each, strict=True) for n, each in enumerate(schemas)]


def flat(schemas):
    return [{"type": "function", **each["function"]} for each in functions(schemas)]


def namespace(tools):
    return [{"type": "namespace", "name": "files", "tools": tools}]


def turn(role, tools):
    return {"role": role, "content": "Use these.", "tools": tools}


def item(tools):
    return {"type": "additional_tools", "role": "developer", "tools": tools}


def additions(schemas, *later):
    tools = ({"name": f"f{n}", "input_schema": s, "strict": True} for n, s in enumerate(schemas))
    changes = ({"type": "tool_definition", "definition": each} for each in tools)
    blocks = [{"type": "tool_addition", "tool": each} for each in changes]
    return {"messages": [QUESTION, {"role": "system", "content": [*blocks, *later]}]}


def change(kind, name="f0"):
    return {"type": kind, "tool": {"type": "tool_reference", "name": name}}


def argument(key):
    return lambda s: {"messages": [QUESTION], "chat_template_kwargs": {key: functions(s)}}


COMPILED = {
    "tool_addition": (MESSAGES, additions),
    "developer": (CHAT, lambda s: {"messages": [turn("developer", functions(s)), QUESTION]}),
    "system": (CHAT, lambda s: {"messages": [turn("system", functions(s)), QUESTION]}),
    "batch": (f"{CHAT}/batch", lambda s: {"messages": [[turn("developer", functions(s))]]}),
    "input message": (RESPONSES, lambda s: {"input": [turn("developer", flat(s))]}),
    "input item": (RESPONSES, lambda s: {"input": [item(flat(s)), QUESTION]}),
    "item's namespace": (RESPONSES, lambda s: {"input": [item(namespace(flat(s))), QUESTION]}),
    "namespace": (RESPONSES, lambda s: {"input": "Hi", "tools": namespace(flat(s))}),
}
WAYS = COMPILED | {key: (CHAT, argument(key)) for key in ("tools", "available_tools")}


def bounds(path, body, policy=""):
    return judge(body, None, guard=True, path=path, policy=policy).bounds


@pytest.mark.parametrize("way", WAYS)
def test_tools_are_counted_and_can_be_refused(way):
    path, body = WAYS[way]
    assert bounds(path, body([SMALL] * 2), "limits: {tools: 2}") == []
    assert bounds(path, body([SMALL] * 3), "limits: {tools: 2}") == ["tools"]
    assert bounds(path, body([SMALL]), "refused_fields: [tools]") == ["unsupported_field"]


@pytest.mark.parametrize("way", WAYS)
def test_a_strict_tool_is_a_grammar_where_an_engine_compiles_it(way):
    path, body = WAYS[way]
    assert bounds(path, body([SLOW])) == ["grammar_seconds"] * (way in COMPILED)


def test_a_tool_that_is_forced_without_its_namespace_is_a_grammar():
    tools = namespace([{"type": "function", "name": "read", "parameters": SLOW}])
    for name, expected in (("read", ["grammar_seconds"]), ("ad", [])):
        body = {"input": "Hi", "tools": tools, "tool_choice": {"type": "function", "name": name}}
        assert bounds(RESPONSES, body) == expected


def test_a_removed_tool_counts_only_once_it_is_added_again():
    removal, addition = change("tool_removal"), change("tool_addition")
    assert bounds(MESSAGES, additions([SLOW], removal)) == []
    assert bounds(MESSAGES, additions([SLOW], removal, addition)) == ["grammar_seconds"]


def test_a_rewritten_body_keeps_its_tools_as_they_were_sent():
    body = additions([], change("tool_addition")) | {"priority": -9}
    body["tools"] = [{"name": "f0", "input_schema": SMALL, "defer_loading": True}]
    adjusted = judge(body, None, guard=True, path=MESSAGES).passed.adjusted
    assert json.loads(adjusted) == body | {"priority": 0}


@pytest.mark.parametrize("sent", [None, 5, {"name": []}, {"definition": 5}, {"definition": {}}])
def test_any_change_of_tools_gets_a_verdict(sent):
    body = additions([], {"type": "tool_addition", "tool": sent})
    assert bounds(MESSAGES, body) == ["request_format"] * (not isinstance(sent, dict))
