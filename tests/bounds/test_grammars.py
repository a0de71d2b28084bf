"""Grammars are judged from their shape: refused only where that is certain, and always quickly."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.bounds.grammar import regex
from tests.cases.guard import QUESTION, chat, shaped, tool
from tests.support.requests import judge

STRING = {"type": "string"}
SLOW = {"type": "object", "properties": {f"p{n}": STRING for n in range(3000)}}
NOTHING = {"enum": []}


def bounds(body, path="/v1/chat/completions"):
    return judge(body, None, guard=True, path=path).bounds


def holding(part, required):
    return {"type": "object", "properties": {"a": part}, "required": ["a"] * required}


@pytest.mark.parametrize("slow", [SLOW, json.dumps(SLOW)], ids=["object", "string"])
def test_a_schema_is_found_wherever_it_is_sent(slow):
    tags = {"type": "structural_tag", "structures": [{"begin": "<", "schema": SLOW, "end": ">"}]}
    slow_tool, named = tool("f", slow), {"type": "function", "function": {"name": "f"}}
    for fields in (
        shaped(slow),
        {"response_format": {"type": "json_schema", "json_schema": {"json_schema": slow}}},
        {"response_format": tags},
        {"structured_outputs": {"json": slow}},
        {"structured_outputs": {"structural_tag": json.dumps(tags)}},
        {"guided_json": slow},
        {"json_schema": slow},
        {"tools": [slow_tool], "tool_choice": "required"},
        {"tools": [tool("g"), slow_tool], "tool_choice": named},
        {"tools": [tool("f", slow, strict=True)]},
    ):
        assert bounds(chat() | fields) == ["grammar_seconds"]
    for fields in (
        {"text": {"format": {"type": "json_schema", "schema": slow}}},
        {
            "tools": [{"type": "function", "name": "f", "parameters": slow}],
            "tool_choice": "required",
        },
    ):
        assert bounds({"input": "Hi", **fields}, "/v1/responses") == ["grammar_seconds"]
    for fields in (
        {"output_config": {"format": {"type": "json_schema", "schema": slow}}},
        {"tools": [{"name": "f", "input_schema": slow}], "tool_choice": {"type": "any"}},
        {
            "tools": [{"name": "f", "input_schema": slow}],
            "tool_choice": {"type": "tool", "name": "f", "function": {"name": "decoy"}},
        },
    ):
        assert bounds({"messages": [QUESTION], **fields}, "/v1/messages") == ["grammar_seconds"]


@pytest.mark.parametrize(
    "choice", ["auto", "none", {"type": "function", "function": {"name": "g"}}]
)
def test_a_tool_that_is_not_compiled_is_not_counted(choice):
    assert bounds(chat(tools=[tool("f", SLOW), tool("g")], tool_choice=choice)) == []


def test_the_message_names_the_largest_term():
    (violation,) = judge(shaped(SLOW), None, guard=True).violations
    assert violation.message.endswith("Most of that is for its optional properties.")


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (holding({"$ref": "#"}, required=True), ["grammar"]),
        (holding({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, required=True), []),
        (holding({"$ref": "#/properties/a"}, required=False), ["grammar"]),
        (holding(NOTHING, required=False), []),
        (holding(STRING | {"minLength": 3, "maxLength": 2}, required=True), ["grammar"]),
        ({"type": "array", "items": NOTHING}, []),
        ({"type": "array", "items": NOTHING, "minItems": 1}, ["grammar"]),
        ({"$defs": {"unused": {"$ref": "#/$defs/unused"}, "slow": SLOW}}, []),
        ({"$ref": "https://example.com/schema.json"}, []),
        (holding({"properties": {"enum": STRING, "$ref": STRING}}, required=True), []),
        ("{", ["grammar"]),
        ([], ["grammar"]),
        ('{"items":' * 100_000 + "{}" + "}" * 100_000, ["json_depth"]),
        (STRING | {"pattern": "((a.{99999}){99999}){" + "9" * 5000 + "}"}, ["grammar_seconds"]),
    ],
    ids=lambda value: str(value)[:60],
)
def test_only_what_is_certain_is_refused(schema, expected):
    assert bounds(shaped(schema)) == expected


def test_a_chain_of_100000_references_is_walked_once():
    chain = {str(n): holding({"$ref": f"#/$defs/{n + 1}"}, required=True) for n in range(100_000)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"100000": NOTHING}}
    assert bounds(shaped(schema)) == ["grammar", "grammar_seconds"]


@pytest.mark.parametrize(
    "outputs",
    [{"choice": []}, {"choice": "a"}, {"regex": "a)"}, {"regex": "a{3,2}"}, {"regex": "a\\"}],
)
def test_a_broken_regex_or_choice_list_is_refused(outputs):
    assert bounds(chat(structured_outputs=outputs)) == ["grammar"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@settings(max_examples=2000)
@given(st.text("()[]{}\\^a1,-|*?", max_size=8))
def test_no_regex_that_python_compiles_is_refused(pattern):
    try:
        re.compile(pattern)
    except re.error:
        regex.outline(pattern)
    else:
        assert regex.outline(pattern).fault is None


KEYS = ["type", "enum", "const", "$ref", "properties", "required", "items", "anyOf", "allOf", "a"]
KEYS += ["minItems", "maxItems", "minLength", "maxLength", "pattern", "format", "prefixItems"]
LEAVES = st.sampled_from(
    [None, True, False, -1, 0, 2, 1e300, 10**400, "#", "#/a/0", "a", "object", "array"]
)
ANYTHING = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
)


@settings(max_examples=500)
@given(ANYTHING)
def test_any_json_as_a_schema_gets_a_verdict(schema):
    assert set(bounds(shaped(schema))) <= {"grammar", "grammar_seconds"}


SCHEMAS = st.recursive(
    st.sampled_from(
        [True, False, NOTHING, {"type": "null"}, STRING | {"minLength": 1, "maxLength": 0}]
    ),
    lambda inner: (
        st.builds(holding, inner, st.booleans())
        | st.builds(
            lambda item, n: {"type": "array", "items": item, "minItems": n},
            inner,
            st.integers(0, 1),
        )
        | st.dictionaries(
            st.sampled_from(["anyOf", "allOf"]), st.lists(inner, min_size=1, max_size=2)
        )
    ),
    max_leaves=4,
)
VALUES = [None, "", [], {}]
for _ in range(3):
    VALUES += [wrapped for value in VALUES for wrapped in ([value], {"a": value})]


@settings(max_examples=300)
@given(SCHEMAS)
def test_no_schema_that_a_value_matches_is_refused(schema):
    matched = any(map(jsonschema.Draft202012Validator(schema).is_valid, VALUES))
    assert not (matched and bounds(shaped(schema)))
